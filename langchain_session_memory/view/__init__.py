"""Computes what a model is sent, with no database access."""
