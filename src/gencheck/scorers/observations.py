"""What was observed of an engine: its exchanges, their scores, and the calibration. Nothing here changes once made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.records.chat_format import ChatFormat
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import IMAGES, MAIN_CHECKS, Exchange
from gencheck.records.finding import Finding
from gencheck.records.scores import Scores
from gencheck.scorers.base import Scorer
from gencheck.scorers.calibration import Calibration
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.prompt_edits import with_edits
from gencheck.stats.budget import Budget
from gencheck.stats.noise import Choices
from gencheck.stats.thresholds import DATE_TOKENS

Scored = tuple[Exchange, Scores]


class ImageDiagnosis(NamedTuple):
    """Replies to prompts with images have a noise limit and causes of their own."""

    calibration: Calibration
    findings: tuple[Finding, ...] = ()
    unconfirmed: tuple[tuple[str, str], ...] = ()
    """Causes that no second image was there to confirm: the exchange's id, and the cause's summary."""
    is_out_of_time: bool = False
    certain: tuple[Any, ...] = ()
    """The search's suspects that a further round starts from."""


@dataclass(frozen=True)
class Observations:
    exchanges: tuple[Exchange, ...]
    engine: EngineInfo
    scorer: Scorer | None = None
    end_tokens: Mapping[int, str] = field(default_factory=dict)
    """Known from the model's small files, before any weights."""
    budget: Budget = field(default_factory=Budget)
    _calibration: Calibration | None = None
    images: ImageDiagnosis | None = None
    is_about_images: bool = False
    """With a reference, judges see either the requests that have images or the others."""

    @property
    def on_images(self) -> "Observations":
        calibration = self.images.calibration if self.images else self._calibration
        return replace(self, is_about_images=True, _calibration=calibration)

    @property
    def sides(self) -> list["Observations"]:
        """Each exchange is covered by one of them."""
        return [self, self.on_images] if self.knows_the_model else [self]

    def covers(self, exchange: Exchange) -> bool:
        return not self.knows_the_model or bool(exchange.request.images) == self.is_about_images

    @property
    def reference(self) -> Scorer:
        assert self.scorer, "a judge that needs the reference is skipped without one"
        return self.scorer

    @property
    def knows_the_model(self) -> bool:
        return bool(self.scorer and self.scorer.knows_the_model)

    @property
    def card(self) -> ModelCard | None:
        return self.scorer.card if self.scorer else None

    @property
    def chat_format(self) -> ChatFormat | None:
        return self.scorer.chat_format if self.scorer else None

    @property
    def calibration(self) -> Calibration:
        assert self._calibration, "replies are calibrated before they are judged"
        return self._calibration

    @property
    def hypothesis(self) -> Hypothesis:
        return self._calibration.hypothesis if self._calibration else NO_FAULT

    @property
    def excluded(self) -> frozenset[str]:
        return self._calibration.excluded if self._calibration else frozenset()

    def knowing(self, **facts: Any) -> "Observations":
        return replace(self, _calibration=replace(self.calibration, **facts))

    def with_exchanges(self, exchanges: Sequence[Exchange]) -> "Observations":
        """Other replies of the same engine, under the same calibration."""
        return replace(self, exchanges=tuple(exchanges))

    def of(self, *checks: str) -> list[Exchange]:
        """Those that have a reply to judge."""
        return [e for e in self.exchanges if e.check in checks and e.answered and not e.is_redacted and self.covers(e)]

    @cached_property
    def main_replies(self) -> list[Exchange]:
        """To the user's own prompts and the built-in greedy probes, or read from a file."""
        return [e for e in self.of(*MAIN_CHECKS, IMAGES) if not e.request.constrained and not self.has_other_prompt(e)]

    def has_other_prompt(self, exchange: Exchange) -> bool:
        """Its count shows that tools or reasoning were rendered otherwise, and the engine does not say how."""
        card, counted = self.card, self.engine.counts_are_exact and exchange.reply.prompt_tokens
        if (
            exchange.request.is_plain
            or exchange.request.images
            or exchange.has_reported_prompt
            or not (card and counted)
        ):
            return False
        try:
            ids = with_edits(self.hypothesis.edits, card, exchange, card.prompt_ids(exchange.request))
        except TemplateRefuses:
            return False
        return abs(len(ids) - counted) > DATE_TOKENS

    @cached_property
    def greedy(self) -> list[Exchange]:
        """Each different greedy reply once."""
        return distinct([e for e in self.main_replies if e.greedy and e.id not in self.excluded])

    @cached_property
    def measured(self) -> list[Exchange]:
        """Those on which the noise is measured. With logprobs, sampled replies serve too."""
        if not self.calibration.uses_logprobs:
            return self.greedy
        return distinct([e for e in self.main_replies if (e.greedy or has_rivals(e)) and e.id not in self.excluded])

    def scored(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> list[Scored]:
        scores = self.scorer.score(exchanges, hypothesis or self.hypothesis) if self.scorer else []
        return [(e, s) for e, s in zip(exchanges, scores, strict=False) if s and e.id not in self.excluded]

    def scores(self, exchange: Exchange, hypothesis: Hypothesis | None = None) -> Scores | None:
        return next((scores for _, scores in self.scored([exchange], hypothesis)), None)

    def choices(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> Choices:
        return Choices.of(self.noise_rows(exchanges, hypothesis))

    def noise_rows(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> list[Scores]:
        return [self.rows_to_judge(scores) for _, scores in self.scored(exchanges, hypothesis)]

    def rows_to_judge(self, scores: Scores) -> Scores:
        """Those that measure noise, without logprobs that cannot be trusted."""
        rows = self.reference.noise_rows(scores)
        if not (calibration := self._calibration):
            return rows
        rows = rows if calibration.uses_logprobs else replace(rows, logprobs=None)
        return rows if calibration.uses_chosen_logprobs else replace(rows, chosen_logprobs=None)


def distinct(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """A repeat of a request that got the same reply is no new evidence."""
    first: dict[object, Exchange] = {}
    for exchange in exchanges:
        logprobs = tuple(round(entry.logprob or 0, 1) for entry in exchange.reply.logprobs or ())
        first.setdefault((prompt_key(exchange), exchange.reply.text, logprobs), exchange)
    return list(first.values())


def prompt_key(exchange: Exchange) -> object:
    request, arguments = exchange.request, repr(exchange.request.template_arguments)
    return request.text, bool(request.messages), tuple(request.prompt_ids or ()), arguments, request.images
