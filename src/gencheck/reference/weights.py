"""Tensors from a weight file, a piece at a time, under the names and in the layout of the transformers model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

import torch

from gencheck.reference.architecture import Architecture, is_stack

EVERY_ROW = slice(None)
VALUES_IN_A_PIECE = 2**22  # Few enough that the allocator uses their memory again, and does not map it anew.


class Weights(ABC):
    is_layout_known = True
    """False if a converter may have changed tensors in ways that are not undone here."""
    is_sample = False
    """Of the rows that are asked of a matrix, it gives only the first few. The others are 0."""
    is_calibrated = False
    """Its quantiser may have moved scales between tensors, or changed weights to make up for rounding."""
    device = "cpu"
    """Where it dequantises."""

    def __init__(self, path: Path, architecture: Architecture) -> None:
        self.path = path
        self.shapes = {name: tensor.shape for name, tensor in architecture.model.state_dict().items()}

    @property
    @abstractmethod
    def contents(self) -> Collection[str]:
        """The file's own names for all its tensors."""

    @abstractmethod
    def stored_names(self, name: str) -> list[str]:
        """The tensors of the file that make up one of the model's. Empty if it lacks them."""

    @abstractmethod
    def stored(self, stored_name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        """In the file's layout."""

    @abstractmethod
    def rows_at_once(self, name: str) -> int:
        """The fewest that can be read by themselves."""

    @abstractmethod
    def _rows(self, name: str, rows: slice) -> torch.Tensor:
        """A multiple of that many."""

    @abstractmethod
    def bits(self, name: str) -> float:
        """Of the integers that would round it as coarsely."""

    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        """In float32. After the model's last row come any further ones of the file, so that they show."""
        if rows == EVERY_ROW:
            return self._rows(name, rows)
        step, count = self.rows_at_once(name), self.shapes[name][0]
        start, stop = rows.start // step * step, math.ceil(rows.stop / step) * step
        values = self._rows(name, slice(start or None, stop if stop < count else None))
        return values[rows.start - start : rows.stop - start if rows.stop < count else None]


def pieces_of(shape: torch.Size, rows_at_once: int = 1) -> list[slice]:
    """Each expert, or runs of rows."""
    if not shape:
        return [EVERY_ROW]
    rows = 1 if is_stack(shape) else max(1, VALUES_IN_A_PIECE // shape[1:].numel())
    step = math.ceil(rows / rows_at_once) * rows_at_once
    if step >= shape[0]:
        return [EVERY_ROW]
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
