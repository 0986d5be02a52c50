"""The mismatch: how far an engine's logprobs lie from the reference's logits.

At one position it is the root mean square of their differences, after a fitted offset and a slope. Rounding flattens a
distribution, and without the slope that would favour any change that flattens it too. Over many positions it is the
geometric mean, so that a routing tie in a mixture of experts does not count for more than one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gencheck.records.scores import Floats, Ints, Mask, Scores

MOST_LOGPROBS = 20
NOISE_PER_MISMATCH = 6**0.5 / np.pi
"""The gap between two logits moves by √2 times the mismatch, and softmax at τ moves it by τπ/√3."""

FEWEST_LOGPROBS = 4
STEEPEST_SLOPE = 1.5
_STORED_FOR_EACH_COMPARED = 1.6  # The engine's best tokens then nearly always lie among the stored ones.
_FLOOR = 0.002  # Logits. Nothing finer is a fault, and a logarithm needs a floor.


def compared_width(stored: int) -> int:
    return min(MOST_LOGPROBS, int(stored / _STORED_FOR_EACH_COMPARED))


def centred(values: Floats, known: Mask) -> Floats:
    values = np.where(known, values, 0)
    return np.where(known, values - values.sum(1, keepdims=True) / np.maximum(known.sum(1, keepdims=True), 1), 0)


@dataclass(frozen=True)
class Residuals:
    """One reply's logprobs and logits, centred at each position. What is not compared is 0."""

    engine: Floats
    reference: Floats
    known: Mask

    @classmethod
    def of(cls, scores: Scores, *others: Scores) -> Self:
        """Only what is also known in the others."""
        if scores.logprobs is None or scores.logprob_ids is None:
            nothing = np.zeros((len(scores.tokens), 1))
            return cls(nothing, nothing, nothing > 0)
        known = np.ones(scores.logprobs.shape, bool)
        for each in (scores, *others):
            known &= each.usable[:, None] & (False if each.logprobs is None else np.isfinite(each.logprobs))
        known &= known.sum(1, keepdims=True) >= FEWEST_LOGPROBS
        return cls(centred(scores.logprobs, known), centred(scores.logits_of(scores.logprob_ids), known), known)

    @property
    def rows(self) -> Mask:
        return self.known.sum(axis=1) > 0

    @cached_property
    def slopes(self) -> Floats:
        return np.clip(self._along(self.engine), 1 / STEEPEST_SLOPE, STEEPEST_SLOPE)

    @cached_property
    def differences(self) -> Floats:
        return self.engine - self.slopes * self.reference

    def _along(self, values: Floats) -> Floats:
        lengths = np.maximum((self.reference**2).sum(1, keepdims=True), 1e-9)
        return (values * self.reference).sum(1, keepdims=True) / lengths

    @property
    def squares(self) -> Floats:
        """The squared mismatch of each row."""
        return (self.differences**2).sum(1) / np.maximum(self.known.sum(1) - 2, 1) + _FLOOR**2

    @property
    def logarithms(self) -> Floats:
        """Of the mismatch, for the rows that have one."""
        return np.log(self.squares[self.rows]) / 2

    def beyond_offset_and_slope(self, values: Floats) -> Floats:
        values = centred(values, self.known)
        return values - self._along(values) * self.reference


@dataclass(frozen=True)
class Mismatch:
    """The positions with logprobs, from several replies."""

    logarithms: Floats
    reply: Ints

    @classmethod
    def of(cls, replies: Sequence[Residuals]) -> Self:
        parts = [residuals.logarithms for residuals in replies]
        return cls(np.concatenate([np.zeros(0), *parts]), np.repeat(np.arange(len(parts)), list(map(len, parts))))

    def __len__(self) -> int:
        return len(self.logarithms)

    @property
    def size(self) -> float:
        return float(np.exp(self.logarithms.mean())) if len(self) else 0.0

    @property
    def noise(self) -> float:
        return NOISE_PER_MISMATCH * self.size


def mismatch_of(replies: Sequence[Scores]) -> Mismatch:
    return Mismatch.of([Residuals.of(scores) for scores in replies])


def logprob_factor(replies: Sequence[Scores]) -> float:
    """What gives the engine's logprobs the spread of the logits. Noise draws a regression towards 0, and not this."""
    parts = [Residuals.of(scores) for scores in replies]
    ratios = [(r.reference[r.rows] ** 2).sum(1) / np.maximum((r.engine[r.rows] ** 2).sum(1), 1e-9) for r in parts]
    return float(np.sqrt(np.median(joined))) if len(joined := np.concatenate([np.zeros(0), *ratios])) else 1.0


def spread(replies: Sequence[Scores]) -> float:
    """Of the logits that are compared, at a typical position."""
    parts = [Residuals.of(scores) for scores in replies]
    squares = [(r.reference[r.rows] ** 2).sum(1) / r.known[r.rows].sum(1) for r in parts]
    return float(np.sqrt(np.median(np.concatenate(squares))))


def with_factor(scores: Scores, factor: float) -> Scores:
    return scores if scores.logprobs is None or factor == 1 else replace(scores, logprobs=scores.logprobs * factor)
