"""One sweep over the weights: each layer is taken through all replies and hypotheses before the next is read."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from gencheck.records.image import ImageChange
from gencheck.records.scores import Job, ModelChange
from gencheck.reference.blocks import first_of
from gencheck.reference.layer_inputs import LayerInputs
from gencheck.reference.packing import Pack, attending_within
from gencheck.reference.rotary import Span
from gencheck.reference.shared_experts import answered_together
from gencheck.reference.stages import Call

if TYPE_CHECKING:
    from gencheck.reference.replay import Reference

# Enough for full speed, and few enough that activations stay small and that a pack can start late.
_PACK_TOKENS, _LATE_PACK_TOKENS = 1792, 512
_PACK_TOKENS_WITH_STREAMED_EXPERTS = 3072  # Each pack reads them anew.


@dataclass(eq=False)
class Lane:
    """Jobs that go through the model together: a pack of them, or one alone."""

    reference: "Reference"
    jobs: list[Job]
    pack: Pack | None
    start: int = 0
    """The layer at which it takes over from its jobs' parents."""
    layer_inputs: LayerInputs | None = None
    """Kept for a lane that is a parent. The last layer's output follows them."""
    calls: list[Call] = field(default_factory=list)
    hidden: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    states: torch.Tensor | None = None
    """At its jobs' rows: the output layer's input, or the logits if that layer cannot be taken apart."""

    def __post_init__(self) -> None:
        self.change, self.place = self.jobs[0][1].shared_part, self.start
        self.order = list(range(len(self.reference.architecture.layers)))
        if swapped := self.change.swapped:
            self.order[swapped[0]], self.order[swapped[1]] = swapped[1], swapped[0]
        self.rounding = self.reference.rounding_for(self.change)
        pack, device = self.pack, self.reference.placement.device
        self.tokens = pack.tokens if pack else list(self.jobs[0][0].prompt + self.jobs[0][0].output)
        self.inputs = {"input_ids": torch.tensor([self.tokens], device=device), "use_cache": False}
        self.spans: list[Span] = [(slice(None), self.jobs[0][1])]
        if pack:
            self.inputs["position_ids"] = torch.tensor([pack.positions], device=device)
            self.spans = [(branch.own, branch.model_change) for branch in pack.branches]
        self.paths = dict(zip(self.jobs, pack.paths if pack else [range(len(self.tokens))], strict=True))

    @property
    def slots(self) -> list[int]:
        """Where the rows of its jobs' scores lie."""
        return [slot for (replay, _), path in self.paths.items() for slot in path[len(replay.prompt) - 1 :]]

    @property
    def is_whole(self) -> bool:
        """It takes a pass of its own. Where an image goes between the layers is for the model's own code to say."""
        return not self.reference.stages or bool(self.jobs[0][0].images)

    @contextmanager
    def altered(self, layers: Sequence[int] = (), step: ModelChange = ModelChange()) -> Iterator[None]:  # noqa: B008
        """These layers and what lies outside all layers, as the jobs have them. `step` is one more change."""
        reference, architecture = self.reference, self.reference.architecture
        with ExitStack() as undo:
            undo.enter_context(reference.fields.altered(self.change.fields + step.fields, layers))
            undo.enter_context(reference.rotary.altered(self.spans, step.rope))
            undo.enter_context(reference.blocks.altered(self.spans, layers))
            if self.pack:
                undo.enter_context(attending_within(self.pack, architecture.text_model.config))
            if self.rounding:
                undo.enter_context(self.rounding.applied(architecture, layers))
            yield

    def forward(self, **pixels: Any) -> torch.Tensor:
        model, head = self.reference.model, self.reference.head
        return head.input_of(model, self.inputs | pixels) if head else model(**self.inputs, **pixels).logits[0]

    def before_the_layers(self, step: ModelChange = ModelChange()) -> tuple[torch.Tensor, list[Call]]:  # noqa: B008
        assert self.reference.stages
        with self.altered(step=step):
            return self.reference.stages.before(self.forward)

    def after_the_layers(self, hidden: torch.Tensor, step: ModelChange = ModelChange()) -> torch.Tensor:  # noqa: B008
        assert self.reference.stages
        with self.altered(step=step):
            return self.reference.stages.after(self.forward, hidden)[self.slots]

    def up_to_a_layer(self, parents: Mapping[Job, "Lane"]) -> None:
        if self.start and self.place == self.start:
            self.hidden = self.input_of(self.start, {job: parents[parent_of(job)] for job in self.jobs})
        if self.layer_inputs is not None:
            self.layer_inputs.append(self.hidden.clone())

    def through_a_layer(self) -> None:
        number, call = self.order[self.place], self.calls[self.place]
        with self.altered([number]):
            self.hidden = first_of(self.reference.architecture.layers[number](self.hidden, *call.args, **call.named))
        self.place += 1
        if self.layer_inputs is not None and self.place == len(self.order):
            self.layer_inputs.append(self.hidden)

    def rehearse_its_layer(self) -> None:
        number, call = self.order[self.place], self.calls[self.place]
        with self.altered([number]):
            self.reference.architecture.layers[number].forward(self.hidden.clone(), *call.args, **call.named)

    def can_share(self, experts: nn.Module) -> bool:
        is_small = len(self.tokens) <= _LATE_PACK_TOKENS
        return is_small and not self.rounding and self.reference.fields.leave_alone(self.change.fields, experts)

    def input_of(self, layer: int, parents: Mapping[Job, "Lane"]) -> torch.Tensor:
        """Put together from the lanes that hold each job's."""
        hidden, lanes = torch.empty_like(self.hidden), {parents[job] for job in self.paths}
        inputs = {lane: lane.layer_inputs[layer] for lane in lanes if lane.layer_inputs}
        for job, path in self.paths.items():
            parent = parents[job]
            theirs = parent.paths.get(job) or parent.paths[parent_of(job)]
            hidden[..., path, :] = inputs[parent][..., theirs, :]
        return hidden

    def whole_pass(self) -> None:
        tower, blocks = self.reference.tower, self.reference.blocks
        swapped = blocks.swapping(self.change.swapped)
        with tower.showing(self.jobs[0][0].images, self.tokens) as pixels, self.altered(self.order), swapped:
            self.states = self.forward(**pixels)[self.slots]
        tower.has_been_shown |= bool(self.jobs[0][0].images)


