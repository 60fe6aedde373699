"""Defines the tools that a model calls."""
