"""The reference: forward passes over prompts and the engine's own output."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.scores import NO_TOKEN, Job, ModelChange, Replay, Scores
from gencheck.reference.head import Head
from gencheck.reference.loading import load_model
from gencheck.reference.matmul import use_fastest_products
from gencheck.reference.options import ReferenceOptions
from gencheck.reference.packing import Pack, attending_within
from gencheck.reference.rotary import Rotary
from gencheck.reference.rounding import Rounding
from gencheck.reference.summaries import summarise

# Enough for full speed, and few enough that activations stay small. Streaming wants fewer, larger passes.
_PACK_TOKENS, _STREAMED_PACK_TOKENS = 1536, 3072
_LOGITS_AT_ONCE = 2**23


class Reference:
    def __init__(self, card: ModelCard, options: ReferenceOptions, listener: Listener) -> None:
        loaded = load_model(card, options, listener)
        self.card, self.model = card, loaded.model
        self.placement, self.parameters = loaded.placement, loaded.parameters
        self.lock = threading.RLock()
        self.rotary = Rotary(self.model, loaded.rope_divisors)
        self._head: Head | None = Head.of(loaded)
        use_fastest_products(self.model)
        self.can_pack = self._head is not None
        self._keep_only_what_matches_the_plain_pass()

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.get_input_embeddings().weight.shape[0])

    def can(self, model_change: ModelChange) -> bool:
        alters_rope = model_change.rotary_part != ModelChange()
        return (self.rotary.can_be_altered or not alters_rope) and (self.can_pack or model_change.window is None)

    def score(self, jobs: Sequence[Job]) -> list[Scores]:
        scores: dict[Job, Scores] = {}
        with self.lock, torch.inference_mode():
            try:
                for batch, pack in self._batches(list(dict.fromkeys(jobs))):
                    scores.update(zip(batch, self._score_batch(batch, pack), strict=True))
            except (MemoryError, torch.OutOfMemoryError):
                raise GencheckError("The reference ran out of memory; set --max-memory, or --device cpu.") from None
        return [scores[job] for job in jobs]

    def _batches(self, jobs: list[Job]) -> Iterator[tuple[list[Job], Pack | None]]:
        groups: dict[object, list[Job]] = defaultdict(list)
        rope, window = self.card.rope, self.card.window
        for replay, model_change in jobs:
            length = len(replay.prompt) + len(replay.output)
            # How a model applies its own window is for its own code to say.
            if not self.can_pack or (window and length > window and model_change.window is None):
                yield [(replay, model_change)], None
            else:  # LongRoPE picks its factors by the longest sequence in the pass.
                is_long = bool(rope and rope.trained_length and length > rope.trained_length)
                groups[model_change.rounding, is_long].append((replay, model_change))
        limit = _STREAMED_PACK_TOKENS if self.placement.streamed else _PACK_TOKENS
        for group in groups.values():
            batch: list[Job] = []
            pack = Pack()
            for replay, model_change in sorted(group, key=lambda job: (repr(job[1]), job[0].prompt)):
                sequence = replay.prompt + replay.output
                growth = pack.growth(sequence, model_change)
                saves_much = len(sequence) - growth > limit / 4 and len(pack.tokens) < len(sequence) + limit
                if batch and len(pack.tokens) + growth > limit and not saves_much:
                    yield batch, pack
                    batch, pack = [], Pack()
                pack.add(sequence, model_change)
                batch.append((replay, model_change))
            yield batch, pack

    def _score_batch(self, batch: list[Job], pack: Pack | None) -> list[Scores]:
        first, model_change = batch[0]
        rounding = Rounding(model_change.rounding) if model_change.rounding else None
        tokens = pack.tokens if pack else list(first.prompt + first.output)
        states = self._forward(tokens, pack, model_change, rounding)
        parts: dict[Job, dict[str, np.ndarray]] = {}
        for whole in {replay.whole_distribution for replay, _ in batch}:
            jobs = [job for job in batch if job[0].whole_distribution == whole]
            paths = (pack.add(r.prompt + r.output, a) if pack else range(len(tokens)) for r, a in jobs)
            slots = [slot for (r, _), path in zip(jobs, paths, strict=True) for slot in path[len(r.prompt) - 1 :]]
            picks = [token for replay, _ in jobs for token in (*replay.output, NO_TOKEN)]
            fields = self._summarise(states, slots, picks, whole, rounding)
            start = 0
            for job in jobs:
                rows = slice(start, start := start + len(job[0].output) + 1)
                parts[job] = {name: values[rows] for name, values in fields.items()}
        return [_scores(job[0], parts[job]) for job in batch]

    def _forward(
        self, tokens: list[int], pack: Pack | None, model_change: ModelChange, rounding: Rounding | None
    ) -> Any:
        """The output layer's input for each token, or the logits if that layer cannot be taken apart."""
        inputs = {"input_ids": torch.tensor([tokens], device=self.placement.device), "use_cache": False}
        with ExitStack() as changes:
            spans = [(branch.own, branch.model_change) for branch in pack.branches] if pack else []
            changes.enter_context(self.rotary.altered(spans or [(slice(None), model_change)]))
            if rounding:
                changes.enter_context(rounding.applied(self.model))
            if pack:
                changes.enter_context(attending_within(pack, self.model.config))
                inputs["position_ids"] = torch.tensor([pack.positions], device=self.placement.device)
            return self._head.input_of(self.model, inputs) if self._head else self.model(**inputs).logits[0]

    def _summarise(
        self, states: Any, slots: list[int], picks: list[int], whole: bool, rounding: Rounding | None
    ) -> dict[str, np.ndarray]:
        step = max(1, _LOGITS_AT_ONCE * (4 if self.placement.streamed or rounding else 1) // self.vocabulary_size)
        # Filled in place: small arrays kept between chunks would pin each chunk's freed logits in the heap.
        fields: dict[str, np.ndarray] = {}
        for start in range(0, len(slots), step):
            part = slice(start, start + step)
            logits = self._head.logits(states[slots[part]], rounding) if self._head else states[slots[part]]
            for name, values in summarise(logits, picks[part], list(self.card.end_tokens), whole).items():
                if name not in fields:
                    fields[name] = np.empty((len(slots), *values.shape[1:]), values.dtype)
                fields[name][part] = values
        return fields

    def _keep_only_what_matches_the_plain_pass(self) -> None:
        """Packing and the separate output layer assume things of an architecture, so each is tried first."""
        tokens = tuple(self.vocabulary_size * step // 13 for step in range(1, 13))
        job = (Replay(tokens[:3], tokens[3:8]), ModelChange())
        neighbour = (Replay((*tokens[:2], 0), tokens[8:]), ModelChange())
        with torch.inference_mode():
            plain = self.model(torch.tensor([tokens[:8]], device=self.placement.device), use_cache=False).logits[0, 2:]
        if not plain.isfinite().all():
            raise GencheckError(f"The reference itself gives NaN for {self.card.name}; try --dtype float32.")
        expected = plain.float().topk(4).values.cpu().numpy()
        tolerance = 2e-3 if self.placement.dtype == torch.float32 else 0.3
        while self._head:
            try:
                if np.allclose(self.score([neighbour, job])[1].top_logits[:, :4], expected, atol=tolerance):
                    return
            except Exception:  # Whatever went wrong, the plain pass does not depend on it.
                pass
            self._head, self.can_pack = self._head if self.can_pack else None, False


def _scores(replay: Replay, fields: dict[str, Any]) -> Scores:
    tokens = np.array([*replay.output, NO_TOKEN])
    return Scores(prompt=replay.prompt, tokens=tokens, usable=tokens != NO_TOKEN, **fields)
