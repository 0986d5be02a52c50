"""What docs/benchmarks.md reports: the scoreboard, and speed and memory."""
