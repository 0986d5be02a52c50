"""From the slopes of one backward pass to the share of the disagreement that each change would explain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gencheck.records.scores import Floats, Ints, Scores
from gencheck.stats.mismatch import Residuals

_RIVALS = 12
_TOKENS_IN_A_GROUP = 12


class Directions(NamedTuple):
    """Weights on some logits of one reply: the gradient of the log-likelihood, and a draw of what noise gives it."""

    ids: Ints
    weights: Floats
    total: float
    """The squared length that shares are a part of."""


def from_logprobs(scores: Scores, random: np.random.Generator) -> Directions:
    assert scores.logprob_ids is not None
    residuals = Residuals.of(scores)
    sizes = np.sqrt(residuals.squares)[:, None]
    noise = residuals.beyond_offset_and_slope(random.normal(size=residuals.known.shape))
    weights = np.stack([residuals.differences / sizes**2, noise / sizes])
    return Directions(np.maximum(scores.logprob_ids, 0), weights, float(((residuals.differences / sizes) ** 2).sum()))


def from_tokens(scores: Scores, noise: float, random: np.random.Generator) -> Directions:
    is_listed = (scores.top_ids[:, :_RIVALS] == scores.tokens[:, None]).any(axis=1)
    ids = scores.top_ids[:, :_RIVALS].copy()
    ids[:, -1] = np.where(is_listed | ~scores.usable, ids[:, -1], scores.tokens)
    logits = (scores.logits_of(ids) - scores.top_logits[:, :1]) / noise
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    draws = np.sqrt(chances) * random.normal(size=ids.shape)
    weights = np.stack([(ids == scores.tokens[:, None]) - chances, draws - chances * draws.sum(1, keepdims=True)])
    return Directions(ids, weights * scores.usable[:, None] / noise, float(scores.usable.sum()))


class Ranking(NamedTuple):
    shares: Floats
    steps: Floats
    """How far to go along each change, were the logits linear in it."""
    sizes: Floats
    """How far a whole step moves the logits, as a multiple of the disagreement."""


def ranking(slopes: Floats, directions: Sequence[Directions]) -> Ranking:
    """`slopes` is [direction, change, token]. Groups of tokens serve as so many draws of the noise."""
    pulls, total = slopes[0].sum(axis=1), sum(each.total for each in directions)
    groups = np.add.reduceat(slopes[1], np.arange(0, slopes.shape[2], _TOKENS_IN_A_GROUP), axis=1)
    scales = np.maximum((groups**2).sum(axis=1), 1e-12)
    return Ranking(pulls**2 / scales / total, pulls / scales, np.sqrt(scales / total))
