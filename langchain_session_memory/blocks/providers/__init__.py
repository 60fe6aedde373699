"""The built-in providers of block content."""
