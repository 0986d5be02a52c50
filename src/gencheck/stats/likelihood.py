"""How likely an engine's output is, given logits. Nothing else in the search knows what form that output has."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gencheck.records.scores import NO_TOKEN, Floats, Ints, Mask, Scores
from gencheck.stats.mismatch import FEWEST_LOGPROBS, MOST_LOGPROBS, Residuals, centred
from gencheck.stats.noise import LARGEST_SCALE, OUTLIER_PROBABILITY, SAMPLED_OUTLIER_PROBABILITY, SMALLEST_SCALE
from gencheck.stats.search import maximise
from gencheck.stats.thresholds import FEWEST_TOKENS

_WIDTH = 1 + MOST_LOGPROBS
_CUT_OFF = 0.05  # Of the probability: what a server's own top-p may take away before it gives a logprob.
_LOG_SCALES = math.log(SMALLEST_SCALE), math.log(LARGEST_SCALE)
_TAILS = 4  # The degrees of freedom of Student's t.


class Likelihood(NamedTuple):
    values: Floats
    """Its logarithm at each position, at the noise that fits best."""
    gradient: Floats
    whitened: Callable[[Floats], Floats]
    """Of a shift of the logits. Its square is the curvature along that shift."""


class Rounding(NamedTuple):
    """The same replies without and with the engine's rounding simulated."""

    exact: Sequence[Scores]
    twin: Sequence[Scores]
    share: float
    """Of the twin's errors, which the engine makes too. Kernels that differ in the last digit soon round apart."""


class Observed:
    """The positions of some replies that are known under several hypotheses, each with the tokens to compare."""

    def __init__(
        self, *hypotheses: Sequence[Scores], rounding: Rounding | None = None, by_tokens: bool = False
    ) -> None:
        tables = [_table(each, by_tokens) for each in zip(*hypotheses, strict=True)]
        self._ids, self._rows = [table.ids for table in tables], [table.rows for table in tables]
        self.known, self.logprobs = (_joined([table[n][table.rows] for table in tables]) for n in (2, 3))
        self.known = self.known.astype(bool)
        self.replies, self.reply = len(tables), np.repeat(np.arange(len(tables)), list(map(len, self._rows)))
        self.has_logprobs = np.isfinite(self.logprobs).any(axis=1)
        self._chosen = np.concatenate([np.zeros(0), *(table.chosen[table.rows] for table in tables)])
        self.has_chosen_logprob = np.isfinite(self._chosen)
        self._temperatures = np.array([scores.temperature for scores in hypotheses[0]])[self.reply]
        self._offset: Floats | float = 0.0
        if rounding and rounding.share:
            self._offset = rounding.share * (self.logits(rounding.twin) - self.logits(rounding.exact))

    def __len__(self) -> int:
        return len(self.reply)

    @property
    def freedom(self) -> float:
        """How many differences between logits it shows."""
        return float(np.where(self.has_logprobs, self.known.sum(axis=1) - 2, 1).sum())

    def logits(self, replies: Sequence[Scores]) -> Floats:
        """Less each position's total, which makes them logprobs."""
        places = zip(replies, self._ids, self._rows, strict=True)
        return self._offset + _joined(
            [(s.logits_of(_fitted(ids, s)) - s.log_total[:, None])[r] for s, ids, r in places]
        )

    def for_each_reply(self, values: Floats, replies: Sequence[Scores]) -> tuple[list[Ints], list[Floats]]:
        """The ids and these values, with a row for each of the scores' own."""
        spread: list[Floats] = [np.zeros((len(scores.tokens), _WIDTH)) for scores in replies]
        for place, rows in enumerate(self._rows):
            spread[place][rows] = values[self.reply == place]
        return [np.maximum(_fitted(ids, scores), 0) for ids, scores in zip(self._ids, replies, strict=True)], spread

    def size_of(self, shift: Floats, logits: Floats) -> float:
        """Its root mean square, beyond an offset and a slope."""
        left = Residuals(logits, centred(logits, self.known), self.known).beyond_offset_and_slope(shift)
        return math.sqrt((left**2).sum() / max(1, (self.known.sum(axis=1) - 2).sum()))

    def likelihood(self, logits: Floats) -> Likelihood:
        parts = []
        if (rows := self.has_logprobs).any():
            parts.append((rows, _of_logprobs(logits[rows], self.logprobs[rows], self.known[rows])))
        if (rows := self.has_chosen_logprob).any():
            parts.append((rows, _of_chosen(np.where(self.known[rows], logits[rows], -np.inf), self._chosen[rows])))
        is_bare = ~self.has_logprobs & ~self.has_chosen_logprob
        for temperature in np.unique(self._temperatures[is_bare]):
            rows = is_bare & (self._temperatures == temperature)
            floor = SAMPLED_OUTLIER_PROBABILITY if temperature else OUTLIER_PROBABILITY
            parts.append((rows, _of_tokens(np.where(self.known[rows], logits[rows], -np.inf), floor)))
        values, gradient = np.zeros(len(self)), np.zeros_like(logits)
        for rows, part in parts:
            values[rows], gradient[rows] = part.values, part.gradient

        def whitened(shift: Floats) -> Floats:
            result = np.zeros_like(shift)
            for rows, part in parts:
                result[rows] = part.whitened(shift[rows])
            return result

        return Likelihood(values, gradient, whitened)


def _of_logprobs(logits: Floats, logprobs: Floats, known: Mask) -> Likelihood:
    """Each position has a noise of its own, so that a routing tie counts for no more than any other."""
    residuals = Residuals(centred(logprobs, known), centred(logits, known), known)
    squares, slopes = residuals.squares[:, None], residuals.slopes
    return Likelihood(
        -(known.sum(axis=1) - 2) * np.log(squares[:, 0]) / 2,
        slopes * residuals.differences / squares,
        lambda shift: slopes * residuals.beyond_offset_and_slope(shift) / np.sqrt(squares),
    )


