"""Saved output to exchanges, one format a file."""
