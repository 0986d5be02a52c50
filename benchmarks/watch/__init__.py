"""python -m benchmarks.watch: the alarm on real traffic, its false-alarm rate, and what the relay costs."""
