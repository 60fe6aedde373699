"""Decides when to summarise, and stores the summary."""
