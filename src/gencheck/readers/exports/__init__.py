"""The layouts in which evaluation harnesses, tracers and data frames save replies."""
