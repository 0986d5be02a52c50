"""A run, rendered. Model text stays text in every format."""
