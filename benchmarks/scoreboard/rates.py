"""Exact intervals for a rate, and the threshold that serves a score best."""

import math
from collections.abc import Sequence
from itertools import pairwise

_TAIL = 0.05


def interval(hits: int, tries: int) -> tuple[float, float]:
    """Clopper and Pearson's: each end holds with 95% confidence."""
    return 1 - _highest_rate(tries - hits, tries), _highest_rate(hits, tries)


def _highest_rate(hits: int, tries: int) -> float:
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        at_most = sum(math.comb(tries, k) * rate**k * (1 - rate) ** (tries - k) for k in range(hits + 1))
        low, high = (rate, high) if at_most > _TAIL else (low, rate)
    return high


def best_threshold(healthy: Sequence[float], faulty: Sequence[float]) -> float:
    """A score above it is an alarm. The fewest mistakes, and among those the fewest false alarms."""
    scores = sorted({*healthy, *faulty})
    candidates = [-math.inf, *((low + high) / 2 for low, high in pairwise(scores)), math.inf]
    return min(reversed(candidates), key=lambda t: sum(s > t for s in healthy) + sum(s <= t for s in faulty))
