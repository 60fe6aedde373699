"""Saves and loads checkpoints as windows."""