def spreads_of(chosen: Floats) -> Floats:
    """Of a logprob's error, for one logit of noise. That of a sure token hardly moves."""
    return np.hypot(-np.expm1(chosen) * math.sqrt(2), _CUT_OFF)


def _of_chosen(logits: Floats, chosen: Floats) -> Likelihood:
    """The engine's token is in the first column. An offset and a slope are fitted over all positions."""
    chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    spreads, towards = spreads_of(chosen), np.eye(1, _WIDTH) - chances
    forms = (
        np.column_stack([np.ones(len(chosen)), (towards * np.nan_to_num(logits, neginf=0)).sum(1)]) / spreads[:, None]
    )

    def beyond_the_forms(values: Floats) -> Floats:
        return values / spreads - forms @ np.linalg.lstsq(forms, values / spreads)[0]

    errors = beyond_the_forms(chosen - logits[:, 0])

    def values_at(log_scale: float) -> Floats:
        return -log_scale - (_TAILS + 1) / 2 * np.log1p((errors / math.exp(log_scale)) ** 2 / _TAILS)

    log_scale, _ = maximise(lambda x: float(values_at(x).sum()), *_LOG_SCALES, grid=10, steps=7)
    weights = (_TAILS + 1) / (_TAILS * math.exp(2 * log_scale) + errors**2)
    return Likelihood(
        values_at(log_scale),
        beyond_the_forms(weights * errors * spreads)[:, None] / spreads[:, None] * towards,
        lambda shift: np.eye(1, _WIDTH) * (np.sqrt(weights) * beyond_the_forms((towards * shift).sum(1)))[:, None],
    )


def chosen_noise(replies: Sequence[Scores]) -> float:
    """As the logprobs of the chosen tokens show it. Infinite if there are too few."""
    pairs = [
        (s.chosen_logprobs[s.usable], (s.chosen - s.log_total)[s.usable])
        for s in replies
        if s.chosen_logprobs is not None
    ]
    errors = np.concatenate([np.zeros(0), *((engine - model) / spreads_of(engine) for engine, model in pairs)])
    return math.sqrt(np.nanmean(errors**2)) if np.isfinite(errors).sum() >= FEWEST_TOKENS else math.inf


def _of_tokens(logits: Floats, floor: float) -> Likelihood:
    """The engine's token is in the first column. Noise and a temperature have the same form, and are fitted as one."""
    behind = logits - logits.max(axis=1, keepdims=True)

    def chances_at(log_scale: float) -> Floats:
        weights = np.exp(behind / math.exp(log_scale))
        return weights / weights.sum(axis=1, keepdims=True)

    log_scale, _ = maximise(lambda x: float(np.log(chances_at(x)[:, 0] + floor).sum()), *_LOG_SCALES, grid=10, steps=7)
    chances, scale = chances_at(log_scale), math.exp(log_scale)
    is_no_outlier = chances[:, :1] / (chances[:, :1] + floor)
    return Likelihood(
        np.log(chances[:, 0] + floor),
        is_no_outlier * (np.eye(1, _WIDTH) - chances) / scale,
        lambda shift: np.sqrt(is_no_outlier * chances) * (shift - (chances * shift).sum(1, keepdims=True)) / scale,
    )


class _Table(NamedTuple):
    ids: Ints
    rows: Ints
    known: Mask
    logprobs: Floats
    chosen: Floats


def _table(hypotheses: Sequence[Scores], by_tokens: bool) -> _Table:
    first, length = hypotheses[0], min(len(scores.tokens) for scores in hypotheses)  # A longer prompt may cut a reply.
    usable = np.logical_and.reduce([scores.usable[:length] for scores in hypotheses])
    listed = [scores.logprobs[:length] for scores in hypotheses if scores.logprobs is not None]
    if not by_tokens and first.logprob_ids is not None and len(listed) == len(hypotheses):
        known = np.logical_and.reduce(np.isfinite(listed))
        if len(rows := np.flatnonzero(usable & (known.sum(axis=1) >= FEWEST_LOGPROBS))):
            ids, logprobs = _widened(first.logprob_ids[:length], NO_TOKEN), _widened(listed[0], np.nan)
            return _Table(ids, rows, _widened(known, False), logprobs, np.full(length, np.nan))
    width = min(scores.known_rivals or MOST_LOGPROBS // len(hypotheses[:2]) for scores in hypotheses)
    tops = [scores.top_ids[:length, :width] for scores in hypotheses[:2]]
    ids = _widened(np.column_stack([first.tokens[:length], *tops]), NO_TOKEN)
    is_repeated = np.tril(ids[:, :, None] == ids[:, None, :], -1).any(axis=2)
    given = [scores.chosen_logprobs[:length] for scores in hypotheses if scores.chosen_logprobs is not None]
    chosen = given[0] if len(given) == len(hypotheses) and not by_tokens else np.full(length, np.nan)
    return _Table(ids, np.flatnonzero(usable), ~is_repeated & (ids != NO_TOKEN), np.full(ids.shape, np.nan), chosen)


def _widened(values: np.ndarray, filler: float) -> np.ndarray:
    return np.hstack([values, np.full((len(values), _WIDTH - values.shape[1]), filler, values.dtype)])


def _fitted(ids: Ints, scores: Scores) -> Ints:
    return ids if len(ids) == len(scores.tokens) else np.resize(ids, (len(scores.tokens), _WIDTH))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros((0, _WIDTH)), *parts])
