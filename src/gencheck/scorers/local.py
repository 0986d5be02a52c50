"""The scorer that runs the reference on this machine. It imports torch only when it is built."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.model.hub import quieten_libraries
from gencheck.model.quantisation import quantisation_in
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.precision import Precision, precision_of_dtype
from gencheck.records.request import Request
from gencheck.records.scores import UNROUNDED, DeclaredField, Floats, Ints, Job, ModelChange, Scores
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.sampler import pick_token
from gencheck.scorers.hypothesis import Hypothesis, changed_model
from gencheck.scorers.replaying import ReplayScorer

if TYPE_CHECKING:
    from gencheck.reference.replay import Reference


def load_reference(
    card: ModelCard, options: ReferenceOptions, listener: Listener, neighbour: Neighbour | None = None
) -> "Reference":
    quieten_libraries()
    from gencheck.reference.replay import Reference

    return Reference(card, options, listener, neighbour or Neighbour())


def _stored_precision(card: ModelCard) -> Precision | None:
    """None for a checkpoint that is not quantised."""
    if card.gguf:
        return card.gguf.precision
    return quantisation.precision if (quantisation := quantisation_in(card.folder)) else None


class LocalScorer(ReplayScorer):
    def __init__(
        self,
        reference: "Reference",
        listener: Listener,
        engine: EngineInfo | None = None,
        own_precision: Precision | None = None,
    ) -> None:
        """`own_precision` is given if the reference was loaded from the engine's weight file."""
        card, engine, stored = reference.card, engine or EngineInfo(), _stored_precision(reference.card)
        self.reference, self._listener = reference, listener
        # A quantised checkpoint is taken for the engine's own, unless that reports another precision.
        is_served = card.gguf.weight_bytes == engine.weight_bytes if card.gguf else engine.precision in (None, stored)
        self.own_precision = own_precision or (stored if is_served and (card.gguf or engine.precision) else None)
        rounded = [stored] if stored and stored != "32" and not (own_precision or is_served) else []
        super().__init__(card, f"transformers, {reference.placement}", rounded)
        self.has_experts |= bool(reference.architecture.experts)
        if precision_of_dtype(reference.placement.dtype) != "32":
            self.unrounded = changed_model(rounding=UNROUNDED)
        self.block_changes, self.rope_parameters = reference.blocks.changes, reference.rotary.declared
        self.parameters, self.is_streamed = reference.parameters, reference.placement.streamed
        self.longest_replay = int(min(self.longest_replay, reference.longest_replay))
        reference.forget()

    def can(self, hypothesis: Hypothesis) -> bool:
        return self.reference.can(hypothesis.model_change)

    def replayed(self, jobs: Sequence[Job]) -> Sequence[Scores | None]:
        return self.reference.try_to_score(jobs, self._listener)

    def forget(self) -> None:
        super().forget()
        self.reference.forget()

    def config_fields(self) -> Sequence[DeclaredField]:
        return self.reference.fields.declared

    def slopes(
        self,
        exchanges: Sequence[Exchange],
        hypothesis: Hypothesis,
        ids: Sequence[Ints],
        weights: Sequence[Floats],
        steps: Sequence[ModelChange],
    ) -> Floats | None:
        readings = zip(exchanges, self._read(exchanges), strict=True)
        jobs = [self._jobs(exchange, reading, hypothesis)[0] for exchange, reading in readings if reading]
        return self.reference.slopes(jobs, ids, weights, steps, self._listener)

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
