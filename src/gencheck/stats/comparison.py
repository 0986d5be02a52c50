"""The same positions under two hypotheses: how much likelier the second makes them, and how far to go towards it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gencheck.records.scores import Floats, Scores
from gencheck.stats.likelihood import Likelihood, Observed
from gencheck.stats.mismatch import NOISE_PER_MISMATCH
from gencheck.stats.thresholds import LEAST_EFFECT, NOISE_FLOOR

_NEGLIGIBLE_NATS = 0.2


class Comparison(NamedTuple):
    by_reply: Floats
    """The gain in log-likelihood, in nats."""
    effect: float
    """How far the logits move, as a noise."""
    share: float
    """Of the squared noise: what the second hypothesis explains. It ranks hypotheses that were tried on other rows."""
    rows: int
    dispersion: float | None = None
    """By which the gain in logprobs was divided. None without them."""

    @property
    def has_an_effect(self) -> bool:
        return self.effect >= NOISE_FLOOR and self.share >= LEAST_EFFECT**2

    @property
    def gain(self) -> float:
        return float(self.by_reply.sum())


def compare(observed: Observed, before: Floats, after: Floats) -> Comparison:
    old, new = observed.likelihood(before), observed.likelihood(after)
    gains = new.values - old.values
    share = _share(observed, gains)
    gains[observed.has_logprobs] /= (spread := dispersion(observed, new, after - before))
    effect = NOISE_PER_MISMATCH * observed.size_of(after - before, after)
    by_reply = np.bincount(observed.reply, gains, observed.replies).astype(float)
    return Comparison(by_reply, effect, share, len(observed), spread if observed.has_logprobs.any() else None)


def _share(observed: Observed, gains: Floats) -> float:
    return -math.expm1(min(50, -2 * gains.sum() / max(1, observed.freedom)))


def gain_in_tokens(before: Sequence[Scores], after: Sequence[Scores]) -> float:
    observed = Observed(before, after, by_tokens=True)
    return compare(observed, observed.logits(before), observed.logits(after)).gain


def dispersion(observed: Observed, likelihood: Likelihood, shift: Floats) -> float:
    """Logprobs err together, within a position and within a reply. So many of them tell as much as one alone would."""
    rows = observed.has_logprobs
    slopes, curvatures = (likelihood.gradient * shift).sum(1)[rows], (likelihood.whitened(shift) ** 2).sum(1)[rows]
    if not (curvature := curvatures.sum()):
        return 1.0
    slopes -= curvatures * slopes.sum() / curvature
    return float(max(curvature, (slopes**2).sum(), (np.bincount(observed.reply[rows], slopes) ** 2).sum()) / curvature)


class Step(NamedTuple):
    lengths: Floats
    """Along each shift."""
    covariance: Floats
    gain: float
    share: float
    """As in a Comparison."""


def best_step(
    observed: Observed, start: Floats, shifts: Sequence[Floats], least: float, most: float, steps: int = 8
) -> Step:
    """By Gauss-Newton steps, with the logits taken to be linear in each shift."""
    directions, lengths = np.array(shifts), np.zeros(len(shifts))
    first = best = observed.likelihood(start)
    for _ in range(steps):
        whitened = np.array([best.whitened(shift).ravel() for shift in shifts])
        covariance = np.linalg.pinv(whitened @ whitened.T)
        step, reached = covariance @ (directions * best.gradient).sum(axis=(1, 2)), best.values.sum()
        # Far from the answer the noise is overrated, and the step comes out too short.
        for trial in [np.clip(lengths + factor * step, least, most) for factor in (0.4, 1, 2.5)]:
            found = observed.likelihood(start + np.tensordot(trial, directions, 1))
            if found.values.sum() > best.values.sum():
                lengths, best = trial, found
        if best.values.sum() < reached + _NEGLIGIBLE_NATS:
            break
    spread = dispersion(observed, best, shifts[0])
    gains = best.values - first.values
    return Step(lengths, spread * covariance, float(gains.sum()) / spread, _share(observed, gains))
