"""Keeps blocks and the system prompt that they form."""
