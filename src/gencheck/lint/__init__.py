"""Traps in a model's own files."""