def _must_run(lane: Lane) -> bool:
    """It holds a plain replay. A prompt with other tokens around its image looks like one, and may not run."""
    return any(
        change == ModelChange()
        and not (replay.images and (replay.images.change != ImageChange() or lane.reference.tower.has_been_shown))
        for replay, change in lane.jobs
    )


def parent_of(job: Job) -> Job:
    return job[0], job[1].without_layers


def length_of(job: Job) -> int:
    return len(job[0].prompt) + len(job[0].output)


def parents_worth_keeping(jobs: Sequence[Job], room: int) -> list[Job]:
    """Those of several jobs, within `room` tokens."""
    children = Counter(parent_of(job) for job in jobs if job[1].first_layer and not job[0].images)
    return within([parent for parent, count in children.items() if count > 1], room)


def within(jobs: Sequence[Job], room: int) -> list[Job]:
    taken = []
    for job in jobs:
        if length_of(job) <= room:
            taken.append(job)
            room -= length_of(job)
    return taken


def in_parts(lanes: Sequence[Lane], sizes: Sequence[int], size_of_a_part: int) -> list[list[Lane]]:
    """In order."""
    ends = np.cumsum(sizes) // size_of_a_part
    return [[lane for lane, end in zip(lanes, ends, strict=True) if end == part] for part in np.unique(ends)]


def lanes_for(
    reference: "Reference", jobs: Sequence[Job], parents: Mapping[Job, Lane] = {}, *, shares_prefixes: bool = True
) -> Iterator[Lane]:
    groups: dict[object, list[Job]] = defaultdict(list)
    rope = reference.card.rope
    starts = {job: job[1].first_layer * (parent_of(job) in parents) for job in jobs}
    for job in jobs:
        # What a model does past a window or another threshold, or with an image, is for its own code to say.
        is_past = length_of(job) > reference.longest_packed and job[1].window is None
        if not reference.can_pack or job[0].images or is_past:
            yield Lane(reference, [job], None, starts[job])
        else:  # LongRoPE picks its factors by the longest sequence in the pass.
            is_long = bool(rope and rope.trained_length and length_of(job) > rope.trained_length)
            groups[job[1].shared_part, is_long].append(job)
    for group in groups.values():
        packed: list[tuple[list[Job], Pack]] = []
        for job in sorted(group, key=lambda job: (-starts[job], repr(job[1]), job[0].prompt)):
            sequence, limit = job[0].prompt + job[0].output, _LATE_PACK_TOKENS if starts[job] else _PACK_TOKENS
            if reference.placement.streamed and reference.architecture.experts:
                limit = _PACK_TOKENS_WITH_STREAMED_EXPERTS
            if not packed or not packed[-1][1].has_room(sequence, job[1], limit):
                packed.append(([], Pack(shares_prefixes=shares_prefixes)))
            packed[-1][0].append(job)
            packed[-1][1].add(sequence, job[1])
        yield from (Lane(reference, own, pack, starts[own[-1]]) for own, pack in packed)


def _with_their_experts(lanes: Sequence[Lane], layer: int) -> Iterator[tuple[Lane, AbstractContextManager[Any]]]:
    """Each lane, with the context in which it runs this layer. Small ones share a read of streamed experts."""
    left = list(lanes)
    if len(left) > 1 and (reference := left[0].reference).placement.streamed:
        architecture = reference.architecture
        own = [module for module in architecture.layers[layer].modules() if module in architecture.experts]
        small = [lane for lane in left if len(own) == 1 and lane.can_share(own[0])]
        for group in in_parts(small, [len(lane.tokens) for lane in small], _PACK_TOKENS_WITH_STREAMED_EXPERTS):
            if group[1:] and (contexts := answered_together(own[0], [lane.rehearse_its_layer for lane in group])):
                left = [lane for lane in left if lane not in group]
                yield from zip(group, contexts, strict=True)
    yield from ((lane, nullcontext()) for lane in left)


def sweep(lanes: Sequence[Lane], parents: Mapping[Job, Lane], *, may_fail: bool = False) -> None:
    """Gives each lane its states. Parents come before their children. Swapped layers take two further turns."""
    going = list(lanes)

    @contextmanager
    def trying(lane: Lane) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # The model cannot be run with this change, so the lane gets no states.
            if not may_fail and _must_run(lane):
                raise
            going.remove(lane)

    for lane in lanes:
        with trying(lane):
            if lane.is_whole:
                lane.whole_pass()
                going.remove(lane)
            else:
                lane.hidden, lane.calls = lane.before_the_layers()
    while any(lane.place < len(lane.order) for lane in going):
        for number in range(len(lanes[0].order)):
            due = [lane for lane in going if lane.order[lane.place : lane.place + 1] == [number]]
            for lane in due:
                with trying(lane):
                    lane.up_to_a_layer(parents)
            for lane, experts in _with_their_experts([lane for lane in due if lane in going], number):
                with trying(lane), experts:
                    lane.through_a_layer()
    for lane in list(going):
        with trying(lane):
            lane.states, lane.calls = lane.after_the_layers(lane.hidden), []
