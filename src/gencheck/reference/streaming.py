"""Fills a model that has no weights yet: at once, or each module for just as long as it runs."""

from functools import partial
from typing import Any

import torch
from torch import nn

from gencheck.records.errors import GencheckError
from gencheck.reference.placement import Placement
from gencheck.reference.weights import EVERY_ROW, Weights

SLICE_PARAMETERS = 2**24


def row_slices(weight: torch.Tensor) -> list[slice]:
    step = max(1, SLICE_PARAMETERS // weight.shape[1])
    return [slice(start, min(start + step, weight.shape[0])) for start in range(0, weight.shape[0], step)]


class WeightLoader:
    """A model's parameters, found in a file by identity so that tied ones are read once."""

    def __init__(self, model: nn.Module, weights: Weights, placement: Placement) -> None:
        self.model, self.weights, self.placement = model, weights, placement
        self._names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if weights.stored_name(name):
                self._names.setdefault(id(parameter), name)
        self.missing = [name for name, parameter in model.named_parameters() if id(parameter) not in self._names]

    def read(self, parameter: nn.Parameter, rows: slice = EVERY_ROW) -> torch.Tensor:
        name = self._names[id(parameter)]
        values = self.weights.tensor(name, rows)
        if values.shape != parameter[rows].shape:
            raise GencheckError(f"{name} in {self.weights.path} has another shape than the model's; check both paths.")
        return values.to(self.placement.device, self.placement.dtype)

    def fill(self) -> None:
        filled = {id(p): nn.Parameter(self.read(p), requires_grad=False) for p in self.model.parameters()}
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                module._parameters[name] = filled[id(parameter)]
        self._move_buffers()

    def stream(self) -> None:
        for module in self.model.modules():
            empty = dict(module.named_parameters(recurse=False))
            if module is self.model.get_input_embeddings() and type(module) is nn.Embedding:
                module.forward = partial(self._embed, module.weight)
            elif module is self.model.get_output_embeddings():
                module.forward = partial(self._project, module)
            elif empty:
                module.register_forward_pre_hook(partial(self._load, empty))
                module.register_forward_hook(lambda m, *_, empty=empty: m._parameters.update(empty), always_call=True)
        self._move_buffers()

    def _move_buffers(self) -> None:
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.to(self.placement.device)

    def _load(self, empty: dict[str, nn.Parameter], module: nn.Module, _: Any) -> None:
        module._parameters.update({name: self.read(parameter) for name, parameter in empty.items()})

    def _embed(self, weight: nn.Parameter, ids: torch.Tensor) -> torch.Tensor:
        vectors = torch.empty(*ids.shape, weight.shape[1], device=ids.device, dtype=self.placement.dtype)
        for rows in row_slices(weight):
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                vectors[inside] = self.read(weight, rows)[ids[inside] - rows.start]
        return vectors

    def _project(self, head: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.shape[-2] == 0:
            return hidden.new_empty(*hidden.shape[:-1], head.weight.shape[0])
        logits = torch.cat([hidden @ self.read(head.weight, rows).T for rows in row_slices(head.weight)], dim=-1)
        return logits if head.bias is None else logits + self.read(head.bias)
