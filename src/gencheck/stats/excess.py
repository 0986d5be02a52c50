"""Is the noise over this limit? Every check and the search ask it here."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gencheck.records.scores import Floats, Mask, Scores
from gencheck.stats.budget import Level
from gencheck.stats.mismatch import NOISE_PER_MISMATCH, Residuals
from gencheck.stats.noise import LARGEST_SCALE, Choices, outlier_chance
from gencheck.stats.sampling import honest_temperatures
from gencheck.stats.thresholds import LEAST_OUTLIER_MARGIN, OUTLIER_LIMITS, POSITION_SPREAD, PROMPT_SPREAD

_STEP, _STEPS_BELOW, _COARSER = 0.05, 60, 4  # The grid of noises, as logarithms.
_SHARES_OFF = 0.5 ** np.arange(1, 7)


class Excess(NamedTuple):
    nats: float
    """The evidence that the replies, or some of them, are over the limit."""
    by_reply: Floats
    """The same for each alone."""
    is_off: Mask
    """Which of them are, if any is."""
    uneven_nats: float
    """The evidence that some are over it and the others are not, against one noise for all."""

    def is_over(self, level: Level) -> bool:
        return self.nats > level.nats


def excess(replies: Sequence[Scores], limit: float, outlier_rate: float = 0.0) -> Excess:
    """Each reply counts by its logprobs if it has any. Greedy tokens count too, since they may show what those do not.

    Tokens that are far behind count by their number as well, if a healthy engine's `outlier_rate` is given.
    """
    grid = _STEP * np.arange(-_STEPS_BELOW, max(2, math.log(LARGEST_SCALE / limit) / _STEP)) + math.log(limit)
    flat, logarithms = np.zeros(len(grid)), [Residuals.of(scores).logarithms for scores in replies]
    by_tokens = [
        flat if len(own) and scores.temperature else _of_tokens(scores, grid)
        for scores, own in zip(replies, logarithms, strict=True)
    ]
    by_logprobs = [_of_logprobs(own, grid) if len(own) else o for own, o in zip(logarithms, by_tokens, strict=True)]
    tested = (_tested(np.reshape(curves, (-1, len(grid)))) for curves in (by_logprobs, by_tokens))
    found = max(tested, key=lambda each: each.nats)
    greedy = Choices.of([scores for scores in replies if not scores.temperature])
    chance = outlier_chance(greedy, outlier_margin(limit), outlier_rate) if outlier_rate else 1.0
    return found._replace(nats=max(found.nats, -math.log(max(chance, 1e-300))))


def tokens_exceed(replies: Sequence[Scores], scale: float, level: Level) -> bool:
    """By the tokens alone, at a scale that holds any temperature."""
    return excess([replace(scores, logprobs=None, temperature=0.0) for scores in replies], scale).is_over(level)


def outlier_margin(limit: float) -> float:
    return max(OUTLIER_LIMITS * limit, LEAST_OUTLIER_MARGIN)


def _of_logprobs(logarithms: Floats, grid: Floats) -> Floats:
    variance = PROMPT_SPREAD**2 + POSITION_SPREAD**2 / len(logarithms)
    return -((logarithms.mean() + math.log(NOISE_PER_MISMATCH) - grid) ** 2) / (2 * variance)


def _of_tokens(scores: Scores, grid: Floats) -> Floats:
    noises = np.exp(coarse := grid[::_COARSER])
    scales = [honest_temperatures(scores.temperature, noise)[1] for noise in noises] if scores.temperature else noises
    values = Choices.of([scores]).log_likelihoods(np.array(scales, np.float32)[:, None]).sum(axis=1, dtype=float)
    blur = np.exp(-((coarse[:, None] - grid) ** 2) / (2 * PROMPT_SPREAD**2))
    return np.log(np.exp(values - values.max()) @ (blur / blur.sum(axis=0)) + 1e-300)


def _tested(curves: Floats) -> Excess:
    """`curves` is each reply's log-likelihood at each noise of the grid."""
    curves = curves - curves[:, : _STEPS_BELOW + 1].max(axis=1, keepdims=True)
    together, over = curves.sum(axis=0), curves[:, _STEPS_BELOW:]
    within = together[: _STEPS_BELOW + 1].max()
    mixed = np.logaddexp(np.log(_SHARES_OFF)[:, None, None] + over, np.log1p(-_SHARES_OFF)[:, None, None]).sum(axis=1)
    share, place = np.unravel_index(mixed.argmax(), mixed.shape)
    of_some = float(mixed.max()) - math.log(len(_SHARES_OFF))
    uneven = of_some - float(together.max())
    is_off = over[:, place] > -math.log(_SHARES_OFF[share]) if uneven > 0 else np.ones(len(curves), bool)
    nats = max(float(together.max() - within), of_some)
    return Excess(nats, curves.max(axis=1), is_off, uneven)
