"""How a function of the logits would move with each of many small changes: one backward pass for all of them.

The pass goes back a layer at a time and runs each again. So it holds one layer's activations, and weights may stream.
A change's slope is the gradient times what the change does on the spot, summed over the spots where it acts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gencheck.records.scores import Floats, Ints, Job, ModelChange
from gencheck.reference.blocks import ROPE, first_of, with_first
from gencheck.reference.rotary import tensors_of
from gencheck.reference.sweep import Lane

_Directions = Mapping[Job, tuple[Ints, Floats]]
_SAME_DIRECTION = 0.999  # A cosine.


class KnownSlopes:
    """Each round of probes asks again for the slopes of the earlier replies, under a slightly other noise."""

    def __init__(self) -> None:
        self._known: dict[tuple[ModelChange, ...], dict[Job, tuple[Ints, Floats, torch.Tensor]]] = defaultdict(dict)

    def add(self, slopes: Mapping[Job, torch.Tensor], directions: _Directions, steps: Sequence[ModelChange]) -> None:
        self._known[tuple(steps)] |= {job: (*directions[job], row) for job, row in slopes.items()}

    def along(self, directions: _Directions, steps: Sequence[ModelChange]) -> dict[Job, torch.Tensor]:
        """A slope is linear in its direction, so it serves for any multiple of that."""
        known, found = self._known[tuple(steps)], {}
        for job in directions.keys() & known.keys():
            (ids, weights), (old_ids, old, row) = directions[job], known[job]
            if np.array_equal(ids, old_ids):
                product, norm = np.vdot(weights, old), np.linalg.norm(old)
                if product > _SAME_DIRECTION * norm * np.linalg.norm(weights):
                    found[job] = row * float(product / norm**2)
        return found


class _Held:
    """A part of a module that runs again under another field. It repeats its output, and its input's shift counts.

    That saves its products, and no routing tie flips in it.
    """

    def __init__(self, part: nn.Module) -> None:
        self._part, self._inputs, self._outputs = part, list[list[Any]](), list[Any]()

    def hooks(self) -> Iterator[Any]:
        yield self._part.register_forward_pre_hook(self._note_inputs, with_kwargs=True)
        yield self._part.register_forward_hook(self._note_output)

    def _note_inputs(self, _: nn.Module, *inputs: Any) -> Any:
        if torch.is_grad_enabled():  # A view has the gradient of this use alone.
            inputs = tree_map_only(torch.Tensor, lambda each: each.view_as(each), inputs)
            self._inputs.append(
                [
                    (each, each.detach().clone()) if getattr(each, "requires_grad", False) else None
                    for each in tree_leaves(inputs)
                ]
            )
        return inputs

    def _note_output(self, _: nn.Module, _args: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self._outputs.append(tree_map_only(torch.Tensor, lambda each: each.detach().clone(), output))

    def repeating(self, add: Callable[[torch.Tensor, torch.Tensor], None]) -> Any:
        def forward(*args: Any, **named: Any) -> Any:
            for noted, new in zip(self._inputs.pop(0), tree_leaves((args, named)), strict=True):
                if noted and (shift := new - noted[1]).any():
                    noted[0].register_hook(partial(add, shift))
            return self._outputs.pop(0)

        return patch.dict(vars(self._part), forward=forward, _forward_pre_hooks={}, _forward_hooks={})


class Backward:
    """Of one lane, whose jobs share no tokens."""

    def __init__(self, lane: Lane, parents: Mapping[Job, Lane], steps: Sequence[ModelChange]) -> None:
        self._lane, self._parents, self._steps = lane, parents, steps
        lane.hidden, lane.calls = lane.before_the_layers()
        self._moved = {n: lane.before_the_layers(step) for n, step in enumerate(steps) if step.rope or step.fields}
        self._by_token = torch.zeros(len(steps), len(lane.tokens), device=lane.hidden.device)
        self._gains: dict[tuple[int, str, str], list[tuple[int, float]]] = defaultdict(list)
        for number, step in enumerate(steps):
            for block in step.blocks:
                self._gains[block[:3]].append((number, block.gain - 1))

    def begin(self, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """The function is a weighted sum of the logits of `ids`, which has a row for each of the lane's slots."""
        lane, head = self._lane, self._lane.reference.head
        vectors = head.vectors_of(ids) if head else ids

        def by_row(hidden: torch.Tensor, step: ModelChange) -> torch.Tensor:
            states = lane.after_the_layers(hidden, step)
            with lane.altered(step=step):
                return ((head.logits_of(states, vectors) if head else states.gather(1, ids)) * weights).sum(1)

        with torch.enable_grad():
            rows = by_row(last := lane.input_of(len(lane.order), self._parents).requires_grad_(), ModelChange())
            (self._gradient,) = torch.autograd.grad(rows.sum(), last)
        for number, step in enumerate(self._steps):
            if step.fields:
                self._by_token[number, lane.slots] += by_row(last, step) - rows

    def through(self, place: int) -> None:
        lane, number, call = self._lane, self._lane.order[place], self._lane.calls[place]
        named, hidden = dict(call.named), lane.input_of(place, self._parents).requires_grad_()
        rope = [each.detach().requires_grad_() for each in tensors_of(named.get(ROPE)) if each is not None]
        if rope:
            named[ROPE] = tuple(rope) if isinstance(named[ROPE], tuple) else rope[0]
        with torch.enable_grad(), lane.altered([number]), ExitStack() as hooks:
            for hook in self._hooks(number):
                hooks.enter_context(hook)
            output = first_of(lane.reference.architecture.layers[number](hidden.clone(), *call.args, **named))
        self._gradient, *at_rope = torch.autograd.grad(output, [hidden, *rope], self._gradient, allow_unused=True)
        for index, gradient in ((index, each) for index, each in enumerate(at_rope) if each is not None):
            self._add(self._gains[number, "attention", "sharpness"], rope[index] / 2, gradient)
            for step, (_, calls) in self._moved.items():
                self._add([(step, 1)], tensors_of(calls[place].named[ROPE])[index] - rope[index], gradient)

    def by_job(self) -> torch.Tensor:
        """[job, step], once every layer is done."""
        for step, (embedded, _) in self._moved.items():
            self._add([(step, 1)], embedded - self._lane.hidden, self._gradient)
        return torch.stack([self._by_token[:, path].sum(1) for path in self._lane.paths.values()])

    def _hooks(self, layer: int) -> Iterator[Any]:
        reference = self._lane.reference
        for (number, part), module in reference.blocks.modules.items():
            if number == layer and (gains := self._gains[layer, part, "gain"]):
                if part == "router":
                    yield module.register_forward_pre_hook(partial(self._at_the_input, gains))
                else:
                    yield module.register_forward_hook(partial(self._at_the_output, gains))
        for number, step in enumerate(self._steps):
            for module in reference.fields.readers(step.fields, layer) if step.fields else ():
                parts = [_Held(part) for part in reference.fields.parts_left_alone(step.fields, module)]
                yield from (hook for part in parts for hook in part.hooks())
                hook = partial(self._under_a_field, number, layer, parts)
                yield module.register_forward_hook(hook, with_kwargs=True, prepend=True)

    def _at_the_input(self, gains: list[tuple[int, float]], _: nn.Module, args: Any) -> Any:
        return self._watched(gains, args[0], args[0]), *args[1:]

    def _at_the_output(self, gains: list[tuple[int, float]], _: nn.Module, _args: Any, output: Any) -> Any:
        return with_first(output, self._watched(gains, first_of(output), first_of(output)))

    def _under_a_field(
        self, step: int, layer: int, parts: list["_Held"], module: nn.Module, args: Any, named: Any, output: Any
    ) -> Any:
        plain, lane = first_of(output), self._lane
        if not plain.requires_grad or not torch.is_grad_enabled():  # This is another field's run.
            return None
        with (
            torch.no_grad(),
            lane.reference.fields.altered(lane.change.fields + self._steps[step].fields, [layer]),
            ExitStack() as undo,
        ):
            for part in parts:
                undo.enter_context(part.repeating(partial(self._add, [(step, 1)])))
            shift = first_of(module.forward(*args, **named)) - plain
        return with_first(output, self._watched([(step, 1)], shift, plain))

    def _watched(self, steps: list[tuple[int, float]], shift: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, since the layer may add to it in place."""
        if not torch.is_grad_enabled():
            return tensor
        (watched := tensor.view_as(tensor)).register_hook(partial(self._add, steps, shift.detach()))
        return watched.clone()

    def _add(self, steps: Sequence[tuple[int, float]], shift: torch.Tensor, gradient: torch.Tensor) -> None:
        products, tokens = (gradient.conj() * shift.detach()).real.float().sum(-1), len(self._lane.tokens)
        if steps and tokens in products.shape:
            by_token = products.movedim(products.shape.index(tokens), -1).reshape(-1, tokens).sum(0)
            for step, size in steps:
                self._by_token[step] += size * by_token
