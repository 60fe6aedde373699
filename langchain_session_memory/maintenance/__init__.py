"""Copies, prunes and destroys stored data."""
