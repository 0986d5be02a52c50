"""One round of the search: what a candidate may ask, and what it gives back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, PromptDifference, Severity
from gencheck.records.scores import Floats, Scores
from gencheck.scorers.assumption import Assumption
from gencheck.scorers.evidence import Evidence, prompt_key
from gencheck.stats.noise import Choices, fit_noise, overall_noise

_CHOOSING_TOKENS = 300


class OutOfTime(Exception):
    pass


@dataclass
class Cause:
    id: str
    summary: str
    assume: Callable[[Assumption], Assumption]
    """Adds this cause to the others."""
    params: dict[str, Any] = field(default_factory=dict)
    severity: Severity = "error"
    blame: Blame = "engine"
    is_reported: bool = False
    """The engine's own report shows it, so replay only has to agree."""
    is_approximate: bool = False
    """The candidate only resembles the fault, so some disagreement will remain."""
    prompts: PromptDifference | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)
    refit: Callable[["Trial"], "Cause"] | None = None
    """Fits its parameter again on all the replies, given the other causes."""
    sets_aside: frozenset[str] = frozenset()
    """Exchanges that it spoils in a way that cannot be replayed."""


@dataclass(frozen=True)
class Comparison:
    """Two readings of the same tokens."""

    before: float
    after: float
    """τ without and with the candidate."""
    by_reply: Floats
    tokens: int

    @property
    def gain(self) -> float:
        return float(self.by_reply.sum())


@dataclass
class Trial:
    evidence: Evidence
    exchanges: list[Exchange]
    deadline: float = float("inf")

    @property
    def current(self) -> Assumption:
        return self.evidence.assumption

    @property
    def card(self) -> ModelCard | None:
        return self.evidence.reference.card

    @cached_property
    def split(self) -> tuple[list[Exchange], list[Exchange]]:
        """Replies to choose a candidate on, and replies to other prompts to confirm it on. Both get bad ones."""
        by_prompt: dict[object, list[Exchange]] = {}
        for exchange in self.exchanges:
            by_prompt.setdefault(prompt_key(exchange), []).append(exchange)
        groups = [(self.evidence.choices(group).margins, group) for group in by_prompt.values()]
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
        return overall_noise(self.evidence.choices(self.exchanges))

    @cached_property
    def is_blatant(self) -> bool:
        """Worth the wide search: the noise is more than the engine's precision is known to explain."""
        allowance = self.evidence.allowance
        return self.noise > (allowance.limit / 1.3 if allowance.is_known else 0.15)

    def can(self, assumption: Assumption) -> bool:
        return self.evidence.reference.can(assumption)

    def scores(self, assumptions: Sequence[Assumption], exchanges: Sequence[Exchange]) -> list[list[Scores]]:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        reference = self.evidence.reference
        return [[reference.comparable(s) for s in row if s] for row in reference.score_under(exchanges, assumptions)]

    def compare(self, assumptions: Sequence[Assumption], exchanges: Sequence[Exchange]) -> list[Comparison]:
        """Each against what is assumed so far."""
        current, *others = self.scores([self.current, *assumptions], exchanges)
        return [compare(current, other) for other in others]

    def best_of(self, causes: Sequence[Cause]) -> list[Cause]:
        """The one that gains most on the choosing replies, if any gains."""
        causes = [cause for cause in causes if self.can(cause.assume(self.current))]
        gains = [c.gain for c in self.compare([cause.assume(self.current) for cause in causes], self.choosing)]
        return [causes[int(np.argmax(gains))]] if gains and max(gains) > 0 else []


def compare(before: Sequence[Scores], after: Sequence[Scores]) -> Comparison:
    first = Choices.of([a.only(b.usable) for a, b in zip(before, after, strict=True)])
    second = Choices.of([b.only(a.usable) for a, b in zip(before, after, strict=True)])
    old, new = (fit_noise(choices).scale for choices in (first, second))
    gains = np.bincount(first.reply, second.log_likelihoods(new) - first.log_likelihoods(old), len(before))
    return Comparison(overall_noise(first), overall_noise(second), gains.astype(float), len(first))
