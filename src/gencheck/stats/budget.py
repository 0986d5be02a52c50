"""The false-alarm budget of one run, and each test's share of it.

The shares are fixed in advance and add up to the whole, whichever checks run. Every test is made once, on all of its
data: stopping early only ends the asking, and only on evidence that is no matter of chance.
"""

import math

WHOLE_RUN = 0.01

# For each family: its share, and the most tests that a deep run makes of it.
SHARES: dict[str, tuple[float, int]] = {
    "noise": (0.001, 4),
    "cause": (0.003, 40),
    "stopping": (0.001, 4),
    "sampler": (0.001, 16),
    "parameter": (0.001, 24),
    "state": (0.003, 24),
}


def level(family: str) -> float:
    """The p-value below which one test of this family may accuse."""
    share, tests = SHARES[family]
    return share / tests


def nats(family: str) -> float:
    """The same as a log-likelihood ratio, which a true null exceeds with probability e^-nats at most."""
    return -math.log(level(family))


def poisson_tail(count: int, mean: float) -> float:
    """The chance of `count` events or more."""
    if count <= mean:
        return 1.0
    terms = (k * math.log(max(mean, 1e-300)) - mean - math.lgamma(k + 1) for k in range(count, 2 * count + 50))
    return min(1.0, sum(map(math.exp, terms)))
