"""Scores from replaying each reply through a reference, here or remote."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.model.image_files import UnusableImage
from gencheck.model.template import TemplateRefuses
from gencheck.model.vocabulary import valid_text
from gencheck.records.coverage import reason_of_error
from gencheck.records.exchange import RENDERED_IN_CODE, Exchange
from gencheck.records.image import ImageChange
from gencheck.records.scores import Job, ModelChange, Replay, Scores
from gencheck.scorers.alignment import AlignedReply, Aligner
from gencheck.scorers.base import Scorer
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, WrongSlot, changed_model, prompt_with_images
from gencheck.scorers.logprobs import tokens_listed
from gencheck.scorers.prompt_edits import has_engines_prompt, with_edits
from gencheck.scorers.written_text import has_markup, leave_out_guesses, written_text
from gencheck.stats.mismatch import mismatch_of
from gencheck.stats.noise import noise_between
from gencheck.stats.thresholds import FEWEST_TOKENS, TOKENS_TO_SEARCH_ON_GREEDY, UNSIMULATED_NOISE

MAX_REPLAYED_TOKENS = 32_768
_SIMULATED_TOKENS = 2560  # With their prompts.
_END_OF_A_PROMPT = 32  # Tokens. They show whether it opens the reasoning.


class ReplayScorer(Scorer):
    card: ModelCard
    unrounded: Hypothesis = NO_FAULT
    """What makes it compute in float32."""
    is_streamed = False
    longest_replay = MAX_REPLAYED_TOKENS

    def __init__(self, card: ModelCard, description: str, own_precisions: Sequence[str] = ()) -> None:
        self.card, self.description = card, description
        self.end_tokens, self.pad_id = card.end_tokens, card.pad_id
        self.is_chat_model = card.template is not None
        self.has_experts = bool(card.declared("num_local_experts", "num_experts", "n_routed_experts"))
        self._own_precisions = own_precisions
        self._aligner = Aligner(card.vocabulary, list(card.end_tokens), self._score_plainly)
        self._scores: dict[Job, Scores | None] = {}
        self._readings: dict[tuple[object, ...], AlignedReply | str] = {}
        """By an exchange's content: its tokens, or why it has none."""

    def piece(self, token: int) -> bytes:
        return self.card.vocabulary.piece(token)

    def id_printed_as(self, text: str) -> int | None:
        return self.card.vocabulary.id_printed_as(text)

    @abstractmethod
    def replayed(self, jobs: Sequence[Job]) -> Sequence[Scores | None]:
        """None for a change with which the model cannot be run."""

    def forget(self) -> None:
        super().forget()
        self._scores.clear()
        self._readings.clear()

    def prepare(self, trials: Iterable[tuple[Sequence[Exchange], Hypothesis]]) -> None:
        pairs = [(exchange, hypothesis) for exchanges, hypothesis in trials for exchange in exchanges]
        readings = zip(pairs, self._read([exchange for exchange, _ in pairs]), strict=True)
        self._run([job for (exchange, each), read in readings if read for job in self._jobs(exchange, read, each)])

    def logits(self, exchanges: Sequence[Exchange], hypotheses: Sequence[Hypothesis]) -> list[list[Scores | None]]:
        readings = self._read(exchanges)
        plans = [
            [
                self._jobs(exchange, reading, a) if reading else []
                for exchange, reading in zip(exchanges, readings, strict=True)
            ]
            for a in hypotheses
        ]
        self._run([job for plan in plans for jobs in plan for job in jobs])
        return [
            [
                self._with_logprobs(self._of_reading(reading, jobs, hypothesis), exchange)
                if reading and jobs and all(self._scores[job] for job in jobs)
                else None
                for exchange, reading, jobs in zip(exchanges, readings, plan, strict=True)
            ]
            for hypothesis, plan in zip(hypotheses, plans, strict=True)
        ]

    def _of_reading(self, reading: AlignedReply, jobs: list[Job], hypothesis: Hypothesis) -> Scores:
        scores = reading.restrict(self._assembled(jobs, hypothesis.slot), after_another_prompt=bool(hypothesis.edits))
        was_aligned_on = jobs == [(reading.replay, ModelChange())]
        return scores if was_aligned_on else self._aligner.until_another_reading(reading, scores)

    def why_not_scored(self, exchange: Exchange) -> str | None:
        if has_markup(exchange, self.card):  # Only the replay tells whether it was put back rightly.
            self._read([exchange])
        reading = self._readings.get(exchange.content) or self._first_reading(exchange)
        return reading if isinstance(reading, str) else reading.why_partial

    def prompt_up_to(self, exchange: Exchange, scores: Scores, row: int) -> str | None:
        request, card = exchange.request, self.card
        if request.images or RENDERED_IN_CODE in exchange.notes:
            return None
        text = card.as_raw_prompt(request.messages, request.template_arguments) if request.messages else request.text
        text += self.text(scores.output[:row])
        return text if card.encode_raw(text) == [*scores.prompt, *scores.output[:row]] else None

    def expected_noise(self, precision: str, exchanges: Sequence[Exchange]) -> float:
        noise = self.added_noise(changed_model(rounding=precision), exchanges)
        return UNSIMULATED_NOISE[precision] if noise is None else noise

    def own_noise(self, exchanges: Sequence[Exchange]) -> float:
        parts = [self.expected_noise(precision, exchanges) for precision in self._own_precisions]
        if self.unrounded != NO_FAULT:
            parts.append(self.added_noise(NO_FAULT, exchanges) or UNSIMULATED_NOISE["bf16"])
        return math.hypot(*parts)

    def added_noise(
        self, change: Hypothesis, exchanges: Sequence[Exchange], under: Hypothesis = NO_FAULT
    ) -> float | None:
        exact, rounded = self._simulated(change, exchanges, under) if self.can(change) else ([], [])
        simulated = mismatch_of([s.as_answered_by(other) for s, other in zip(exact, rounded, strict=True)])
        is_enough = len(simulated) >= FEWEST_TOKENS
        if is_enough and under.model_change == ModelChange():
            return simulated.noise
        # A damaged model strays far at a few positions, which its tokens show and a typical mismatch does not.
        return max(simulated.noise * is_enough, noise_between(exact, rounded)) if exact else None

    def _simulated(
        self, change: Hypothesis, exchanges: Sequence[Exchange], under: Hypothesis
    ) -> tuple[list[Scores], list[Scores]]:
        """Some of the replies in float32 arithmetic, and under the change. None if they have no tokens to compare."""
        scored = [(e, self.noise_rows(s)) for e, s in zip(exchanges, self.score(exchanges, under), strict=True) if s]
        with_logprobs = [(e, scores) for e, scores in scored if scores.logprobs is not None]
        is_enough = len(mismatch_of([scores for _, scores in scored])) >= TOKENS_TO_SEARCH_ON_GREEDY
        sample = most_telling(with_logprobs if is_enough else scored, _SIMULATED_TOKENS)
        pairs = zip(*self.logits(sample, [under + self.unrounded, under + change]), strict=True)
        both = [(self.noise_rows(exact), rounded) for exact, rounded in pairs if exact and rounded]
        return [exact for exact, _ in both], [rounded for _, rounded in both]

    def _run(self, jobs: list[Job]) -> None:
        if missing := [job for job in dict.fromkeys(jobs) if job not in self._scores]:
            self._scores.update(zip(missing, self.replayed(missing), strict=True))

    def _score_plainly(self, replays: list[Replay]) -> list[Scores]:
        jobs = [(replay, ModelChange()) for replay in replays]
        self._run(jobs)
        return [scores for job in jobs if (scores := self._scores[job])]

    def _jobs(self, exchange: Exchange, reading: AlignedReply, hypothesis: Hypothesis) -> list[Job]:
        if exchange.request.images:
            prompt, images = prompt_with_images(self.card, exchange, hypothesis)
            replay = replace(reading.replay, prompt=prompt, images=images)
        else:
            ids = with_edits(hypothesis.edits, self.card, exchange, list(reading.replay.prompt))
            replay = replace(reading.replay, prompt=tuple(ids))
        replays = [replay]
        if slot := hypothesis.slot:
            for row in range(min(slot.tokens, len(replay.output) or 1)):
                context = replay.prompt + replay.output[:row]
                moved = context + slot.padding if slot.padding else context[:-1] or context
                replays.append(replace(replay, prompt=moved, output=replay.output[row : row + 1]))
        return [(self._within_context(replay), hypothesis.model_change) for replay in replays]

    def _assembled(self, jobs: list[Job], slot: WrongSlot | None) -> Scores:
        whole, *heads = filter(None, map(self._scores.get, jobs))
        if not slot:
            return whole
        arrays = {f.name: a.copy() for f in fields(whole) if isinstance(a := getattr(whole, f.name), np.ndarray)}
        for row, head in enumerate(heads):
            for name, array in arrays.items():
                array[row] = getattr(head, name)[0]
        if slot.tokens > 1:
            arrays["usable"][slot.tokens :] = False
        return replace(whole, **arrays)  # type: ignore[arg-type]

    @property
    def context_length(self) -> int:
        return min(self.card.context_length or self.longest_replay, self.longest_replay)

    def _within_context(self, replay: Replay) -> Replay:
        limit = self.context_length
        prompt = replay.prompt[-limit:]
        return replace(replay, prompt=prompt, output=replay.output[: limit - len(prompt)])

    def _read(self, exchanges: Sequence[Exchange]) -> list[AlignedReply | None]:
        keys = [exchange.content for exchange in exchanges]
        unread = {key: exchange for key, exchange in zip(keys, exchanges, strict=True) if key not in self._readings}
        new = {key: self._first_reading(exchange) for key, exchange in unread.items()}
        aligned = {key: reading for key, reading in new.items() if isinstance(reading, AlignedReply)}
        if texts := [reading for key, reading in aligned.items() if not unread[key].reply.token_ids]:
            self._score_plainly([reading.replay for reading in aligned.values()])
            self._aligner.settle(texts)
        parsed = {key: reading for key, reading in aligned.items() if has_markup(unread[key], self.card)}
        for key, scores in zip(parsed, self._score_plainly([each.replay for each in parsed.values()]), strict=True):
            leave_out_guesses(parsed[key], scores, unread[key], self.card.vocabulary)
        self._readings.update(new)
        return [reading if isinstance(reading := self._readings[key], AlignedReply) else None for key in keys]

    def _first_reading(self, exchange: Exchange) -> AlignedReply | str:
        """The reply's tokens, or the ledger's reason why it cannot be replayed."""
        request, reply, vocabulary = exchange.request, exchange.reply, self.card.vocabulary
        if not exchange.answered:
            return reason_of_error(reply)
        if reply.refusal or request.omitted:
            return request.omitted or "refusal"
        if reply.tool_calls and not (reply.calls and request.tools):
            return "tools" if reply.calls else "tool-call"
        try:
            prompt = tuple(self._prompt_ids(exchange)) if request.has_prompt else ()
        except TemplateRefuses:
            return "chat-template"
        except UnusableImage as image:
            return image.reason
        if not prompt:
            return "no-prompt"
        text = "" if reply.token_ids else written_text(exchange, self.card, self.text(prompt[-_END_OF_A_PROMPT:]))
        if text is None:
            return "tool-call" if reply.calls else "reasoning-withheld"
        listed = tokens_listed(exchange, self.id_printed_as)
        listed = listed if self.text(listed) == text else [token for token in listed if token not in vocabulary.special]
        is_listed = bool(listed) and self.text(listed) == text
        output = tuple(reply.token_ids or (listed if is_listed else vocabulary.encode_continuation(text)))
        size = max(self.card.declared("vocab_size") or 0, vocabulary.size)
        if not all(0 <= token < size for token in prompt + output):
            return "unknown-ids"
        images = self.card.processor_input(request, ImageChange()) if request.images else None
        replay = self._within_context(Replay(prompt, output, not exchange.greedy, images))
        if replay.prompt != prompt:
            return "too-long"
        reading = AlignedReply(replay, why_partial="too-long" if replay.output != output else None)
        if reply.token_ids:
            return replace(reading, spare_tokens=0, is_split_known=True)
        reading.is_split_known = is_listed
        spare = reply.completion_tokens - len(output) if reply.completion_tokens else None
        if spare and spare > 8 + len(output) / 4 and request.messages:  # The engine counts far more than it shows.
            if not reply.reasoning and self._reasons():
                return "reasoning-withheld"
            if reply.calls:
                return "tool-call"
        # One spare token is the end token of a reply that stopped.
        has_stopped = reply.finish_reason in ("stop", "tool_calls")
        reading.spare_tokens = None if spare is None else max(0, spare - has_stopped)
        reading.known_until = self._readable_tokens(text, replay.output)
        if request.settings.stop:
            reading.doubtful.add(len(output) - 1)  # A stop string may have cut it.
        return reading

    def _prompt_ids(self, exchange: Exchange) -> list[int]:
        if not has_engines_prompt(exchange):
            return self.card.prompt_ids(exchange.request)
        return exchange.reply.prompt_ids or self.card.encode_raw(exchange.reply.rendered_prompt or "")

    def _reasons(self) -> bool:
        return bool(self.card.chat_format.reasoning) or self.card.vocabulary.id_of("<think>") is not None

    def _readable_tokens(self, text: str, output: tuple[int, ...]) -> int | None:
        """How many tokens spell the text up to its first lost byte. None if they spell all of it."""
        whole = valid_text(text).partition("\ufffd")[0].encode()
        offset = 0
        for row, token in enumerate(output):
            if not whole.startswith(self.piece(token), offset):
                return max(0, row - 1)
            offset += len(self.piece(token))
        return None


def most_telling(scored: Sequence[tuple[Exchange, Scores]], tokens: float) -> list[Exchange]:
    """Those with the most usable rows for their length, until they come to so many tokens with their prompts."""
    sample = []
    for exchange, scores in sorted(scored, key=lambda pair: -pair[1].usable.sum() / pair[1].length):
        if tokens > 0 and scores.usable.any():
            sample.append(exchange)
            tokens -= scores.length
    return sample
