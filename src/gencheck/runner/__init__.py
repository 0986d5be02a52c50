"""A run against a live engine, with a model or a baseline, and lint."""
