"""Scores from replaying each reply through a reference, here or remote."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Protocol

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.model.vocabulary import valid_text
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.scores import Alteration, Job, Replay, Scores
from gencheck.scorers.alignment import Aligner, Reading
from gencheck.scorers.assumption import DECLARED, Assumption, WrongSlot
from gencheck.scorers.base import Scorer
from gencheck.stats.noise import noise_between

MAX_REPLAYED_TOKENS = 32_768
_SIMULATED_TOKENS = 360
_THINK, _THOUGHT = "<think>", "</think>"


class Backend(Protocol):
    def score(self, jobs: Sequence[Job]) -> list[Scores]: ...

    def can(self, alteration: Alteration) -> bool: ...


class ReplayScorer(Scorer):
    card: ModelCard

    def __init__(self, card: ModelCard, backend: Backend, description: str, own_precisions: Sequence[str] = ()) -> None:
        self.card, self.backend, self.description = card, backend, description
        self.end_tokens, self.pad_id = card.end_tokens, card.pad_id
        self.is_chat_model = card.template is not None
        self.has_experts = bool(card.declared("num_local_experts", "num_experts", "n_routed_experts"))
        self._own_precisions = own_precisions
        self._aligner = Aligner(card.vocabulary, list(card.end_tokens), self._score_plainly)
        self._scores: dict[Job, Scores] = {}
        # An exchange is kept beside its reading, so that its identity cannot be reused.
        self._readings: dict[int, tuple[Exchange, Reading | None]] = {}

    def piece(self, token: int) -> bytes:
        return self.card.vocabulary.piece(token)

    def can(self, assumption: Assumption) -> bool:
        return self.backend.can(assumption.alteration)

    def forget(self) -> None:
        self._scores.clear()
        self._readings.clear()

    def logits(self, exchanges: Sequence[Exchange], assumptions: Sequence[Assumption]) -> list[list[Scores | None]]:
        readings = self._read(exchanges)
        plans = [
            [
                self._jobs(exchange, reading, a) if reading else []
                for exchange, reading in zip(exchanges, readings, strict=True)
            ]
            for a in assumptions
        ]
        self._run([job for plan in plans for jobs in plan for job in jobs])
        return [
            [
                reading.restrict(self._assembled(jobs, assumption.slot)) if reading and jobs else None
                for reading, jobs in zip(readings, plan, strict=True)
            ]
            for assumption, plan in zip(assumptions, plans, strict=True)
        ]

    def expected_noise(self, precision: str, exchanges: Sequence[Exchange]) -> float:
        scored = [(e, self.comparable(s)) for e, s in zip(exchanges, self.score(exchanges), strict=True) if s]
        sample: list[tuple[Exchange, Scores]] = []
        for exchange, scores in sorted(scored, key=lambda pair: -pair[1].usable.sum() / len(pair[1].prompt) ** 0.2):
            if sum(kept.usable.sum() for _, kept in sample) < _SIMULATED_TOKENS:
                sample.append((exchange, scores))
        exact, rounded = self.logits([e for e, _ in sample], [DECLARED, DECLARED.altering(rounding=precision)])
        return noise_between([self.comparable(s) for s in exact if s], [s for s in rounded if s])

    def own_noise(self, exchanges: Sequence[Exchange]) -> float:
        return float(np.linalg.norm([self.expected_noise(precision, exchanges) for precision in self._own_precisions]))

    def _run(self, jobs: list[Job]) -> None:
        if missing := [job for job in dict.fromkeys(jobs) if job not in self._scores]:
            self._scores.update(zip(missing, self.backend.score(missing), strict=True))

    def _score_plainly(self, replays: list[Replay]) -> list[Scores]:
        jobs = [(replay, Alteration()) for replay in replays]
        self._run(jobs)
        return [self._scores[job] for job in jobs]

    def _jobs(self, exchange: Exchange, reading: Reading, assumption: Assumption) -> list[Job]:
        ids = list(reading.replay.prompt)
        for edit in assumption.edits:
            ids = edit.apply(exchange, ids) or ids
        replay = replace(reading.replay, prompt=tuple(ids))
        replays = [replay]
        if slot := assumption.slot:
            for row in range(min(slot.tokens, len(replay.output) or 1)):
                context = replay.prompt + replay.output[:row]
                moved = context + slot.padding if slot.padding else context[:-1] or context
                replays.append(replace(replay, prompt=moved, output=replay.output[row : row + 1]))
        return [(self._within_context(replay), assumption.alteration) for replay in replays]

    def _assembled(self, jobs: list[Job], slot: WrongSlot | None) -> Scores:
        whole, *heads = (self._scores[job] for job in jobs)
        if not slot:
            return whole
        arrays = {f.name: a.copy() for f in fields(whole) if isinstance(a := getattr(whole, f.name), np.ndarray)}
        for row, head in enumerate(heads):
            for name, array in arrays.items():
                array[row] = getattr(head, name)[0]
        if slot.tokens > 1:
            arrays["usable"][slot.tokens :] = False
        return replace(whole, **arrays)  # type: ignore[arg-type]

    def _within_context(self, replay: Replay) -> Replay:
        limit = min(self.card.context_length or MAX_REPLAYED_TOKENS, MAX_REPLAYED_TOKENS)
        prompt = replay.prompt[-limit:]
        return replace(replay, prompt=prompt, output=replay.output[: limit - len(prompt)])

    def _read(self, exchanges: Sequence[Exchange]) -> list[Reading | None]:
        new = {id(e): (e, self._first_reading(e)) for e in exchanges if id(e) not in self._readings}
        self._score_plainly([reading.replay for _, reading in new.values() if reading])
        self._aligner.settle([reading for e, reading in new.values() if reading and not e.reply.token_ids])
        self._readings |= new
        return [self._readings[id(exchange)][1] for exchange in exchanges]

    def _first_reading(self, exchange: Exchange) -> Reading | None:
        request, reply, vocabulary = exchange.request, exchange.reply, self.card.vocabulary
        if not exchange.answered or not request.has_prompt or reply.tool_calls:
            return None
        try:
            prompt = tuple(self.card.prompt_ids(request))
        except TemplateRefuses:
            return None
        text = None if reply.token_ids else self._whole_text(reply, prompt)
        output = tuple(reply.token_ids or vocabulary.encode_continuation(text or ""))
        size = max(self.card.declared("vocab_size") or 0, vocabulary.size)
        replay = self._within_context(Replay(prompt, output, whole_distribution=not exchange.greedy))
        if not prompt or replay.prompt != prompt or not all(0 <= token < size for token in prompt + output):
            return None
        if reply.token_ids:
            return Reading(replay)
        if text is None:
            return None
        spare = reply.completion_tokens - len(output) if reply.completion_tokens else None
        if spare and spare > 8 + len(output) / 4 and request.messages and not reply.reasoning and self._reasons():
            return None  # Reasoning was withheld without a word.
        # One spare token is the end token of a reply that stopped.
        reading = Reading(replay, None if spare is None else max(0, spare - (reply.finish_reason == "stop")))
        reading.known_until = self._readable_tokens(text, replay.output)
        if request.settings.stop:
            reading.doubtful.add(len(output) - 1)  # A stop string may have cut it.
        if reply.reasoning:  # The space around the markers is a guess.
            marks = [
                row for row, token in enumerate(output) if self.piece(token).decode("latin-1") in (_THINK, _THOUGHT)
            ]
            reading.doubtful.update(row + step for row in [0, *marks] for step in range(-2, 3) if row + step >= 0)
        return reading

    def _reasons(self) -> bool:
        source = self.card.template.source if self.card.template else ""
        return _THOUGHT in source or "<|channel|>" in source or self.card.vocabulary.id_of(_THINK) is not None

    def _whole_text(self, reply: Reply, prompt: tuple[int, ...]) -> str | None:
        """With the reasoning that the server moved put back. None if that cannot be done."""
        source = self.card.template.source if self.card.template else ""
        if reply.reasoning is None:
            return None if "<|channel|>" in source else reply.text
        if not reply.reasoning or not (_THOUGHT in source or self.card.vocabulary.id_of(_THINK) is not None):
            return None
        opening = "" if self.text(prompt[-4:]).rstrip().endswith(_THINK) else f"{_THINK}\n"
        closing = f"\n{_THOUGHT}\n\n{reply.text.lstrip()}" if reply.text else ""
        return opening + reply.reasoning.strip() + closing

    def _readable_tokens(self, text: str, output: tuple[int, ...]) -> int | None:
        """How many tokens spell the text up to its first lost byte. None if they spell all of it."""
        whole = valid_text(text).partition("\ufffd")[0].encode()
        offset = 0
        for row, token in enumerate(output):
            if not whole.startswith(self.piece(token), offset):
                return max(0, row - 1)
            offset += len(self.piece(token))
        return None
