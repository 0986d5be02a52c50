"""A trusted vLLM or SGLang deployment as the reference, through its prompt logprobs."""

from collections.abc import Sequence

import numpy as np

from gencheck.engines.prompt_logprobs import LONGEST, Row, sglang_request, sglang_rows, vllm_request, vllm_rows
from gencheck.engines.servers.openai import model_cards, owned_by
from gencheck.engines.transport import ErrorReply, Transport
from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.scores import NO_TOKEN, Job, ModelChange, Replay, Scores
from gencheck.records.secrets import ApiKey, without_keys
from gencheck.scorers.alignment import AlignedReply
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.scorers.replaying import ReplayScorer
from gencheck.stats.thresholds import UNSIMULATED_NOISE

_TOP = 20  # vLLM's default limit.
_TAIL_TOKENS = 1000.0


class _PromptLogprobs:
    def __init__(self, transport: Transport, card: ModelCard) -> None:
        self._transport, self._card = transport, card
        served = [str(entry["id"]) for entry in model_cards(transport)]
        self._model = card.name if card.name in served or not served else served[0]
        self._is_sglang = owned_by(transport, "sglang")

    def score(self, replay: Replay) -> Scores:
        # One more token is appended, to learn what would follow the reply.
        ids = [*replay.prompt, *replay.output, next(iter(self._card.end_tokens), 0)]
        try:
            return self._scores(replay, self._rows(ids, len(replay.output) + 1))
        except (ErrorReply, LookupError, TypeError, ValueError) as error:
            why = f" ({error})" if isinstance(error, ErrorReply) else ""
            raise GencheckError(
                f"{self._transport.url} gives no prompt logprobs{why}; point --reference at vLLM or SGLang."
            ) from None

    def _rows(self, ids: list[int], count: int) -> list[Row]:
        if self._is_sglang:
            return sglang_rows(self._transport.post(*sglang_request(ids, count, _TOP)), ids[-count:])
        return vllm_rows(self._transport.post(*vllm_request(self._model, ids, _TOP)), ids[-count:])

    def _scores(self, replay: Replay, rows: list[Row]) -> Scores:
        ranked = [sorted(top.items(), key=lambda pair: -pair[1])[:_TOP] for _, top in rows]
        logits = np.array([[value for _, value in row] for row in ranked], dtype=np.float32)
        ends = [max((top.get(end, -50.0) for end in self._card.end_tokens), default=-50.0) for _, top in rows]
        tokens = np.array([*replay.output, NO_TOKEN])
        # What the top leaves over is spread thinly, which is near enough for sampled replies.
        leftover = np.maximum(1 - np.exp(logits).sum(axis=1, keepdims=True), 1e-9)
        tail = np.minimum(np.log(leftover / _TAIL_TOKENS), logits[:, -1:])
        return Scores(
            prompt=replay.prompt,
            tokens=tokens,
            chosen=np.where(tokens == NO_TOKEN, logits[:, 0], np.array([own for own, _ in rows], dtype=np.float32)),
            top_ids=np.array([[token for token, _ in row] for row in ranked]),
            top_logits=logits,
            log_total=np.zeros(len(rows)),
            end_logit=np.array(ends, dtype=np.float32),
            usable=tokens != NO_TOKEN,
            tail_logits=tail if replay.whole_distribution else None,
            tail_counts=np.full_like(tail, _TAIL_TOKENS) if replay.whole_distribution else None,
        )


class RemoteScorer(ReplayScorer):
    has_logits = False
    longest_replay = LONGEST

    def __init__(self, card: ModelCard, transport: Transport) -> None:
        # The deployment is taken to run at 16 bits.
        super().__init__(card, f"prompt logprobs of {transport.url}", ["bf16"])
        self._deployment = _PromptLogprobs(transport, card)

    def can(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.model_change == ModelChange() and hypothesis.hidden_penalty is None

    def replayed(self, jobs: Sequence[Job]) -> Sequence[Scores | None]:
        return [self._deployment.score(replay) for replay, _ in jobs]

    def _first_reading(self, exchange: Exchange) -> AlignedReply | str:
        if exchange.request.images:
            return "image"
        text = f"{exchange.request.text} {exchange.reply.text} {exchange.content}"
        return super()._first_reading(exchange) if without_keys(text) == text else "key"

    def expected_noise(self, precision: str, exchanges: Sequence[Exchange]) -> float:
        return UNSIMULATED_NOISE[precision]


def remote_scorer(url: str, card: ModelCard, timeout: float, key: ApiKey) -> RemoteScorer:
    return RemoteScorer(card, Transport(url, timeout, key))
