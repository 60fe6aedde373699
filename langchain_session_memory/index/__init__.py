"""Turns text into terms and keeps them."""
