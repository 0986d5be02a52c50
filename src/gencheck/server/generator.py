"""Generation done right, unless a fault is planted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from gencheck.records.errors import GencheckError
from gencheck.records.request import DEFAULT_MAX_TOKENS, Request, Settings
from gencheck.records.scores import ModelChange, Replay, RopeChange
from gencheck.reference.decoder import Decoder
from gencheck.reference.replay import Reference
from gencheck.reference.sampler import pick_token
from gencheck.server.text_stream import TextStream

_TOP_LOGPROBS = 20
_CACHED_FROM = 48
_ROPE = {"rope-base": "rope_theta", "rope-scale": "scale"}
_DEFAULTS = {"top-k": "top_k", "top-p": "top_p", "min-p": "min_p", "repetition-penalty": "repetition_penalty"}


@dataclass(frozen=True)
class Step:
    text: str
    token: int
    logprob: float
    best: list[tuple[int, float]] = field(default_factory=list)
    finish_reason: str | None = None


class Generator:
    decoder_type = Decoder

    def __init__(self, reference: Reference, faults: Mapping[str, Any] | None = None) -> None:
        self.reference, self.card, self.faults = reference, reference.card, dict(faults or {})
        rope = [RopeChange(name, self.faults[fault]) for fault, name in _ROPE.items() if fault in self.faults]
        rope += [RopeChange("rope_type", "default")] * (self.faults.get("rope-scale") == 1)
        self._model_change = ModelChange(tuple(rope), window=self.faults.get("attention-window"))
        if not reference.can(self._model_change):
            raise GencheckError(f"That fault does not apply to {self.card.name}; choose another.")
        self._last_prompt: list[int] = []
        self._in_flight: list[list[int]] = []

    def prompt_ids(self, request: Request) -> list[int]:
        card, faults = self.card, self.faults
        ids = card.prompt_ids(request)
        if request.messages and card.template and "chat-template" in faults:
            ids = card.vocabulary.encode(card.template.render(request.messages, generation_prompt=False))
        if "bos" in faults:
            ids = [card.bos_id or 0, *ids]
        ids = ids[-faults.get("prompt-truncated", len(ids)) :]
        tokens = (*ids, *(request.settings.logit_bias or {}), *(request.settings.stop_token_ids or []))
        if not ids or not all(0 <= token < self.reference.vocabulary_size for token in tokens):
            raise GencheckError("The prompt is empty, or a token id is not in the vocabulary; correct the request.")
        if len(ids) >= (card.context_length or len(ids) + 1):
            raise GencheckError(
                f"The prompt has {len(ids)} tokens, and the context holds {card.context_length}; shorten it."
            )
        return ids

    def steps(self, prompt: list[int], settings: Settings, *, skip_special: bool = True) -> Iterator[Step]:
        context = self._with_state_faults(prompt)
        self._in_flight.append(prompt)
        try:
            yield from self._decode(context, self._with_setting_faults(settings), skip_special)
        finally:
            self._in_flight.remove(prompt)

    def _decode(self, prompt: list[int], settings: Settings, skip_special: bool) -> Iterator[Step]:
        card, faults = self.card, self.faults
        limit = min(settings.max_tokens or DEFAULT_MAX_TOKENS, (card.context_length or 10**9) - len(prompt))
        goes_on = settings.ignore_eos or "eos-ignored" in faults
        ends = {*([] if goes_on else card.end_tokens), *(settings.stop_token_ids or [])}
        skip_special &= faults.get("eos-ignored") != "visible"
        decoder, stream = self.decoder_type(self.reference, self._model_change), TextStream(settings.stop or [])
        random, output = np.random.default_rng(None if settings.seed is None else settings.seed % 2**63), list[int]()
        while True:
            raw = self._logits(decoder, prompt, output, random)
            logits = raw.copy()
            if len(output) < (settings.min_tokens or 0) or "eos-suppressed" in faults:
                logits[list(ends)] = -np.inf
            output.append(token := pick_token(logits, settings, prompt, output, random))
            piece = (
                b""
                if token in ends or (skip_special and token in card.vocabulary.special)
                else card.vocabulary.piece(token)
            )
            if settings.stream and "stream-mismatch" in faults:
                piece = piece.decode("utf-8", "ignore").encode()
            text = stream.add(piece)
            stopped = token in ends or stream.stopped or len(output) == faults.get("early-stop")
            at_limit = "stop" if "finish-reason" in faults else "length"
            reason = "stop" if stopped else at_limit if len(output) >= limit else None
            if reason and "stop-string" not in faults:
                text += stream.flush()
            if token in card.end_tokens and "eos-padding" in faults:
                text += card.end_tokens[token] * (limit - len(output) + 1)
            yield _step(text, token, raw if settings.logprobs else None, reason)
            if reason:
                return

    def _logits(
        self, decoder: Decoder, prompt: list[int], output: list[int], random: np.random.Generator
    ) -> np.ndarray:
        size = self.reference.vocabulary_size
        if "constant-token" in self.faults:  # The argmax of NaN is the first token that is looked at.
            return np.where(np.arange(size) == self.card.vocabulary.encode_continuation("!")[0], 0.0, -1e4)
        if "salad" in self.faults and len(output) > 8:
            return random.normal(size=size)
        if "wrong-position" in self.faults or self._model_change.window is not None:  # These need the whole sequence.
            padding = [self.card.pad_id or 0] * 3 * ("wrong-position" in self.faults)
            scores = self.reference.score([(Replay((*prompt, *output, *padding), ()), self._model_change)])[0]
            logits = np.full(size, -1e4)
            logits[scores.top_ids[0]] = scores.top_logits[0]
            return logits
        return decoder.next_logits([output[-1:] or prompt])[0]

    def _with_setting_faults(self, settings: Settings) -> Settings:
        faults, given = self.faults, settings.given()
        given = {name: faults[fault] for fault, name in _DEFAULTS.items() if fault in faults} | given
        if "temperature" in faults and not settings.greedy:
            given["temperature"] = faults["temperature"]
        given.pop(faults.get("parameter-ignored", ""), None)
        return Settings(**given)

    def _with_state_faults(self, prompt: list[int]) -> list[int]:
        cached = next((i for i, (a, b) in enumerate(zip_longest(self._last_prompt, prompt)) if a != b), len(prompt))
        self._last_prompt = prompt
        if "cache" in self.faults and cached >= _CACHED_FROM:
            return prompt[cached - 16 :]
        return self._in_flight[0] if "batching" in self.faults and self._in_flight else prompt


def _step(text: str, token: int, logits: np.ndarray | None, finish_reason: str | None) -> Step:
    if logits is None:
        return Step(text, token, 0.0, finish_reason=finish_reason)
    logprobs = logits - np.logaddexp.reduce(logits)
    best = [(int(rival), float(logprobs[rival])) for rival in np.argsort(-logprobs)[:_TOP_LOGPROBS]]
    return Step(text, token, float(logprobs[token]), best, finish_reason)
