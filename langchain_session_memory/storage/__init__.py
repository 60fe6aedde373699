"""Owns connections, transactions and the schema."""
