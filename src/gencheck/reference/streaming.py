"""Fills a model that has no weights yet: at once, or each layer for just as long as it runs."""

from functools import partial

import torch
from torch import nn

from gencheck.records.errors import GencheckError
from gencheck.reference.architecture import Architecture, swap_while_running
from gencheck.reference.matmul import linear
from gencheck.reference.placement import Placement
from gencheck.reference.weights import EVERY_ROW, Weights

SLICE_PARAMETERS = 2**24
_MOST_EMBEDDED = 8192


def row_slices(weight: torch.Tensor) -> list[slice]:
    step = max(1, SLICE_PARAMETERS // weight.shape[1])
    return [slice(start, min(start + step, weight.shape[0])) for start in range(0, weight.shape[0], step)]


def _streamed_whole(architecture: Architecture) -> list[nn.Module]:
    """A plain embedding and the output layer are read in slices, and what else lies outside the layers is small."""
    others = (architecture.embedding, *architecture.outside_the_layers)
    embeddings = [module for module in others if isinstance(module, nn.Embedding)]
    return [*architecture.layers, *embeddings[type(architecture.embedding) is nn.Embedding :]]


def most_streamed_at_once(architecture: Architecture) -> int:
    sizes = [sum(parameter.numel() for parameter in unit.parameters()) for unit in _streamed_whole(architecture)]
    return max([*sizes, min(architecture.parameters, SLICE_PARAMETERS)])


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
        self._latest: tuple[nn.Module | None, dict[torch.Tensor, torch.Tensor]] = None, {}
        self._embedded: dict[int, torch.Tensor] = {}

    def read(self, tensor: torch.Tensor, rows: slice = EVERY_ROW) -> torch.Tensor:
        name = self._names[tensor]
        values = self.weights.tensor(name, rows)
        if values.shape != (tensor if rows == EVERY_ROW else tensor[rows]).shape:
            raise GencheckError(f"{name} in {self.weights.path} has another shape than the model's; check both paths.")
        return values.to(
            self.placement.device, self.placement.dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
        )

    def fill(self) -> None:
        self._set_up(streamed=set())

    def stream(self) -> None:
        embedding, head, units = self.architecture.embedding, self.architecture.head, _streamed_whole(self.architecture)
        self._set_up(streamed={module for unit in (*units, embedding, head) for module in unit.modules()})
        for unit in units:
            swap_while_running(unit, partial(self._of_unit, unit))
        if embedding not in units:
            embedding.forward = partial(self._embed, embedding.weight)
        head.forward = partial(self._project, head)

    def _set_up(self, streamed: set[nn.Module]) -> None:
        made: dict[torch.Tensor, nn.Parameter] = {}
        for module in self.architecture.model.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                if empty not in made:
                    is_read_now = empty in self._names and module not in streamed
                    made[empty] = nn.Parameter(self.read(empty) if is_read_now else self._absent(empty), False)
                module._parameters[name] = made[empty]
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = self.read(buffer) if buffer in self._names else buffer.to(self.placement.device)
        self._names = {made[empty]: name for empty, name in self._names.items() if empty in made}

    def _absent(self, empty: torch.Tensor) -> torch.Tensor:
        """It takes no memory, and a model that uses it out of turn gives NaN rather than wrong numbers."""
        return torch.full((), torch.nan, dtype=self.placement.dtype, device=self.placement.device).expand(empty.shape)

    def _of_unit(self, unit: nn.Module, _: nn.Module, parameter: nn.Parameter) -> torch.Tensor:
        """A unit stays until another runs, so that it is read once however many packs go through it."""
        if self._latest[0] is not unit:
            self._latest = unit, {}
        if parameter not in (held := self._latest[1]):
            with torch.inference_mode(False):  # A backward pass may come next.
                held[parameter] = self.read(parameter)
        return held[parameter]

    def rows_of(self, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        vectors = torch.empty(*ids.shape, weight.shape[1], device=ids.device, dtype=self.placement.dtype)
        for rows in row_slices(weight):
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                vectors[inside] = self.read(weight, rows)[ids[inside] - rows.start]
        return vectors

    def _embed(self, weight: nn.Parameter, ids: torch.Tensor) -> torch.Tensor:
        tokens = ids.flatten().tolist()
        if len(self._embedded) > _MOST_EMBEDDED and not self._embedded.keys() >= set(tokens):
            self._embedded = {}
        if new := sorted(set(tokens) - self._embedded.keys()):
            self._embedded |= zip(new, self.rows_of(weight, ids.new_tensor(new)), strict=True)
        return torch.stack([self._embedded[token] for token in tokens]).view(*ids.shape, -1)

    def _project(self, head: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.shape[-2] == 0:
            return hidden.new_empty(*hidden.shape[:-1], head.weight.shape[0])
        parts = (self.read(head.weight, rows).to(hidden.dtype) for rows in row_slices(head.weight))
        logits = torch.cat([linear(hidden, part) for part in parts], dim=-1)
        return logits if head.bias is None else logits + self.read(head.bias)
