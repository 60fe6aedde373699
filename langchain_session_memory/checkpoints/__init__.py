"""Checkpoints stored as windows, and changes made from outside the graph."""
