"""The scorer that runs the reference on this machine. It imports torch only when it is built."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.model.hub import quieten_libraries
from gencheck.records.events import Listener
from gencheck.records.exchange import Reply
from gencheck.records.precision import precision_of_bits, precision_of_dtype
from gencheck.records.request import Request
from gencheck.records.scores import Job, ModelChange, Scores
from gencheck.reference.options import ReferenceOptions
from gencheck.reference.sampler import pick_token
from gencheck.scorers.replaying import ReplayScorer

if TYPE_CHECKING:
    from gencheck.reference.replay import Reference

# Only to decide whether a replay is long enough to announce: a modest CPU's rate.
_OPERATIONS_A_SECOND = {"cpu": 1.5e11, "accelerator": 1e13}
_LONG_SECONDS = 20


def load_reference(card: ModelCard, options: ReferenceOptions, listener: Listener) -> "Reference":
    quieten_libraries()
    from gencheck.reference.replay import Reference

    return Reference(card, options, listener)


class _Announcing:
    """Says how long a long replay will take, from the rate of those before it."""

    def __init__(self, reference: "Reference", listener: Listener) -> None:
        self.reference, self.listener = reference, listener
        rate = _OPERATIONS_A_SECOND["cpu" if reference.placement.device == "cpu" else "accelerator"]
        self._seconds_a_token = 2 * reference.parameters / rate

    def can(self, model_change: ModelChange) -> bool:
        return self.reference.can(model_change)

    def score(self, jobs: Sequence[Job]) -> list[Scores]:
        tokens = sum(len(replay.prompt) + len(replay.output) for replay, _ in jobs)
        if (seconds := tokens * self._seconds_a_token) > _LONG_SECONDS:
            size = f"{self.reference.parameters / 1e9:.1f}B parameters"
            self.listener.note(f"Replaying {tokens:,} tokens through {size}: about {seconds / 60:.1f} min.")
        started = time.monotonic()
        scores = self.reference.score(jobs)
        if tokens > 300:
            self._seconds_a_token = (time.monotonic() - started) / tokens
        return scores


class LocalScorer(ReplayScorer):
    def __init__(
        self, reference: "Reference", listener: Listener, *, own_weights: bool, engine_bytes: int | None = None
    ) -> None:
        card = reference.card
        self.reference = reference
        self.uses_engines_weights = own_weights or bool(card.gguf and card.gguf.weight_bytes == engine_bytes)
        own = [precision_of_dtype(reference.placement.dtype)]
        if card.gguf and not self.uses_engines_weights:
            own.append(precision_of_bits(card.gguf.average_bits))
        rounded = [precision for precision in own if precision and precision != "32"]
        super().__init__(card, _Announcing(reference, listener), f"transformers, {reference.placement}", rounded)

    def greedy_paths(self, requests: Sequence[Request], length: int, beyond: int) -> list[tuple[list[int], list[int]]]:
        """The reference's own replies, each with its end token, and what it would write after that token."""
        prompts = [self.card.prompt_ids(request) for request in requests]
        batches = [prompts] if self.reference.can_pack else [[prompt] for prompt in prompts]
        paths = []
        for output in (output for batch in batches for output in self._greedy(batch, length + beyond)):
            end = next((row + 1 for row, token in enumerate(output[:length]) if token in self.end_tokens), None)
            paths.append((output[:end], output[end : end + beyond]) if end else (output[:length], []))
        return paths

    def _greedy(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        from gencheck.reference.decoder import Decoder

        decoder = Decoder(self.reference)
        steps = [decoder.next_logits(prompts).argmax(axis=1)]
        while len(steps) < length:
            steps.append(decoder.next_logits(steps[-1][:, None].tolist()).argmax(axis=1))
        return np.stack(steps, axis=1).tolist()

    def sample(self, request: Request, count: int, length: int, deadline: float) -> list[Reply] | None:
        """The reference's own replies, or None if they would not be done by the deadline."""
        from gencheck.reference.decoder import Decoder

        prompt, random = self.card.prompt_ids(request), np.random.default_rng(0)
        decoder, rows = Decoder(self.reference), [prompt] * count
        outputs: list[list[int]] = [[] for _ in range(count)]
        for _ in range(min(length, (self.card.context_length or 10**9) - len(prompt))):
            if time.monotonic() > deadline:
                return None
            for logits, output in zip(decoder.next_logits(rows), outputs, strict=True):
                if not output or output[-1] not in self.end_tokens:
                    output.append(pick_token(logits, request.settings, prompt, output, random))
            if all(output[-1] in self.end_tokens for output in outputs):
                break
            rows = [output[-1:] for output in outputs]
        return [Reply(text=self.card.vocabulary.decode(ids, keep_special=False), token_ids=ids) for ids in outputs]
