"""An alarm that stays valid however long it runs.

Each reply gets a score from 0 to 1, whose mean on a healthy engine is at most a known bound. Bets against that bound
start at every reply, and their wealth is added up (a Shiryaev-Roberts e-detector, arXiv 2203.03532). On a healthy
engine the sum grows by at most 1 a reply on average, so it reaches A within n replies with a chance of at most n / A.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from gencheck.stats.noise import Choices

FALSE_ALARMS_PER_MILLION = 0.01
HEALTHY_MEAN = 0.05
"""For a replay: 1 / 55 from the likelihood ratio, 0.01 from stopping, and 0.02 for replies replayed wrongly."""

_MOST_NATS_A_REPLY, _MOST_NATS_A_TOKEN = 4.0, 2.5
_HOTTER, _HOTTER_THAN_GREEDY, _GARBAGE = (1.25, 1.7), (2.0, 5.0), 2.5
_STAKES = (0.04, 0.2, 0.8)  # Shares of the wealth. The small ones find a fault in a small share of the replies.


def threshold(detectors: int) -> float:
    """For so many detectors that each see every reply."""
    return detectors * 1e6 / FALSE_ALARMS_PER_MILLION


def score_of(choices: Choices, heat: float, *, is_greedy: bool) -> float:
    """From the likelihood ratio of hotter draws against draws at `heat`.

    The ratio rises with a token's margin, so under truncation or a lower temperature its mean is still 1 at most.
    """
    healthy = choices.log_likelihoods(heat)
    others = [*(heat * factor for factor in (_HOTTER_THAN_GREEDY if is_greedy else _HOTTER)), max(_GARBAGE, 2 * heat)]
    nats = [np.minimum(choices.log_likelihoods(other) - healthy, _MOST_NATS_A_TOKEN).sum() for other in others]
    return math.exp(min(0.0, float(np.logaddexp.reduce(nats)) - math.log(len(nats)) - _MOST_NATS_A_REPLY))


@dataclass
class Detector:
    sums: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))
    lead: float = 0.0
    """The logarithm of the wealth of the best-timed bet. It is 0 while nothing points to a change."""

    def add(self, score: float, bound: float) -> None:
        factors = [1 + stake * (score / bound - 1) for stake in _STAKES]
        self.sums = [(total + 1) * factor for total, factor in zip(self.sums, factors, strict=True)]
        self.lead = max(0.0, self.lead + math.log(factors[1]))

    @property
    def wealth(self) -> float:
        return sum(self.sums) / len(self.sums)


def contrast(inside: list[float], outside: list[float]) -> float:
    """In nats: the evidence that the scores inside have a higher mean than those outside."""

    def fit(scores: list[float]) -> float:
        mean = min(max(sum(scores) / len(scores), 1e-9), 1 - 1e-9)
        return len(scores) * (mean * math.log(mean) + (1 - mean) * math.log(1 - mean))

    if not inside or not outside or np.mean(inside) <= np.mean(outside):
        return 0.0
    return fit(inside) + fit(outside) - fit(inside + outside)
