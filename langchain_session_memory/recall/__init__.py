"""Bringing back what the view no longer shows: by tools, and by notes that need no call."""
