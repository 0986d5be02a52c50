"""Runs with no weights, on real engines, from the light install."""
