"""The chat APIs that people call: for each, how its request and its reply read."""
