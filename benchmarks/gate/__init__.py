"""python -m benchmarks.gate: baselines on real engines, from the light install."""
