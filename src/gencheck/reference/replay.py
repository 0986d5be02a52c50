"""The reference: forward passes over prompts and the engine's own output."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.scores import NO_TOKEN, BlockChange, Floats, Ints, Job, ModelChange, Replay, Scores
from gencheck.reference.blocks import Blocks
from gencheck.reference.config_fields import ConfigFields
from gencheck.reference.experts import use_one_product_for_each_expert
from gencheck.reference.head import Head
from gencheck.reference.loading import load_model
from gencheck.reference.matmul import half_the_threads, tf32, use_fastest_products
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.packing import Pack, attending_within
from gencheck.reference.rotary import Rotary
from gencheck.reference.rounding import Rounding
from gencheck.reference.slopes import slopes_by_token
from gencheck.reference.summaries import summarise
from gencheck.reference.timing import Countdown
from gencheck.reference.tower import Tower

# Enough for full speed, and few enough that activations stay small. Streaming wants fewer, larger passes.
_PACK_TOKENS, _STREAMED_PACK_TOKENS = 1792, 3072
_LOGITS_AT_ONCE = 2**23


class Reference:
    def __init__(self, card: ModelCard, options: ReferenceOptions, listener: Listener, neighbour: Neighbour) -> None:
        loaded = load_model(card, options, listener, neighbour)
        self.card, self.architecture, self.model = card, loaded.architecture, loaded.architecture.model
        self.placement, self.parameters = loaded.placement, loaded.architecture.parameters
        self.lock = threading.RLock()
        self.rotary = Rotary(self.architecture, loaded.rope_divisors)
        self.blocks, self.fields = Blocks(self.architecture), ConfigFields(self.architecture)
        self.tower = Tower(card, loaded)
        self._has_effect: dict[ModelChange, bool] = {}
        self._head: Head | None = Head.of(loaded)
        use_fastest_products(self.model)
        self.can_pack = self._head is not None and not self.architecture.is_recurrent
        with half_the_threads() if neighbour.is_here else nullcontext():
            self._keep_only_what_matches_the_plain_pass()

    @property
    def vocabulary_size(self) -> int:
        return int(self.architecture.embedding.weight.shape[0])

    def can(self, model_change: ModelChange) -> bool:
        alters_rope = model_change.rotary_part != ModelChange()
        alters_attention = model_change.window is not None or model_change.keys or model_change.values
        rearranged = [ModelChange(fields=(field,)) for field in model_change.fields]
        rearranged += [ModelChange(swapped=(0, 1))] * bool(model_change.swapped)
        return (
            (not alters_rope or self.rotary.can(model_change))
            and (self.can_pack or not alters_attention)
            and all(map(self._changes_the_logits, rearranged))
        )

    def _changes_the_logits(self, model_change: ModelChange) -> bool:
        if model_change not in self._has_effect:
            try:
                with self.lock, torch.inference_mode():
                    logits = self._score_batch([(self._trial, model_change)], None)[0].top_logits
                differs = not np.array_equal(logits, self._trial_logits)
                self._has_effect[model_change] = differs and bool(np.isfinite(logits).all())
            except Exception:  # The model cannot be built or run so.
                self._has_effect[model_change] = False
        return self._has_effect[model_change]

    @property
    def _trial(self) -> Replay:
        return Replay(tuple(self.vocabulary_size * step // 4 for step in range(1, 4)), ())

    @cached_property
    def _trial_logits(self) -> Floats:
        with self.lock, torch.inference_mode():
            return self._score_batch([(self._trial, ModelChange())], None)[0].top_logits

    def slopes(
        self, jobs: Sequence[Job], ids: Sequence[Ints], weights: Sequence[Floats], changes: Sequence[BlockChange]
    ) -> Floats | None:
        """[function, change, token], or None if this model has no backward pass here.

        Each function is a weighted sum of logits: a job has `ids` [row, k] and `weights` [function, row, k].
        """
        parts = []
        with self.lock, tf32(on=False), torch.enable_grad():
            for batch, pack in self._batches(list(dict.fromkeys(jobs))):
                places = [jobs.index(job) for job in batch]
                chosen = np.concatenate([ids[place] for place in places])
                factors = np.concatenate([weights[place] for place in places], axis=1)
                try:
                    with self._altered(pack, batch[0][1]):
                        forward = partial(self._weighted_logits, batch, pack, chosen, factors)
                        parts.append(slopes_by_token(self.architecture.layers, self.blocks, changes, forward))
                except Exception:  # Its kernels, its layers' arguments or its memory do not allow it.
                    return None
        return torch.cat(parts, dim=2).cpu().numpy()

    def _weighted_logits(self, batch: list[Job], pack: Pack | None, ids: Ints, weights: Floats) -> list[torch.Tensor]:
        states, device = self._states(_tokens(batch, pack), pack)[_slots(batch, pack)], self.placement.device
        wanted = torch.tensor(ids, device=device).long()
        logits = self._head.logits_of(states, wanted) if self._head else states.gather(1, wanted)
        return [(logits * row).sum() for row in torch.tensor(weights, dtype=torch.float32, device=device)]

    def score(self, jobs: Sequence[Job], listener: Listener | None = None) -> list[Scores]:
        scores: dict[Job, Scores] = {}
        batches = list(self._batches(list(dict.fromkeys(jobs))))
        sizes = [len(_tokens(batch, pack)) for batch, pack in batches]
        with self.lock, torch.inference_mode(), tf32(on=False):
            countdown = Countdown(self.architecture, sum(sizes), listener or Listener())
            try:
                for (batch, pack), size in zip(batches, sizes, strict=True):
                    with countdown.during_a_pass(size):
                        scores.update(zip(batch, self._score_batch(batch, pack), strict=True))
            except (MemoryError, torch.OutOfMemoryError):
                raise GencheckError("The reference ran out of memory; set --max-memory, or --device cpu.") from None
        return [scores[job] for job in jobs]

    def _batches(self, jobs: list[Job]) -> Iterator[tuple[list[Job], Pack | None]]:
        groups: dict[object, list[Job]] = defaultdict(list)
        rope, window = self.card.rope, self.card.window
        for replay, model_change in jobs:
            length = len(replay.prompt) + len(replay.output)
            # How a model applies its own window, or places an image, is for its own code to say.
            if not self.can_pack or replay.images or (window and length > window and model_change.window is None):
                yield [(replay, model_change)], None
            else:  # LongRoPE picks its factors by the longest sequence in the pass.
                is_long = bool(rope and rope.trained_length and length > rope.trained_length)
                groups[model_change.shared_part, is_long].append((replay, model_change))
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
        (replay, model_change), tokens = batch[0], _tokens(batch, pack)
        rounding = Rounding(model_change.rounding) if model_change.rounding else None
        with (
            self.tower.showing(replay.images, tokens) as pixels,
            self._altered(pack, model_change),
            rounding.applied(self.architecture) if rounding else nullcontext(),
        ):
            states = self._states(tokens, pack, **pixels)
        parts: dict[Job, dict[str, np.ndarray]] = {}
        for whole in {replay.whole_distribution for replay, _ in batch}:
            jobs = [job for job in batch if job[0].whole_distribution == whole]
            picks = [token for replay, _ in jobs for token in (*replay.output, NO_TOKEN)]
            with self.fields.altered(model_change.fields):
                fields = self._summarise(states, _slots(jobs, pack), picks, whole, rounding)
            start = 0
            for job in jobs:
                rows = slice(start, start := start + len(job[0].output) + 1)
                parts[job] = {name: values[rows] for name, values in fields.items()}
        return [_scores(job[0], parts[job]) for job in batch]

    @contextmanager
    def _altered(self, pack: Pack | None, model_change: ModelChange) -> Iterator[None]:
        spans = [(b.own, b.model_change) for b in pack.branches] if pack else [(slice(None), model_change)]
        with (
            self.fields.altered(model_change.fields),
            self.rotary.altered(spans),
            self.blocks.altered(spans, model_change.swapped),
            attending_within(pack, self.architecture.text_model.config) if pack else nullcontext(),
        ):
            yield

    def _states(self, tokens: list[int], pack: Pack | None, **pixels: Any) -> Any:
        """The output layer's input for each token, or the logits if that layer cannot be taken apart."""
        inputs = {"input_ids": torch.tensor([tokens], device=self.placement.device), "use_cache": False, **pixels}
        if pack:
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
        """Packing, the separate output layer and the experts' products assume things of a model, so each is tried."""
        tokens = tuple(self.vocabulary_size * step // 13 for step in range(1, 13))
        job = (Replay(tokens[:3], tokens[3:8]), ModelChange())
        neighbour = (Replay((*tokens[:2], 0), tokens[8:]), ModelChange())
        with torch.inference_mode(), tf32(on=False), self.rotary.noting_calls(), self.blocks.noting_calls():
            ids = torch.tensor([tokens[:8]], device=self.placement.device)
            plain = self.model(input_ids=ids, use_cache=False).logits[0, 2:]
        if not plain.isfinite().all():
            step = (
                "let it stay in memory with a larger --max-memory" if self.placement.streamed else "try --dtype float32"
            )
            raise GencheckError(f"The reference itself gives NaN for {self.card.name}; check its files, and {step}.")
        expected = plain.float().topk(4).values.cpu().numpy()
        relative, absolute = (1e-5, 2e-3) if self.placement.dtype == torch.float32 else (0.02, 0.3)
        use_one_product_for_each_expert(self.architecture, on=self.placement.device == "cpu")
        for head, can_pack in dict.fromkeys([(self._head, self.can_pack), (self._head, False), (None, False)]):
            self._head, self.can_pack = head, can_pack
            try:
                if np.allclose(self.score([neighbour, job])[1].top_logits[:, :4], expected, relative, absolute):
                    return
            except Exception:  # Whatever went wrong, the plain pass does not depend on it.
                pass
        use_one_product_for_each_expert(self.architecture, on=False)


def _tokens(batch: list[Job], pack: Pack | None) -> list[int]:
    first, _ = batch[0]
    return pack.tokens if pack else list(first.prompt + first.output)


def _slots(jobs: list[Job], pack: Pack | None) -> list[int]:
    """Where the rows of their scores lie in the pass."""
    paths = (pack.add(r.prompt + r.output, change) if pack else range(len(r.prompt + r.output)) for r, change in jobs)
    return [slot for (replay, _), path in zip(jobs, paths, strict=True) for slot in path[len(replay.prompt) - 1 :]]


def _scores(replay: Replay, fields: dict[str, Any]) -> Scores:
    tokens = np.array([*replay.output, NO_TOKEN])
    return Scores(prompt=replay.prompt, tokens=tokens, usable=tokens != NO_TOKEN, **fields)
