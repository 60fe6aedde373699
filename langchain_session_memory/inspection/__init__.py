"""Shows and checks a database without changing it."""
