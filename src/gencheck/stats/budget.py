"""The false-alarm budget of one run or file, and each test's share of it.

The shares are fixed in advance and add up to the whole, whichever checks run. A check divides its share by the number
of tests that it makes, and an audit divides it again by its number of batches (Bonferroni).
"""

import math
from dataclasses import dataclass

WHOLE_RUN = 0.01
ROUNDS_OF_PROBES = 2
"""A run may stop after either, so a cause has two chances to be named falsely. The checks judge only once."""

SHARES = {
    "cause": 0.003,
    "images": 0.0005,
    "noise": 0.001,
    "stopping": 0.001,
    "sampler": 0.0005,
    "parameters": 0.0005,
    "tools and reasoning": 0.0005,
    "own prompts": 0.0005,
    "text": 0.0005,
    "greedy": 0.0005,
    "cache": 0.0005,
    "concurrency": 0.0005,
    "length": 0.0005,
}


@dataclass(frozen=True)
class Level:
    """How sure one test has to be before it accuses."""

    p_value: float

    @property
    def nats(self) -> float:
        """As a log-likelihood ratio, which a true null exceeds with probability e^-nats at most."""
        return -math.log(self.p_value)

    def shared_by(self, tests: int) -> "Level":
        return Level(self.p_value / max(1, tests))


@dataclass(frozen=True)
class Budget:
    batches: float = 1

    def level(self, family: str, tests: int) -> Level:
        return Level(SHARES[family] / self.batches).shared_by(tests)


def poisson_tail(count: int, mean: float) -> float:
    """The chance of `count` events or more."""
    if count <= mean:
        return 1.0
    terms = (k * math.log(max(mean, 1e-300)) - mean - math.lgamma(k + 1) for k in range(count, 2 * count + 50))
    return min(1.0, sum(map(math.exp, terms)))
