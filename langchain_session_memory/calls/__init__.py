"""Records each model call, and keeps the seals of its answers."""
