"""A model with a real config and narrow, random weights."""
