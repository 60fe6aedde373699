"""The database: engines, the schema, and one module of SQL for each group of tables."""
