"""Holds what model providers accept and reject, each rule with its source."""
