"""The reference: forward and backward passes over prompts and the engine's own output."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.scores import NO_TOKEN, OWN_WEIGHTS, Floats, Ints, Job, ModelChange, Replay, Scores
from gencheck.reference.blocks import Blocks
from gencheck.reference.config_fields import ConfigFields
from gencheck.reference.eager_attention import attending_in_blocks
from gencheck.reference.experts import use_one_product_for_each_expert
from gencheck.reference.head import Head
from gencheck.reference.layer_inputs import Spilled
from gencheck.reference.loading import load_model
from gencheck.reference.matmul import half_the_threads, rough_products, tf32, use_fastest_products
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.packing import Pack
from gencheck.reference.placement import longest_replay
from gencheck.reference.rotary import Rotary
from gencheck.reference.rounding import Rounding
from gencheck.reference.slopes import Backward, KnownSlopes
from gencheck.reference.stages import Stages, stages_of
from gencheck.reference.summaries import summarise
from gencheck.reference.sweep import Lane, in_parts, lanes_for, length_of, parents_worth_keeping, sweep, within
from gencheck.reference.timing import counting_down
from gencheck.reference.tower import Tower

_LOGITS_AT_ONCE, _VALUES_IN_A_SWEEP = 2**23, 2**26
_MOST_KEPT_TOKENS = 3072  # Those of a quick run.
_Kept = dict[Job, Lane]
"""Each job's lane, which holds the input of every layer."""


