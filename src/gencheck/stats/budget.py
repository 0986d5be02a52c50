"""The false-alarm budget of one run or file, and each test's share of it.

The shares are fixed in advance and add up to the whole, whichever checks run. A check divides its share by the number
of tests that it makes, and an audit divides it again by its number of batches (Bonferroni).
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

WHOLE_RUN = 0.01
ROUNDS_OF_PROBES = 3
"""A run may stop after any, so a cause has as many chances to be named falsely. The checks judge only once."""
WORTH_MORE_PROBES = 0.15
"""The share of healthy runs that go on to a further round, because some slope stands out by chance."""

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

    @property
    def deviations(self) -> float:
        """As a normal deviate, to either side."""
        return -NormalDist().inv_cdf(self.p_value / 2)

    def shared_by(self, tests: int) -> "Level":
        return Level(self.p_value / max(1, tests))


LIKELIER = Level(0.05)
"""Odds of 20 to 1, for choices that accuse nobody by themselves: where to search, and which of two causes it is."""


@dataclass(frozen=True)
class Budget:
    batches: float = 1

    def level(self, family: str, tests: int) -> Level:
        return Level(SHARES[family] / self.batches).shared_by(tests)


def binomial_tail(count: int, trials: int, chance: float) -> float:
    return sum(math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in range(count, trials + 1))


def poisson_tail(count: int, mean: float) -> float:
    """The chance of `count` events or more."""
    if count <= mean:
        return 1.0
    terms = (k * math.log(max(mean, 1e-300)) - mean - math.lgamma(k + 1) for k in range(count, 2 * count + 50))
    return min(1.0, sum(map(math.exp, terms)))
