"""One conversation, as a program uses it."""
