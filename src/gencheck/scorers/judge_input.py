"""What judges read: the exchanges, their scores, and the calibration. Nothing here changes once it is made."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.records.chat_format import ChatFormat
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import IMAGES, MAIN_CHECKS, Exchange
from gencheck.records.finding import Finding, Spot
from gencheck.records.precision import Precision
from gencheck.records.scores import NO_TOKEN, Scores
from gencheck.scorers.base import Scorer
from gencheck.scorers.calibration import Calibration, simulate_limits
from gencheck.scorers.honesty import why_unusable
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.prompt_edits import with_edits
from gencheck.stats.budget import Budget, Level
from gencheck.stats.mismatch import NOISE_PER_MISMATCH, Mismatch, Residuals, mismatch_of
from gencheck.stats.noise import Choices, break_point, excess_nats, outlier_chance
from gencheck.stats.thresholds import BREAK_RATIO, DATE_TOKENS, FAR_FORK, HOTTEST_DEFAULT, PROMPT_VARIATION_NATS

Scored = tuple[Exchange, Scores]

_CONTEXT_CHARACTERS = 120
_ORDINARY_SURPRISE, _MOST_SURPRISE = 0.5, 4  # Margins, in multiples of the limit.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class ImageDiagnosis(NamedTuple):
    """Replies to prompts with images have a noise limit and causes of their own."""

    calibration: Calibration
    findings: tuple[Finding, ...] = ()
    unconfirmed: tuple[tuple[str, str], ...] = ()
    """Causes that no second image was there to confirm: the exchange's id, and the cause's summary."""
    is_out_of_time: bool = False


@dataclass(frozen=True)
class JudgeInput:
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
    def on_images(self) -> "JudgeInput":
        calibration = self.images.calibration if self.images else self._calibration
        return replace(self, is_about_images=True, _calibration=calibration)

    @property
    def sides(self) -> list["JudgeInput"]:
        """Each exchange is covered by one of them."""
        return [self, self.on_images] if self.scorer else [self]

    def covers(self, exchange: Exchange) -> bool:
        return not self.scorer or bool(exchange.request.images) == self.is_about_images

    @property
    def reference(self) -> Scorer:
        assert self.scorer, "a judge that needs the reference is skipped without one"
        return self.scorer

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

    def calibrated(self, promised: Precision | None) -> "JudgeInput":
        """With the limits simulated and the noise measured, for a model without a fault."""
        greedy = [exchange for exchange, _ in self.scored(self.greedy)]
        replies = distinct(self.main_replies)
        mismatch = why_unusable([(e, self.reference.noise_rows(s)) for e, s in self.scored(replies)])
        limits = simulate_limits(
            self.reference,
            greedy or self.main_replies,
            promised,
            self.engine.precision,
            mismatch or mismatch_of(self.noise_rows(replies)),
        )
        return replace(self, _calibration=limits).under(NO_FAULT)

    def under(self, hypothesis: Hypothesis, excluded: frozenset[str] = frozenset()) -> "JudgeInput":
        """With the same limits, and the noise that these causes leave."""
        other = replace(
            self, _calibration=replace(self.calibration, hypothesis=hypothesis, excluded=excluded, sensitivity=1)
        )
        measured = other.calibration.measured_on(other.choices(other.greedy), other.mismatch(other.measured))
        return replace(other, _calibration=measured.allowing_for_its_causes(self.reference, other.measured))

    def knowing(self, **facts: Any) -> "JudgeInput":
        return replace(self, _calibration=replace(self.calibration, **facts))

    def with_exchanges(self, exchanges: Sequence[Exchange]) -> "JudgeInput":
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
        return [self.reference.noise_rows(scores) for _, scores in self.scored(exchanges, hypothesis)]

    def mismatch(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> Mismatch:
        """Empty if logprobs are not used."""
        return mismatch_of(self.noise_rows(exchanges, hypothesis) if self.calibration.uses_logprobs else ())

    def noise_of(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> float:
        mismatch = self.mismatch(exchanges, hypothesis)
        choosing = [exchange for exchange in exchanges if exchange.greedy or not len(mismatch)]
        return self.calibration.noise_of(self.choices(choosing, hypothesis), mismatch)

    def break_point(self, exchanges: Sequence[Exchange]) -> int | None:
        """The position from which the noise is over its limit, if it is clearly lower before."""
        replies, limit = self.noise_rows(exchanges), self.calibration.warn_at
        if len(mismatch := self.mismatch(exchanges)):
            rows = [np.flatnonzero(Residuals.of(scores).rows) for scores in replies]
            values, ordinary, rise = mismatch.logarithms, math.log(limit / NOISE_PER_MISMATCH), math.log(BREAK_RATIO)
        else:
            rows = [np.flatnonzero(scores.usable) for scores in replies]
            values = np.minimum(Choices.of(replies).margins / limit, _MOST_SURPRISE)
            ordinary = rise = _ORDINARY_SURPRISE
        positions = [len(scores.prompt) + own for scores, own in zip(replies, rows, strict=True)]
        return break_point(np.concatenate(positions), np.concatenate(rows), values, ordinary, rise) if rows else None

    def exceeds_noise(self, exchanges: Sequence[Exchange], level: Level, hypothesis: Hypothesis | None = None) -> bool:
        """Whether these greedy replies differ from the reference by more than the engine's own noise explains."""
        choices, calibration, each = self.choices(distinct(exchanges), hypothesis), self.calibration, level.shared_by(2)
        if outlier_chance(choices, calibration.decisive_margin, calibration.outlier_rate) < each.p_value:
            return True
        # A baseline sees one fork of a reply at most, so one that is far beyond any rounding has to do.
        if not self.reference.scores_any_text and self.far_forks(choices) > self.reference.has_experts:
            return True
        by_tokens = excess_nats(choices, calibration.tolerance, spare_a_reply=False)
        by_logprobs = self.mismatch(distinct(exchanges), hypothesis).excess_nats(calibration.tolerance)
        return max(by_tokens, by_logprobs) > each.nats + PROMPT_VARIATION_NATS

    def far_forks(self, choices: Choices) -> int:
        return int((choices.margins > FAR_FORK * self.calibration.decisive_margin).sum())

    def spot(self, exchange: Exchange, scores: Scores, row: int) -> Spot:
        piece, output, best = self.reference.piece, scores.output, int(scores.top_ids[row, 0])
        before, marked, after = (
            b"".join(map(piece, part)) for part in (output[:row], output[row:][:1], output[row:][1:])
        )
        # A token may be a part of a character, so the mark widens to whole ones.
        before, begun = _without_unfinished_character(before)
        rest = after.lstrip(_CONTINUATION_BYTES)
        marked = begun + marked + after[: len(after) - len(rest)]
        differs = best != scores.tokens[row] or scores.tokens[row] == NO_TOKEN
        return Spot(
            exchange=exchange.id,
            before=before.decode("utf-8", "replace")[-_CONTEXT_CHARACTERS:],
            marked=marked.decode("utf-8", "backslashreplace"),
            after=rest.decode("utf-8", "replace")[:_CONTEXT_CHARACTERS],
            expected=(begun + piece(best)).decode("utf-8", "backslashreplace") if differs else None,
        )

    def worst_spot(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> Spot | None:
        """Where the clearest disagreement starts."""
        spots = []
        for exchange, scores in self.scored(exchanges, hypothesis):
            margins = np.where(self.reference.noise_rows(scores).usable, scores.margins, 0)
            row = int(np.argmax(margins >= 0.7 * margins.max()))
            spots.append((float(margins[row]), exchange, scores, row))
        worst = max(spots, key=lambda spot: spot[0], default=None)
        return self.spot(*worst[1:]) if worst and worst[0] > 0 else None


def _without_unfinished_character(data: bytes) -> tuple[bytes, bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data)
    unfinished, _ = decoder.getstate()
    return data.removesuffix(unfinished), unfinished


def assumed_temperature(exchange: Exchange) -> float:
    """The highest that a healthy engine may have used."""
    asked = exchange.request.settings.temperature
    return 0 if exchange.greedy else HOTTEST_DEFAULT if asked is None else asked


def distinct(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """A repeat of a request that got the same reply is no new evidence."""
    first: dict[object, Exchange] = {}
    for exchange in exchanges:
        first.setdefault((prompt_key(exchange), exchange.reply.text), exchange)
    return list(first.values())


def prompt_key(exchange: Exchange) -> object:
    request, arguments = exchange.request, repr(exchange.request.template_arguments)
    return request.text, bool(request.messages), tuple(request.prompt_ids or ()), arguments, request.images


def text_spot(exchange: Exchange, start: int, end: int, expected: str | None = None, text: str | None = None) -> Spot:
    """`text` is another part of the reply than its content."""
    text = exchange.reply.text if text is None else text
    shown_end = min(end, start + _CONTEXT_CHARACTERS)
    return Spot(
        exchange=exchange.id,
        before=text[:start][-_CONTEXT_CHARACTERS:],
        marked=text[start:shown_end],
        after=text[shown_end:][:_CONTEXT_CHARACTERS],
        expected=expected,
    )
