"""Many runs: the flag matrix and version bisection."""
