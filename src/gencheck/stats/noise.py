"""The noise scale: the τ at which softmax(logits / τ) best explains an engine's choices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gencheck.records.scores import Floats, Ints, Scores
from gencheck.stats.budget import poisson_tail
from gencheck.stats.search import maximise
from gencheck.stats.thresholds import BREAK_NATS

SMALLEST_SCALE, LARGEST_SCALE = 0.002, 20.0

# No token is less likely than this, so that one token never decides anything.
OUTLIER_PROBABILITY = 1e-4
SAMPLED_OUTLIER_PROBABILITY = 1e-8
_RIVALS = 12
_CLOSE_CALL = 2.0
_TIE = 1e-4
_TOKENS_BESIDE_A_BREAK = 16


@dataclass(frozen=True)
class Choices:
    """Usable positions from several replies. Logits are relative to each position's best."""

    rivals: Floats
    """Best first."""
    counts: Floats
    """How many tokens each rival stands for."""
    margins: Floats
    reply: Ints

    def __len__(self) -> int:
        return len(self.margins)

    @classmethod
    def of(cls, replies: Sequence[Scores]) -> Self:
        has_tails = bool(replies) and all(scores.tail_logits is not None for scores in replies)
        parts = [_columns(scores, has_tails) for scores in replies] or [(np.zeros((0, 2)),) * 2 + (np.zeros(0),)]
        width = min(part[0].shape[1] for part in parts)
        rivals, counts = (np.concatenate([part[i][:, :width] for part in parts], dtype=np.float32) for i in (0, 1))
        reply = np.repeat(np.arange(len(parts)), [len(part[2]) for part in parts])
        return cls(rivals, counts, np.concatenate([part[2] for part in parts], dtype=np.float32), reply)

    @classmethod
    def among(cls, logits: Floats, chosen: Floats) -> Self:
        """From bare logits in any order."""
        best = -np.sort(-logits, axis=1)[:, :_RIVALS].astype(np.float32)
        margins = np.maximum(best[:, 0] - chosen, 0).astype(np.float32)
        return cls(best - best[:, :1], np.ones_like(best), margins, np.zeros(len(best), int))

    @property
    def agreement(self) -> float:
        return float(np.mean(self.margins < _TIE)) if len(self) else 1.0

    def log_likelihoods(self, scale: float | Floats, floor: float | None = None) -> Floats:
        """A column of scales gives a row for each."""
        floor = floor or (OUTLIER_PROBABILITY if self.rivals.shape[1] <= _RIVALS else SAMPLED_OUTLIER_PROBABILITY)
        chosen = np.exp(np.maximum(-self.margins / scale, -50))
        total = (np.exp(np.maximum(self.rivals / np.asarray(scale, np.float32)[..., None], -50)) * self.counts).sum(
            axis=-1
        )
        # The engine's token may lie outside the stored rivals.
        return np.log(chosen / np.maximum(total, chosen + (self.margins > 0)) + floor)

    def by_reply(self, values: Floats) -> Floats:
        return np.bincount(self.reply, values).astype(float)


def _columns(scores: Scores, with_tail: bool) -> tuple[Floats, Floats, Floats]:
    rows = scores.usable
    logits = scores.top_logits[rows] if with_tail else scores.top_logits[rows, :_RIVALS]
    counts = np.ones_like(logits)
    if with_tail and scores.tail_logits is not None and scores.tail_counts is not None:
        logits, counts = np.hstack([logits, scores.tail_logits[rows]]), np.hstack([counts, scores.tail_counts[rows]])
    return np.minimum(logits - logits[:, :1], 0), counts, scores.margins[rows]


class Fit(NamedTuple):
    scale: float
    log_likelihood: float


def fit_noise(choices: Choices, floor: float | None = None) -> Fit:
    if not len(choices):
        return Fit(SMALLEST_SCALE, 0.0)
    log_scale, value = maximise(
        lambda x: float(choices.log_likelihoods(math.exp(x), floor).sum(dtype=np.float64)),
        math.log(SMALLEST_SCALE),
        math.log(LARGEST_SCALE),
        grid=10,
        steps=7,
    )
    return Fit(math.exp(log_scale), value)


def overall_noise(choices: Choices) -> float:
    """As fit_noise, but outliers count in full once there are too many to be accidents."""
    scale = fit_noise(choices).scale
    outliers = int((choices.margins > max(10 * scale, _CLOSE_CALL)).sum()) if choices.rivals.shape[1] <= _RIVALS else 0
    return fit_noise(choices, floor=1e-30).scale if outliers >= max(3, 0.01 * len(choices)) else scale


def outlier_chance(choices: Choices, margin: float, rate: float) -> float:
    """The chance of so many outliers, if a healthy engine makes them at `rate`. One alone never counts."""
    count = int((choices.margins > margin).sum())
    return poisson_tail(count, rate * len(choices)) if count > 1 else 1.0


def noise_between(exact: Sequence[Scores], rounded: Sequence[Scores]) -> float:
    """The τ that greedy decoding with `rounded` would show. It uses the logits, so it needs few tokens."""
    shifts, gaps = [np.zeros(0)], [np.zeros(0)]
    for before, after in zip(exact, rounded, strict=True):
        moved = (after.logits_of(before.top_ids[:, :2]) - before.top_logits[:, :2])[before.usable]
        shifts.append(moved[:, 0] - moved[:, 1])
        gaps.append((before.top_logits[:, 0] - before.top_logits[:, 1])[before.usable])
    shift, gap = np.concatenate(shifts), np.concatenate(gaps)
    if not len(shift):
        return SMALLEST_SCALE
    close = shift[gap <= max(_CLOSE_CALL, np.quantile(gap, 0.3))]
    trimmed = np.minimum(np.abs(close), 4 * np.quantile(np.abs(close), 0.8))
    # Between two tokens, softmax at τ is a logistic shift, whose deviation is τπ/√3.
    return float(np.sqrt(np.mean(trimmed**2) * 3) / math.pi)


class _Step(NamedTuple):
    explained: float = 0.0
    """Of the sum of squares."""
    place: int = 0
    before: Floats = np.zeros(1)
    after: Floats = np.zeros(1)


def _best_step(places: Ints, values: Floats) -> _Step:
    order, count = np.argsort(places, kind="stable"), len(places)
    places, values = places[order], values[order]
    sizes = np.arange(_TOKENS_BESIDE_A_BREAK, count - _TOKENS_BESIDE_A_BREAK + 1)
    if not len(sizes := sizes[places[sizes] > places[sizes - 1]]):
        return _Step()
    sums = np.cumsum(values)[sizes - 1]
    rises = (values.sum() - sums) / (count - sizes) - sums / sizes
    explained = sizes * (count - sizes) / count * np.maximum(rises, 0) ** 2
    size = sizes[np.argmax(explained)]
    return _Step(float(explained.max()), int(places[size]), values[:size], values[size:])


def break_point(positions: Ints, rows: Ints, disagreement: Floats, ordinary: float, rise: float) -> int | None:
    """The position from which the disagreement is more than `ordinary`, and higher by `rise` than before it.

    None if the number of tokens generated so far, `rows`, tells it better than the position in the context.
    """
    step = _best_step(positions, disagreement)
    before, after = step.before.mean(), step.after.mean()
    # A few tokens that happen to agree prove nothing, so they are judged by the larger spread.
    nats = step.explained / (2 * max(step.before.var(), step.after.var(), 1e-9))
    is_sharp = before < ordinary < after and after - before > rise and nats > BREAK_NATS
    return step.place if is_sharp and step.explained >= _best_step(rows, disagreement).explained else None
