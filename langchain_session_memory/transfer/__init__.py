"""Moves conversations in and out."""
