"""What judges work from: the exchanges, and their scores under the causes found so far."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import OWN_CASE, Exchange
from gencheck.records.finding import Spot
from gencheck.records.precision import Precision
from gencheck.records.scores import NO_TOKEN, Scores
from gencheck.scorers.allowance import Allowance
from gencheck.scorers.assumption import DECLARED, Assumption
from gencheck.scorers.base import Scorer
from gencheck.stats import budget
from gencheck.stats.noise import Choices, excess_nats, overall_noise, wild_chance

# The user's own case, the built-in greedy probes, and output read from a file.
ORDINARY = (OWN_CASE, "agreement", "")

Scored = tuple[Exchange, Scores]

_ENOUGH_TO_MEASURE = 150
_CONTEXT_CHARACTERS = 120
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass
class Evidence:
    exchanges: list[Exchange]
    engine: EngineInfo
    scorer: Scorer | None = None
    promised: Precision | None = None
    assumption: Assumption = DECLARED
    end_tokens: dict[int, str] = field(default_factory=dict)
    """Known from the model's small files, before any weights."""
    set_aside: frozenset[str] = frozenset()
    """Exchanges whose prompt is known to be wrong in a way that cannot be replayed."""

    @property
    def reference(self) -> Scorer:
        assert self.scorer, "a judge that needs the reference is skipped without one"
        return self.scorer

    def under(self, assumption: Assumption) -> "Evidence":
        other = replace(self, assumption=assumption)
        if self.scorer:
            other.allowance = self.allowance
        return other

    def of(self, *checks: str) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.check in checks and exchange.answered]

    @property
    def ordinary(self) -> list[Exchange]:
        return [exchange for exchange in self.of(*ORDINARY) if not exchange.request.settings.steered]

    @property
    def greedy(self) -> list[Exchange]:
        """Each different greedy reply once."""
        return distinct([e for e in self.ordinary if e.greedy and e.id not in self.set_aside])

    def scored(self, exchanges: Sequence[Exchange], assumption: Assumption | None = None) -> list[Scored]:
        scores = self.scorer.score(exchanges, assumption or self.assumption) if self.scorer else []
        return [(e, s) for e, s in zip(exchanges, scores, strict=False) if s and e.id not in self.set_aside]

    def scores(self, exchange: Exchange, assumption: Assumption | None = None) -> Scores | None:
        return next((scores for _, scores in self.scored([exchange], assumption)), None)

    def choices(self, exchanges: Sequence[Exchange], assumption: Assumption | None = None) -> Choices:
        return Choices.of([self.reference.comparable(scores) for _, scores in self.scored(exchanges, assumption)])

    @cached_property
    def allowance(self) -> Allowance:
        return Allowance(self.reference, self.greedy or self.ordinary, self.promised, self.engine.precision)

    @cached_property
    def noise(self) -> float:
        """The engine's own τ: measured if there are enough greedy tokens, else what its precision gives."""
        choices = self.choices(self.greedy)
        if len(choices) >= _ENOUGH_TO_MEASURE:
            return overall_noise(choices)
        return self.allowance.expected(self.allowance.precision)

    @property
    def tolerance(self) -> float:
        """A τ that other prompts stay within. A grossly wrong engine does not get to set its own."""
        noise = self.noise if self.noise <= self.allowance.limit else min(self.noise, self.allowance.outer_limit)
        return 1.5 * noise + 0.08

    @property
    def firm(self) -> float:
        """A lead, in logits, that noise does not overturn."""
        return 4 * self.tolerance + 0.5

    @property
    def is_erratic(self) -> bool:
        """So far off on ordinary prompts that finer checks would only report the same fault again."""
        return self.noise > self.allowance.limit and self.noise > self.allowance.outer_limit

    @cached_property
    def wild_rate(self) -> float:
        margins = self.choices(self.greedy).margins
        measured = float(np.mean(margins > self.firm)) if len(margins) else 0.0
        return max(2 * measured, 0.02 if self.reference.has_experts else 0.003)

    def misfits(self, exchanges: Sequence[Exchange], assumption: Assumption | None = None) -> bool:
        """Whether these greedy replies stray further than the engine's own noise explains."""
        return self.misfit(self.choices(distinct(exchanges), assumption))

    def misfit(self, choices: Choices) -> bool:
        wild = wild_chance(choices, self.firm, self.wild_rate) < budget.level("state")
        return wild or excess_nats(choices, self.tolerance, spare_a_reply=False) > budget.nats("state") + 9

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

    def worst_spot(self, exchanges: Sequence[Exchange], assumption: Assumption | None = None) -> Spot | None:
        """Where the clearest disagreement starts."""
        spots = []
        for exchange, scores in self.scored(exchanges, assumption):
            margins = np.where(self.reference.comparable(scores).usable, scores.margins, 0)
            row = int(np.argmax(margins >= 0.7 * margins.max()))
            spots.append((float(margins[row]), exchange, scores, row))
        worst = max(spots, key=lambda spot: spot[0], default=None)
        return self.spot(*worst[1:]) if worst and worst[0] > 0 else None


def _without_unfinished_character(data: bytes) -> tuple[bytes, bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data)
    unfinished, _ = decoder.getstate()
    return data.removesuffix(unfinished), unfinished


def distinct(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """A repeat of a request that got the same reply is no new evidence."""
    first: dict[object, Exchange] = {}
    for exchange in exchanges:
        first.setdefault((prompt_key(exchange), exchange.reply.text), exchange)
    return list(first.values())


def prompt_key(exchange: Exchange) -> object:
    request = exchange.request
    return request.text, bool(request.messages), tuple(request.prompt_ids or ())


def text_spot(exchange: Exchange, start: int, end: int, expected: str | None = None) -> Spot:
    text = exchange.reply.text
    shown_end = min(end, start + _CONTEXT_CHARACTERS)
    return Spot(
        exchange=exchange.id,
        before=text[:start][-_CONTEXT_CHARACTERS:],
        marked=text[start:shown_end],
        after=text[shown_end:][:_CONTEXT_CHARACTERS],
        expected=expected,
    )
