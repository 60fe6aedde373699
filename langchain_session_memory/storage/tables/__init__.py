"""Holds one module of SQL for each group of tables."""
