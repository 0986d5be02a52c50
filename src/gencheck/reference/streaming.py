"""Fills a model that has no weights yet: at once, or with matrices that are read while their layer runs."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

import torch
from torch import nn

from gencheck.records.errors import GencheckError
from gencheck.reference.architecture import Architecture, is_matrix, is_stack
from gencheck.reference.matmul import linear
from gencheck.reference.on_disk import OnDisk, Source
from gencheck.reference.placement import Placement
from gencheck.reference.weights import EVERY_ROW, Weights, pieces_of

_MOST_KEPT_VALUES, _VALUES_WORTH_A_READ = 2**25, 2**16
_Key = tuple[str, int | None]
"""A tensor's name, and which of its experts."""


def names_in(weights: Weights, architecture: Architecture) -> dict[str, str | None]:
    """For each tensor of the model, the name under which the file has it. Tied tensors may be under either."""
    tensors = architecture.tensors()
    found = {id(tensor): name for name, tensor in reversed(tensors.items()) if weights.stored_names(name)}
    return {name: found.get(id(tensor)) for name, tensor in tensors.items()}


class WeightLoader:
    def __init__(self, architecture: Architecture, weights: Weights, placement: Placement) -> None:
        self.architecture, self.weights, self.placement = architecture, weights, placement
        tensors, names = architecture.tensors(), names_in(weights, architecture)
        self._names = {tensors[name]: found for name, found in names.items() if found}
        self.missing = [name for name, found in names.items() if not found]
        self._layers = {
            self._names[tensor]: number
            for number, layer in enumerate(architecture.layers)
            for tensor in filter(self._names.__contains__, layer.parameters())
            if is_matrix(tensor.shape)
        }
        self._layer = -1
        self._held: dict[_Key, torch.Tensor] = {}
        self._ahead: dict[_Key, Future[torch.Tensor]] = {}
        self._spare: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._rows: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
        weights.device = placement.device

    def load(self) -> None:
        model, head, made = self.architecture.model, self.architecture.head, dict[torch.Tensor, torch.Tensor]()
        for module in model.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                if empty not in made:
                    made[empty] = self._parameter(empty)
                module._parameters[name] = made[empty]
            for name, buffer in module.named_buffers(recurse=False):
                values = self.weights.tensor(self._names[buffer]) if buffer in self._names else buffer
                module._buffers[name] = values.to(self.placement.device, buffer.dtype)
        if self.placement.streamed:
            head.forward = partial(_project, head)
            if self.architecture.experts:
                model.set_experts_implementation("eager")  # It takes them one by one.

    def _parameter(self, empty: torch.Tensor) -> torch.Tensor:
        dtype, device = self.placement.dtype, self.placement.device
        if not (name := self._names.get(empty)):  # If the model uses it, that gives NaN and not wrong numbers.
            return nn.Parameter(torch.full((), torch.nan, dtype=dtype, device=device).expand(empty.shape), False)
        if self.placement.streamed and is_matrix(empty.shape):
            return OnDisk(Source(self, name), empty.shape, dtype, device)
        return nn.Parameter(self._filled(name, None, self._memory_for(name, None)), False)

    def read(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        values, shape = self.weights.tensor(name, rows), self.weights.shapes[name]
        if values.shape != (shape if rows == EVERY_ROW else (rows.stop - rows.start, *shape[1:])):
            raise GencheckError(f"{name} in {self.weights.path} has another shape than the model's; check both paths.")
        return values.to(self.placement.device, self.placement.dtype)

    def _expert(self, name: str, number: int) -> torch.Tensor:
        return self.read(name, slice(number, number + 1))[0]

    def _memory_for(self, name: str, expert: int | None) -> torch.Tensor:
        """To touch new memory can cost more than to dequantise into it."""
        shape = self.weights.shapes[name][expert is not None :]
        if spare := self._spare[shape.numel()]:
            return spare.pop().view(shape)
        with torch.inference_mode(False):  # A backward pass may use it next.
            return torch.empty(shape, dtype=self.placement.dtype, device=self.placement.device)

    def _filled(self, name: str, expert: int | None, into: torch.Tensor) -> torch.Tensor:
        if expert is not None:
            return into.copy_(self._expert(name, expert))
        for rows in pieces_of(into.shape, self.weights.rows_at_once(name) if into.ndim else 1):
            into[... if rows == EVERY_ROW else rows] = self.read(name, rows)
        return into

    def held(self, name: str, expert: int | None) -> torch.Tensor:
        """A layer's matrices stay until another layer runs, as far as there is room, however many packs need them."""
        if expert is not None and self.weights.rows_at_once(name) > 1:
            return self.held(name, None)[expert]
        if name not in self._layers:
            return self.read(name)
        if self._layers[name] != self._layer:
            self._turn_to(self._layers[name])
        if (key := (name, expert)) not in self._held:
            if expert is not None and self._is_full:
                return self._expert(name, expert)
            values = self._filled(name, expert, self._memory_for(name, expert))
            if self._is_full and not is_stack(values.shape):  # A stack that is read whole serves every expert.
                return values
            self._held[key] = values
        return self._held[key]

    @property
    def _is_full(self) -> bool:
        return sum(values.nbytes for values in self._held.values()) >= self.placement.held_bytes

    def _turn_to(self, layer: int) -> None:
        ready = {key: future.result() for key, future in self._ahead.items()}
        is_foreseen = any(self._layers[name] == layer for name, _ in ready)
        self._spare = _by_size([*self._held.values(), *(() if is_foreseen else ready.values())])
        following = layer - 1 if layer == self._layer - 1 else layer + 1
        self._layer, self._held, self._ahead = layer, ready if is_foreseen else {}, {}
        for name in (name for name, number in self._layers.items() if number == following):
            if self.placement.reads_ahead and not is_stack(self.weights.shapes[name]):
                self._ahead[name, None] = self._pool.submit(self._filled, name, None, self._memory_for(name, None))

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def rows_of(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        kept, tokens, (count, width) = self._rows[name], ids.flatten().tolist(), self.weights.shapes[name]
        if len(kept) * width > _MOST_KEPT_VALUES and not kept.keys() >= set(tokens):
            kept.clear()
        if max(tokens) >= count:
            raise IndexError(f"{name} has no row {max(tokens)}")
        step, runs = max(_VALUES_WORTH_A_READ // width, self.weights.rows_at_once(name)), defaultdict(list)
        for token in sorted(set(tokens) - kept.keys()):
            runs[token // step].append(token)
        for run in runs.values():
            values = self.read(name, slice(run[0], run[-1] + 1))
            kept.update(zip(run, values[[token - run[0] for token in run]], strict=True))
        return torch.stack([kept[token] for token in tokens]).view(*ids.shape, width)


def _by_size(tensors: list[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    found = defaultdict(list)
    for tensor in tensors:
        found[tensor.numel()].append(tensor)
    return found


def _project(head: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    if hidden.shape[-2] == 0:
        return hidden.new_empty(*hidden.shape[:-1], head.weight.shape[0])
    parts = (head.weight[rows].to(hidden.dtype) for rows in pieces_of(head.weight.shape))
    logits = torch.cat([linear(hidden, part) for part in parts], dim=-1)
    return logits if head.bias is None else logits + head.bias
