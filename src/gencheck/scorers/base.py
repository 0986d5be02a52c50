"""The interface between the judges and whatever knows the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

from gencheck.model.card import ModelCard
from gencheck.records.chat_format import ChatFormat
from gencheck.records.exchange import Exchange
from gencheck.records.scores import Scores
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.stats.penalties import as_requested

_LOOP_CONTEXT = 6


class Scorer(ABC):
    description: str
    end_tokens: dict[int, str]
    pad_id: int | None = None
    card: ModelCard | None = None
    is_chat_model: bool = True
    has_experts: bool = False
    uses_engines_weights: bool = False
    has_logits: bool = True
    """False for logprobs of the top tokens only, which say too little to estimate a sampler or a penalty."""
    scores_any_text: bool = True
    """False for a baseline, which knows nothing beyond a fork."""

    @property
    def chat_format(self) -> ChatFormat | None:
        return self.card.chat_format if self.card else None

    @abstractmethod
    def piece(self, token: int) -> bytes: ...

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

    def own_noise(self, exchanges: Sequence[Exchange]) -> float:
        """The τ that the reference's own rounding adds."""
        return 0.0

    def forget(self) -> None:  # noqa: B027 - only a scorer that remembers has anything to do
        """Drops remembered scores, so that a long audit keeps its memory flat."""

    def score(self, exchanges: Sequence[Exchange], hypothesis: Hypothesis = NO_FAULT) -> list[Scores | None]:
        return self.score_under(exchanges, [hypothesis])[0]

    def score_under(self, exchanges: Sequence[Exchange], hypotheses: Sequence[Hypothesis]) -> list[list[Scores | None]]:
        """Several hypotheses share their passes over the weights."""
        return [
            [
                scores and _penalised(scores, exchange, hypothesis)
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


def _penalised(scores: Scores, exchange: Exchange, hypothesis: Hypothesis) -> Scores:
    settings, hidden = exchange.request.settings, hypothesis.hidden_penalty
    if hidden:
        name = next((n for n in ("presence_penalty", "frequency_penalty") if getattr(hidden, n)), "repetition_penalty")
        if hypothesis.penalty_is_forced or getattr(settings, name) is None:
            scores = hidden.applied(scores)
    return as_requested(scores, settings) if settings.penalised and hypothesis.obeys_penalties else scores
