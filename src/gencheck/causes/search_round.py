"""One round of the search: what a candidate may ask, and what it gives back."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, PromptDifference, Severity
from gencheck.records.scores import Floats, Scores
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.scorers.judge_input import JudgeInput, prompt_key
from gencheck.stats.noise import Choices, fit_noise, overall_noise
from gencheck.stats.thresholds import WIDE_SEARCH_LIMIT_SHARE, WIDE_SEARCH_NOISE

_CHOOSING_TOKENS = 300


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Cause:
    id: str
    summary: str
    change: Hypothesis = NO_FAULT
    """What gives the reference the same fault."""
    params: dict[str, Any] = field(default_factory=dict)
    severity: Severity = "error"
    blame: Blame = "engine"
    is_reported: bool = False
    """The engine's own report shows it, so replay only has to agree."""
    is_approximate: bool = False
    """The candidate only resembles the fault, so some disagreement will remain."""
    prompts: PromptDifference | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)
    excludes: frozenset[str] = frozenset()
    """Exchanges that it spoils in a way that cannot be replayed."""
    fix: str = ""
    """Where the usual one for its id would not do."""


@dataclass(frozen=True)
class Comparison:
    """The same tokens under two hypotheses."""

    before: float
    after: float
    """τ without and with the candidate."""
    by_reply: Floats
    tokens: int

    @property
    def gain(self) -> float:
        return float(self.by_reply.sum())


@dataclass(frozen=True)
class SearchRound:
    inputs: JudgeInput
    exchanges: list[Exchange]
    deadline: float = float("inf")

    @property
    def current(self) -> Hypothesis:
        return self.inputs.hypothesis

    @property
    def card(self) -> ModelCard | None:
        return self.inputs.reference.card

    @cached_property
    def split(self) -> tuple[list[Exchange], list[Exchange]]:
        """Replies to choose a candidate on, and replies to other prompts to confirm it on. Both get bad ones."""
        by_prompt: dict[object, list[Exchange]] = {}
        for exchange in self.exchanges:
            by_prompt.setdefault(prompt_key(exchange), []).append(exchange)
        groups = [(self.inputs.choices(group).margins, group) for group in by_prompt.values()]
        choosing: list[Exchange] = []
        confirming: list[Exchange] = []
        tokens = 0
        for rank, (margins, group) in enumerate(sorted(groups, key=lambda pair: -np.minimum(pair[0], 3).sum())):
            chooses = rank % 2 == 0 and tokens < _CHOOSING_TOKENS
            (choosing if chooses else confirming).extend(group)
            tokens += chooses * len(margins)
        return choosing, confirming

    @property
    def choosing(self) -> list[Exchange]:
        return self.split[0]

    @cached_property
    def noise(self) -> float:
        return overall_noise(self.inputs.choices(self.exchanges))

    @cached_property
    def is_far_off(self) -> bool:
        """Worth the wide search: the noise is more than the engine's precision is known to explain."""
        calibration = self.inputs.calibration
        is_known = calibration.basis != "assumed"
        return self.noise > (WIDE_SEARCH_LIMIT_SHARE * calibration.warn_at if is_known else WIDE_SEARCH_NOISE)

    def can(self, hypothesis: Hypothesis) -> bool:
        return self.inputs.reference.can(hypothesis)

    def scores(self, hypotheses: Sequence[Hypothesis], exchanges: Sequence[Exchange]) -> list[list[Scores]]:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        reference = self.inputs.reference
        return [[reference.noise_rows(s) for s in row if s] for row in reference.score_under(exchanges, hypotheses)]

    def compare(self, hypotheses: Sequence[Hypothesis], exchanges: Sequence[Exchange]) -> list[Comparison]:
        """Each against what is assumed so far."""
        current, *others = self.scores([self.current, *hypotheses], exchanges)
        return [compare(current, other) for other in others]

    def best_of(self, causes: Sequence[Cause]) -> list[Cause]:
        """The one that gains most on the choosing replies, if any gains."""
        causes = [cause for cause in causes if self.can(self.current + cause.change)]
        gains = [c.gain for c in self.compare([self.current + cause.change for cause in causes], self.choosing)]
        return [causes[int(np.argmax(gains))]] if gains and max(gains) > 0 else []


def compare(before: Sequence[Scores], after: Sequence[Scores]) -> Comparison:
    first = Choices.of([a.only(b.usable) for a, b in zip(before, after, strict=True)])
    second = Choices.of([b.only(a.usable) for a, b in zip(before, after, strict=True)])
    old, new = (fit_noise(choices).scale for choices in (first, second))
    gains = np.bincount(first.reply, second.log_likelihoods(new) - first.log_likelihoods(old), len(before))
    return Comparison(overall_noise(first), overall_noise(second), gains.astype(float), len(first))
