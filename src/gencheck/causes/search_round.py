"""One round of the search: what a candidate may ask, and what it gives back."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gencheck.causes.rankings import Ranked, Rankings
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, PromptDifference, Severity
from gencheck.records.scores import Floats, Scores
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.scorers.judge_input import JudgeInput, assumed_temperature, prompt_key
from gencheck.stats.mismatch import Mismatch, Residuals
from gencheck.stats.noise import Choices, excess_nats, fit_noise, overall_noise
from gencheck.stats.thresholds import (
    FAR_OVER_THE_LIMIT,
    LEAD_SHARE,
    LEAST_EFFECT,
    QUIET_RATIO,
    WIDE_SEARCH_LIMIT_SHARE,
    WIDE_SEARCH_NOISE,
    WORTH_A_TRIAL_SHARE,
)

# Tokens to choose on, and to confirm on.
_OF_TEXT, _OF_LOGPROBS, _OF_A_LARGE_FAULT = (300, math.inf), (300, 600), (40, 70)
_FEWEST_ROWS, _FEWEST_RAW_PROMPTS = 8, 4
_SIFTED_LOGPROBS, _SIFTED_TOKENS = 24, 48
_SPARE_HEAT = 1.15  # The search has the worst replies, and few of them.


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
    """The engine's own report shows it, or a test of its own did, so replay only has to agree."""
    is_approximate: bool = False
    """The candidate only resembles the fault, so some disagreement will remain."""
    prompts: PromptDifference | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)
    excludes: frozenset[str] = frozenset()
    """Exchanges that it spoils in a way that cannot be replayed."""
    fix: str = ""
    """Where the usual one for its id would not do."""
    by_layer: dict[str, list[float]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """The same tokens under two hypotheses."""

    before: float
    after: float
    """τ without and with the candidate."""
    by_reply: Floats
    tokens: int
    by_logprobs: bool = False

    @property
    def share(self) -> float:
        """Of the squared noise: what the candidate explains."""
        return 1 - (self.after / self.before) ** 2

    @property
    def promise(self) -> float:
        """As `share`, to rank candidates by. The noise of garbage text is off its scale, but its gain still tells."""
        return (
            self.share if self.by_logprobs else max(self.share, 1 - math.exp(-max(0, self.gain) / max(1, self.tokens)))
        )

    @property
    def gain(self) -> float:
        return float(self.by_reply.sum())


@dataclass(frozen=True)
class SearchRound:
    inputs: JudgeInput
    exchanges: list[Exchange]
    deadline: float = float("inf")
    rankings: Rankings = field(default_factory=Rankings)
    whole: "SearchRound | None" = None
    """The round of which this one has a part of the replies."""
    is_wide: bool = False
    _measured: dict[object, float] = field(default_factory=dict)

    @property
    def current(self) -> Hypothesis:
        return self.inputs.hypothesis

    @property
    def card(self) -> ModelCard | None:
        return self.inputs.reference.card

    @property
    def has_logprobs(self) -> bool:
        return self.inputs.calibration.uses_logprobs

    @property
    def shows_noise(self) -> bool:
        """False for sampled text, in which a temperature looks the same."""
        return self.has_logprobs or all(exchange.greedy for exchange in self.exchanges)

    @cached_property
    def on_raw_prompts(self) -> "SearchRound":
        """Chats share the template's opening, so rounding moves them all alike, and one cannot confirm another."""
        raw = [e for e in self.exchanges if not e.request.messages and len(self.inputs.mismatch([e])) >= _FEWEST_ROWS]
        if len(raw) < _FEWEST_RAW_PROMPTS or len(raw) == len(self.exchanges) or self.break_point:
            return self
        return SearchRound(self.inputs, raw, self.deadline, self.rankings, self)

    @cached_property
    def widened(self) -> "SearchRound":
        """With every reply in its halves, however large the fault."""
        return SearchRound(self.inputs, self.exchanges, self.deadline, self.rankings, self, is_wide=True)

    @property
    def has_chats(self) -> bool:
        return any(exchange.request.messages for exchange in self.split[1])

    @cached_property
    def split(self) -> tuple[list[Exchange], list[Exchange]]:
        """Replies to choose a candidate on, and replies to other prompts to confirm it on. Both get bad ones."""
        by_prompt: dict[object, list[Exchange]] = {}
        for exchange in list(filter(self._is_worth_replaying, self.exchanges)) or self.exchanges:
            by_prompt.setdefault(prompt_key(exchange), []).append(exchange)
        groups = [(self.inputs.choices(group).margins, group) for group in by_prompt.values()]
        choosing: list[Exchange] = []
        confirming: list[Exchange] = []
        groups.sort(key=lambda pair: -np.minimum(pair[0], 3).sum())
        room = list(_OF_LOGPROBS if self.has_logprobs else _OF_TEXT)
        if self.has_logprobs and self.is_far_over_the_limit and not (self.break_point or self.is_wide):
            room = list(_OF_A_LARGE_FAULT)
            # The worst for their length first, since a long reply would fill a half alone.
            groups.sort(key=lambda pair: -np.minimum(pair[0], 3).sum() / (1 + len(pair[0])) ** 1.5)
        for rank, (margins, group) in enumerate(groups):
            half = int(rank % 2 or room[0] <= 0)
            if room[half] > 0:
                (choosing, confirming)[half].extend(group)
                room[half] -= len(margins)
        return choosing, confirming

    def _is_worth_replaying(self, exchange: Exchange) -> bool:
        """Beside logprobs, a few tokens or a text that agrees add little for the length of their prompt."""
        if not self.has_logprobs or len(self.inputs.mismatch([exchange])) >= _FEWEST_ROWS:
            return True
        return exchange.greedy and excess_nats(self.inputs.choices([exchange]), self.inputs.calibration.warn_at) > 3

    @cached_property
    def sample(self) -> list[Exchange]:
        """The starts of a few choosing replies, on which many candidates can be sifted."""
        wanted = _SIFTED_LOGPROBS if self.has_logprobs else _SIFTED_TOKENS
        scored = [(e, self.inputs.reference.noise_rows(s)) for e, s in self.inputs.scored(self.choosing)]
        if scored and np.median([s.count for _, s in scored]) <= 2 * _FEWEST_ROWS:
            return self.choosing
        heads = []
        for exchange, scores in sorted(scored, key=lambda pair: len(pair[1].prompt) / (1 + pair[1].usable[:32].sum())):
            if wanted > 0:
                length = int(np.searchsorted(np.cumsum(scores.usable), wanted)) + 1
                heads.append(self.head(exchange, length))
                wanted -= int(scores.usable[:length].sum())
        return heads

    def head(self, exchange: Exchange, tokens: int) -> Exchange:
        scores = self.inputs.scores(exchange)
        ids = scores.output[:tokens] if scores else None
        return exchange.model_copy(update={"reply": exchange.reply.model_copy(update={"token_ids": ids})})

    @property
    def choosing(self) -> list[Exchange]:
        return self.split[0]

    @cached_property
    def noise(self) -> float:
        return self.whole.noise if self.whole else self.inputs.noise_of(self.exchanges)

    @cached_property
    def break_point(self) -> int | None:
        return self.inputs.break_point(self.exchanges)

    @property
    def noise_of_sampling(self) -> float:
        return 0 if self.shows_noise else _SPARE_HEAT * max(map(assumed_temperature, self.exchanges))

    @property
    def is_over_the_limit(self) -> bool:
        return self.noise > math.hypot(self.inputs.calibration.warn_at, self.noise_of_sampling)

    @property
    def is_far_over_the_limit(self) -> bool:
        return self.noise > FAR_OVER_THE_LIMIT * self.inputs.calibration.warn_at

    @cached_property
    def is_quiet(self) -> bool:
        """The logprobs leave no room for a fault in the forward pass, so that no replay is spent on one."""
        calibration = self.inputs.calibration
        usual = (
            QUIET_RATIO * calibration.sensitivity * calibration.expected["8"]
            if calibration.precision == "8"
            else LEAST_EFFECT
        )
        return self.has_logprobs and self.noise <= usual and not self.break_point

    def ranked(self, *groups: Sequence[Exchange]) -> Ranked | None:
        """The changes to single blocks, by how much of the disagreement on these replies each would explain."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        return self.rankings.of(self.inputs, groups)

    @cached_property
    def lead(self) -> float:
        """The largest share of the mismatch that one block seems to explain."""
        if self.is_quiet or not self.has_logprobs:
            return 0.0
        if (search := self.on_raw_prompts) is not self:
            return search.lead
        is_first_round = len(self.inputs.choices(self.split[1])) < _OF_LOGPROBS[0] / 2
        ranked = self.ranked(*(groups := self.split[: 1 + is_first_round]))
        if not ranked or ranked.best_share <= WORTH_A_TRIAL_SHARE:
            return ranked.best_share if ranked else 0.0
        trials = [self.current + changed_model(blocks=(change,)) for change in ranked.trials(2)]
        return max(found.share for found in self.compare(trials, [e for group in groups for e in group]))

    @cached_property
    def is_far_off(self) -> bool:
        """Worth the wide search: the noise is more than the engine's precision is known to explain."""
        calibration = self.inputs.calibration
        if self.whole:
            return self.whole.is_far_off
        if self.has_logprobs:
            return self.is_over_the_limit or bool(self.break_point) or self.lead > LEAD_SHARE
        is_known = calibration.basis != "assumed"
        return self.noise > (WIDE_SEARCH_LIMIT_SHARE * calibration.warn_at if is_known else WIDE_SEARCH_NOISE)

    def once(self, measure: Callable[["SearchRound", Hypothesis], float], hypothesis: Hypothesis) -> float:
        if (measure, hypothesis) not in self._measured:
            self._measured[measure, hypothesis] = measure(self, hypothesis)
        return self._measured[measure, hypothesis]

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
        # A penalty changes which token is chosen, and need not change the logprobs.
        are_penalties = [hypothesis.hidden_penalty != self.current.hidden_penalty for hypothesis in hypotheses]
        return [
            compare(current, other) if is_penalty else self.between(current, other)
            for other, is_penalty in zip(others, are_penalties, strict=True)
        ]

    def between(self, before: Sequence[Scores], after: Sequence[Scores]) -> Comparison:
        """Each reply by its logprobs, if it has any."""
        calibration, pairs = self.inputs.calibration, list(zip(before, after, strict=True))
        if not self.has_logprobs:
            return compare(before, after)
        old, new = (Mismatch.of([Residuals.of(*pair[::way]) for pair in pairs]) for way in (1, -1))
        if not len(old):
            return compare(before, after)
        # As if a position had two degrees of freedom. Its logprobs have more, but they do not move apart.
        gains = np.bincount(old.reply, 2 * (old.logarithms - new.logarithms), len(pairs)).astype(float)
        texts = [place for place in range(len(pairs)) if place not in old.reply]
        first, second = ([row[place] for place in texts] for row in (before, after))
        rest = compare(first, second)
        gains[texts] = rest.by_reply
        noises = calibration.noise_of(Choices.of(first), old), calibration.noise_of(Choices.of(second), new)
        return Comparison(*noises, gains, len(old) + rest.tokens, by_logprobs=True)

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
