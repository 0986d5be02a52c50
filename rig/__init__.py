"""Real engines, model files and real faults for the tests and benchmarks. Not part of the package."""
