"""Keeps nodes and windows, and aligns a list with them."""