class Reference:
    def __init__(self, card: ModelCard, options: ReferenceOptions, listener: Listener, neighbour: Neighbour) -> None:
        with half_the_threads() if neighbour.is_here else nullcontext():
            loaded = load_model(card, options, listener, neighbour)
        self.card, self.architecture, self.model = card, loaded.architecture, loaded.architecture.model
        self.placement, self.parameters = loaded.placement, loaded.architecture.parameters
        self.storage, self.lock = loaded.storage, threading.RLock()
        self.rotary = Rotary(self.architecture, loaded.rope_divisors)
        self.blocks, self.fields = Blocks(self.architecture), ConfigFields(self.architecture)
        self.tower = Tower(card, loaded)
        self.head: Head | None = None
        self.stages: Stages | None = None
        self.can_pack = self._can_start_late = False
        # RoPE's switch follows the positions, which a pack keeps.
        self.longest_packed = min(card.thresholds - {card.rope and card.rope.trained_length}, default=math.inf)
        self._kept: _Kept = {}
        self._known_slopes = KnownSlopes()
        self._width = int(self.architecture.embedding.weight.shape[1])
        bytes_a_token = 4 * self._width * (len(self.architecture.layers) + 1)
        in_memory = math.inf if self.placement.streamed else self.placement.spare_bytes / bytes_a_token
        self._room = int(min(_MOST_KEPT_TOKENS, in_memory))
        self.longest_replay = longest_replay(self.architecture, self.placement, has_a_window=bool(card.window))
        use_fastest_products(self.model.requires_grad_(False))
        with half_the_threads() if neighbour.is_here else nullcontext(), self._running():
            self._keep_only_what_matches_the_plain_pass(Head.of(loaded))

    @property
    def vocabulary_size(self) -> int:
        return int(self.architecture.embedding.weight.shape[0])

    def can(self, model_change: ModelChange) -> bool:
        """It reads no weights. A change that fails only in a pass gets no scores."""
        alters_attention = model_change.window is not None or model_change.keys or model_change.values
        with self.lock:
            return (
                (not model_change.rope or self.rotary.can(model_change.rope))
                and (self.can_pack or not alters_attention)
                and all(self.fields.can(*field) for field in model_change.fields)
            )

    def rounding_for(self, change: ModelChange) -> Rounding | None:
        if change.rounding == OWN_WEIGHTS:
            return Rounding(self.storage.activations, change.dither, self.storage.blocks)
        return Rounding(change.rounding, change.dither) if change.rounding else None

    def forget(self) -> None:
        self._kept, self._known_slopes = {}, KnownSlopes()

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self.lock, torch.no_grad(), tf32(on=False), attending_in_blocks(self.architecture):
                yield
        except (MemoryError, torch.OutOfMemoryError):
            raise GencheckError("The reference ran out of memory; set --max-memory, or --device cpu.") from None

    def score(self, jobs: Sequence[Job], listener: Listener | None = None) -> list[Scores]:
        """For changes that the model is known to take."""
        return [scores for scores in self.try_to_score(jobs, listener) if scores]

    def try_to_score(self, jobs: Sequence[Job], listener: Listener | None = None) -> list[Scores | None]:
        scores: dict[Job, Scores] = {}
        with self._running():
            wanted = list(dict.fromkeys(jobs))
            # The layers' inputs of the first plain replays serve the backward pass, and every change to a late layer.
            plain = [job for job in wanted if job[1] == ModelChange() and not job[0].images and job not in self._kept]
            lasting = self._keeping(within(plain, self._room - sum(map(length_of, self._kept))))
            parents = parents_worth_keeping(wanted, self._room) if self._can_start_late else []
            new = lasting | self._keeping([job for job in parents if job not in self._kept and job not in lasting])
            kept = self._kept | new if self._can_start_late else {}
            lanes = [*dict.fromkeys(new.values()), *lanes_for(self, [job for job in wanted if job not in new], kept)]
            total = sum(len(lane.tokens) * (len(lane.order) - lane.start) for lane in lanes)
            with counting_down(self.architecture, total, listener or Listener()):
                for part in in_parts(lanes, list(map(self._values_held_by, lanes)), _VALUES_IN_A_SWEEP):
                    sweep(part, kept)
                    scores |= self._summarised(part)
            self._kept |= lasting
        return [scores.get(job) for job in jobs]

    def _values_held_by(self, lane: Lane) -> int:
        """Its hidden states, and the masks that the model makes for a lane that is no pack."""
        return len(lane.tokens) * (self._width + (0 if lane.pack else len(lane.tokens)))

    def _keeping(self, jobs: Sequence[Job]) -> _Kept:
        lanes = list(lanes_for(self, jobs)) if self.stages else []
        for lane in lanes:
            lane.layer_inputs = Spilled() if self.placement.streamed else []
        return {job: lane for lane in lanes for job in lane.jobs}

    def slopes(
        self,
        jobs: Sequence[Job],
        ids: Sequence[Ints],
        weights: Sequence[Floats],
        steps: Sequence[ModelChange],
        listener: Listener | None = None,
    ) -> Floats | None:
        """[job, step], or None if this model has no backward pass here.

        It is what each step adds to a weighted sum of each job's logits, whose `ids` and `weights` are [row, k].
        """
        directions = dict(zip(jobs, zip(ids, weights, strict=True), strict=True))
        slopes = self._known_slopes.along(directions, steps)
        left = [job for job in directions if job not in slopes]
        layers = len(self.architecture.layers)
        total = layers * sum(length_of(job) * (1 + (job not in self._kept)) for job in left)
        with self._running(), counting_down(self.architecture, total, listener or Listener()):
            try:
                while left:
                    part = within(left, self._room) or left[:1]
                    slopes |= (new := self._backward(part, directions, steps))
                    self._known_slopes.add(new, directions, steps)
                    left = [job for job in left if job not in slopes]
            except GencheckError:
                raise
            except Exception:  # Its kernels, its layers' arguments or its memory do not allow it.
                return None
        return torch.stack([slopes[job] for job in jobs]).cpu().numpy()

    def _backward(
        self, jobs: list[Job], directions: Mapping[Job, tuple[Ints, Floats]], steps: Sequence[ModelChange]
    ) -> dict[Job, torch.Tensor]:
        new = self._keeping([job for job in jobs if job not in self._kept])
        sweep(list(dict.fromkeys(new.values())), {})
        lanes, device = list(lanes_for(self, jobs, shares_prefixes=False)), self.placement.device
        passes = [Backward(lane, self._kept | new, steps) for lane in lanes]
        for lane, backward in zip(lanes, passes, strict=True):
            ids, weights = (np.concatenate(each) for each in zip(*map(directions.get, lane.jobs), strict=True))
            backward.begin(torch.tensor(ids, device=device).long(), torch.tensor(weights, device=device).float())
        with rough_products():  # A slope needs few digits.
            for place in reversed(range(len(self.architecture.layers))):
                for backward in passes:
                    backward.through(place)
        rows = torch.cat([backward.by_job() for backward in passes])
        return dict(zip((job for lane in lanes for job in lane.jobs), rows, strict=True))

    def _summarised(self, lanes: Sequence[Lane]) -> dict[Job, Scores]:
        """Lanes share the products with the output layer wherever they can."""
        groups: dict[tuple[ModelChange, bool], list[tuple[Job, torch.Tensor]]] = defaultdict(list)
        for lane in lanes:
            if (states := lane.states) is not None:
                for job, own in zip(lane.jobs, states.split([len(r.output) + 1 for r, _ in lane.jobs]), strict=True):
                    if job[1] == ModelChange() or own.isfinite().all():
                        groups[replace(lane.change, swapped=None), job[0].whole_distribution].append((job, own))
            lane.states = None
        scores = {}
        for (change, is_whole), members in groups.items():
            picks = [token for (replay, _), _ in members for token in (*replay.output, NO_TOKEN)]
            with self.fields.altered(change.fields):
                fields = self._summarise(torch.cat([own for _, own in members]), picks, is_whole, change)
            start = 0
            for job, own in members:
                rows = slice(start, start := start + len(own))
                scores[job] = _scores(job[0], {name: values[rows] for name, values in fields.items()})
        return scores

    def _summarise(self, states: Any, picks: list[int], is_whole: bool, change: ModelChange) -> dict[str, np.ndarray]:
        rounding = self.rounding_for(change)
        step = max(1, _LOGITS_AT_ONCE * (4 if self.placement.streamed or rounding else 1) // self.vocabulary_size)
        # Filled in place: small arrays kept between chunks would pin each chunk's freed logits in the heap.
        fields: dict[str, np.ndarray] = {}
        for start in range(0, len(picks), step):
            part = slice(start, start + step)
            logits = self.head.logits(states[part], rounding) if self.head else states[part]
            for name, values in summarise(logits, picks[part], list(self.card.end_tokens), is_whole).items():
                if name not in fields:
                    fields[name] = np.empty((len(picks), *values.shape[1:]), values.dtype)
                fields[name][part] = values
        return fields

    def _keep_only_what_matches_the_plain_pass(self, head: Head | None) -> None:
        """A late start, packing and the separate output layer assume things of a model. One sweep tries them all."""
        tokens = tuple(self.vocabulary_size * step // 13 for step in range(1, 13))
        job = (Replay(tokens[:3], tokens[3:8]), ModelChange())
        neighbour = (Replay((*tokens[:2], 0), tokens[8:]), ModelChange())
        pack, layers = Pack(), self.architecture.layers
        for replay, change in (neighbour, job):
            pack.add(replay.prompt + replay.output, change)
        use_one_product_for_each_expert(self.architecture)
        self.head = head
        with self.rotary.noting_calls(), self.blocks.noting_calls(), self.fields.noting_reads():
            chain = stages_of(layers, Lane(self, [job], None).forward)
            for stages, head_to_try in dict.fromkeys([(chain, head), (None, head), (None, None)]):
                self.stages, self.head = stages, head_to_try
                plain, late = Lane(self, [job], None, layer_inputs=[]), Lane(self, [job], None, len(layers) - 1)
                packed = Lane(self, [neighbour, job], pack)
                sweep([plain, late, packed], {job: plain}, may_fail=bool(stages or head_to_try))
                if (states := plain.states) is not None and states.isfinite().all():
                    break
            else:
                step = "try --dtype float32"
                if self.placement.streamed:
                    step = "let it stay in memory with a larger --max-memory"
                raise GencheckError(
                    f"The reference itself gives NaN for {self.card.name}; check its files, and {step}."
                )
        relative, absolute = (1e-5, 2e-3) if self.placement.dtype == torch.float32 else (0.02, 0.3)
        self._can_start_late = bool(self.stages) and _is_near(late.states, states, relative, absolute)
        self.can_pack = _is_near(packed.states, states, relative, absolute) and not self.architecture.is_recurrent
        if head := self.head:
            self.head = None
            with self.fields.noting_reads():
                logits = plain.after_the_layers(plain.hidden) if self.stages else plain.forward()[plain.slots]
            self.head = head if _is_near(head.logits(states, None), logits, relative, absolute) else None
        self.can_pack &= bool(self.head)


def _is_near(seen: torch.Tensor | None, expected: torch.Tensor, relative: float, absolute: float) -> bool:
    return seen is not None and torch.allclose(seen[-len(expected) :].float(), expected.float(), relative, absolute)


def _scores(replay: Replay, fields: dict[str, Any]) -> Scores:
    tokens = np.array([*replay.output, NO_TOKEN])
    return Scores(prompt=replay.prompt, tokens=tokens, usable=tokens != NO_TOKEN, **fields)
