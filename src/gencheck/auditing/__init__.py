"""Saved output, judged in batches."""
