"""Holds the handles that a program uses, and what they return."""
