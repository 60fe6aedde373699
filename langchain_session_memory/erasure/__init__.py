"""Destroying text, with every copy of it: messages, blocks, sessions and users."""
