"""The `session-memory` command."""
