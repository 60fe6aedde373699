"""Runs the `session-memory` command."""
