"""Miniatures: models with a real config and narrow, random weights, which show the bugs of an engine's port."""
