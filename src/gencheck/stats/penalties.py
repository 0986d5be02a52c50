"""Repetition penalties: their effect on scores, and their value from an engine's choices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gencheck.records.request import NEUTRAL, Settings
from gencheck.records.scores import Floats, Ints, Scores
from gencheck.stats.noise import Choices, fit_noise
from gencheck.stats.search import interval, maximise

_COLUMNS = 24
_LARGEST = {"repetition_penalty": 2.0, "presence_penalty": 2.0, "frequency_penalty": 2.0}


class Reach(NamedTuple):
    """Which earlier tokens count. Engines differ."""

    prompt: bool
    last: int | None

    def __str__(self) -> str:
        tokens = f"the last {self.last} tokens" if self.last else "all tokens"
        return f"{tokens}, prompt included" if self.prompt else f"{tokens} of the output"


REACHES = (Reach(True, 64), Reach(False, 64), Reach(True, None), Reach(False, None))


@dataclass(frozen=True)
class Penalty:
    reach: Reach
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def applied(self, scores: Scores) -> Scores:
        logits = self.lowered(np.column_stack([scores.top_logits, scores.chosen]), repeats(scores, self.reach))
        return scores.with_logits(logits[:, :-1], logits[:, -1])

    def lowered(self, logits: Floats, counts: Ints) -> Floats:
        scaled = np.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return np.where(counts > 0, scaled - self.presence_penalty - self.frequency_penalty * counts, logits)


def repeats(scores: Scores, reach: Reach) -> Ints:
    """How often each top token, and then the chosen one, had occurred before each position."""
    sequence = np.array([*scores.prompt, *scores.output], dtype=np.int64)
    span = len(sequence) + 1
    occurrences = np.sort(sequence * span + np.arange(len(sequence)))
    stop = len(scores.prompt) + np.arange(len(scores.tokens))[:, None]
    start = np.maximum(0 if reach.prompt else len(scores.prompt), stop - (reach.last or span))
    ids = np.column_stack([scores.top_ids, scores.tokens]).astype(np.int64) * span
    return np.searchsorted(occurrences, ids + stop) - np.searchsorted(occurrences, ids + start)


def as_requested(scores: Scores, settings: Settings) -> Scores:
    """Under the request's penalties, with the reach that suits the reply best."""
    values = {name: value for name in _LARGEST if (value := getattr(settings, name)) is not None}
    readings = [Penalty(reach, **values).applied(scores) for reach in REACHES]
    return min(readings, key=lambda reading: float(np.minimum(reading.margins, 5)[reading.usable].sum()))


class PenaltyFit(NamedTuple):
    penalty: Penalty
    value: float
    low: float
    high: float
    log_likelihood: float
    curve: list[tuple[float, float]]


def fit_penalty(
    replies: Sequence[Scores], name: str, reaches: Sequence[Reach] = REACHES, *, with_interval: bool = False
) -> PenaltyFit:
    return max((_fit(replies, name, reach, with_interval) for reach in reaches), key=lambda fit: fit.log_likelihood)


def _fit(replies: Sequence[Scores], name: str, reach: Reach, with_interval: bool) -> PenaltyFit:
    # All replies in one table, with the chosen token in its last column.
    columns = [*range(min(_COLUMNS, *(scores.top_ids.shape[1] for scores in replies))), -1]
    logits = np.concatenate([np.column_stack([s.top_logits, s.chosen])[s.usable][:, columns] for s in replies])
    counts = np.concatenate([repeats(scores, reach)[scores.usable][:, columns] for scores in replies])
    neutral, tried = NEUTRAL[name], {}

    def likelihood(value: float) -> float:
        if value not in tried:
            lowered = replace(Penalty(reach), **{name: value}).lowered(logits, counts)  # type: ignore[arg-type]
            tried[value] = fit_noise(Choices.among(lowered[:, :-1], lowered[:, -1])).log_likelihood
        return tried[value]

    # Searching the root puts more of the grid near neutral, where real values lie.
    steps = 10 if with_interval else 6
    root, best = maximise(lambda x: likelihood(neutral + x * x), 0, (_LARGEST[name] - neutral) ** 0.5, 7, steps)
    value = neutral + root * root
    low, high = interval(likelihood, value, neutral, _LARGEST[name]) if with_interval else (value, value)
    curve = sorted((round(x, 4), round(y - likelihood(neutral), 1)) for x, y in list(tried.items()))
    return PenaltyFit(replace(Penalty(reach), **{name: value}), value, low, high, best, curve)  # type: ignore[arg-type]
