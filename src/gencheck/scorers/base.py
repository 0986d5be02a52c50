"""The interface between the judges and whatever knows the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from gencheck.model.card import ModelCard
from gencheck.records.chat_format import ChatFormat
from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision
from gencheck.records.scores import BlockChange, DeclaredField, Floats, Ints, ModelChange, Scores
from gencheck.records.setup import Setup
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.scorers.logprobs import has_rivals, table_of, with_chosen_logprobs, with_logprobs, without_penalised
from gencheck.stats.mismatch import with_factor
from gencheck.stats.penalties import as_requested
from gencheck.stats.thresholds import HOTTEST_DEFAULT

_LOOP_CONTEXT = 6


class Scorer(ABC):
    description: str
    end_tokens: dict[int, str]
    pad_id: int | None = None
    card: ModelCard | None = None
    is_chat_model: bool = True
    has_experts: bool = False
    parameters: int = 1
    own_precision: Precision | None = None
    """Of its weights, if they are the engine's own."""
    has_logits: bool = True
    """False for logprobs of the top tokens only, which say too little to estimate a sampler or a penalty."""
    scores_any_text: bool = True
    """False for a baseline, which knows nothing beyond a fork."""
    knows_the_model: bool = True
    """False if it knows only what the engine itself wrote, or another set-up of it."""
    earlier: Setup | None = None
    """The set-up whose logprobs it holds, unless that is the one being judged."""
    block_changes: Sequence[BlockChange] = ()
    """Those that it can make."""
    rope_parameters: Mapping[str | None, Mapping[str, Any]] = {}
    """If it can change them: for each type of layer that has its own, or else for None."""

    @property
    def chat_format(self) -> ChatFormat | None:
        return self.card.chat_format if self.card else None

    @abstractmethod
    def piece(self, token: int) -> bytes: ...

    @abstractmethod
    def id_printed_as(self, text: str) -> int | None: ...

    @abstractmethod
    def can(self, hypothesis: Hypothesis) -> bool: ...

    @abstractmethod
    def logits(self, exchanges: Sequence[Exchange], hypotheses: Sequence[Hypothesis]) -> list[list[Scores | None]]:
        """Before penalties: one list for each hypothesis, with None for a reply that cannot be scored."""

    @abstractmethod
    def why_not_scored(self, exchange: Exchange) -> str | None:
        """For an answered request: one of the ledger's reasons, or None if the whole reply can be scored."""

    @abstractmethod
    def expected_noise(self, precision: str, exchanges: Sequence[Exchange]) -> float:
        """The τ that a healthy engine would show at this precision."""

    def added_noise(
        self, change: Hypothesis, exchanges: Sequence[Exchange], under: Hypothesis = NO_FAULT
    ) -> float | None:
        """The τ that an engine would show for this change alone. None if it cannot be simulated."""
        return None

    @abstractmethod
    def prompt_up_to(self, exchange: Exchange, scores: Scores, row: int) -> str | None:
        """Its prompt and its reply before this row, as a raw prompt. None if that would give other tokens."""

    def config_fields(self) -> Sequence[DeclaredField]:
        return ()

    def slopes(
        self,
        exchanges: Sequence[Exchange],
        hypothesis: Hypothesis,
        ids: Sequence[Ints],
        weights: Sequence[Floats],
        steps: Sequence[ModelChange],
    ) -> Floats | None:
        """[exchange, step]: what each small step adds to a weighted sum of logits. None without a backward pass."""
        return None

    def prepare(self, trials: Iterable[tuple[Sequence[Exchange], Hypothesis]]) -> None:  # noqa: B027
        """These will be scored, so they can share one sweep over the weights."""

    def own_noise(self, exchanges: Sequence[Exchange]) -> float:
        """The τ that the reference's own rounding adds."""
        return 0.0

    def repeat_noise(self, exchange: Exchange) -> float | None:
        """The τ with which the earlier set-up repeated its own reply to this prompt."""
        return None

    def forget(self) -> None:
        """Drops remembered scores, so that a long audit keeps its memory flat."""
        self._tables.clear()

    @cached_property
    def _tables(self) -> dict[object, tuple[Ints, Floats]]:
        return {}

    def _with_logprobs(self, scores: Scores, exchange: Exchange) -> Scores:
        if not has_rivals(exchange):
            return with_chosen_logprobs(scores, exchange, self.id_printed_as)
        if (key := (exchange.content, scores.tokens.tobytes())) not in self._tables:
            self._tables[key] = table_of(exchange.reply.logprobs or (), scores, self.id_printed_as)
        return with_logprobs(scores, exchange, self._tables[key])

    def score(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis = NO_FAULT) -> list[Scores | None]:
        return self.score_under(exchanges, [hypothesis])[0]

    def score_under(self, exchanges: Sequence[Exchange], hypotheses: Sequence[Hypothesis]) -> list[list[Scores | None]]:
        """Several hypotheses share their passes over the weights."""
        return [
            [
                scores and _as_drawn(scores, exchange, hypothesis)
                for scores, exchange in zip(row, exchanges, strict=True)
            ]
            for row, hypothesis in zip(self.logits(exchanges, hypotheses), hypotheses, strict=True)
        ]

    def text(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode("utf-8", "replace")

    def first_end(self, scores: Scores) -> int | None:
        return next((row for row, token in enumerate(scores.output) if token in self.end_tokens), None)

    def noise_rows(self, scores: Scores) -> Scores:
        """The rows that measure noise: not the decision to stop, nor what follows it, nor a loop's repeats."""
        rows = scores.top_logits[:, 0] > scores.end_logit
        if (end := self.first_end(scores)) is not None:
            rows[end:] = False
        rows[list(_repeated_rows(tuple(scores.output)))] = False
        return scores.only(rows)


@lru_cache(maxsize=1024)
def _repeated_rows(output: tuple[int, ...]) -> tuple[int, ...]:
    """The rows whose last few tokens have come before."""
    first: dict[tuple[int, ...], int] = {}
    rows = range(_LOOP_CONTEXT, len(output))
    return tuple(row for row in rows if first.setdefault(output[row - _LOOP_CONTEXT : row], row) != row)


def assumed_temperature(exchange: Exchange) -> float:
    """The highest that a healthy engine may have used."""
    asked = exchange.request.settings.temperature
    return 0 if exchange.greedy else HOTTEST_DEFAULT if asked is None else asked


def _as_drawn(scores: Scores, exchange: Exchange, hypothesis: Hypothesis) -> Scores:
    scores = with_factor(_penalised(scores, exchange, hypothesis), hypothesis.logprob_factor)
    return scores if exchange.greedy else replace(scores, temperature=assumed_temperature(exchange))


def _penalised(scores: Scores, exchange: Exchange, hypothesis: Hypothesis) -> Scores:
    settings, hidden, raw = exchange.request.settings, hypothesis.hidden_penalty, scores
    if hidden:
        name = next((n for n in ("presence_penalty", "frequency_penalty") if getattr(hidden, n)), "repetition_penalty")
        if hypothesis.penalty_is_forced or getattr(settings, name) is None:
            scores = hidden.applied(scores)
    if settings.penalised and hypothesis.obeys_penalties:
        scores = as_requested(scores, settings)
    return scores if scores is raw else without_penalised(raw, scores)
