"""Tensors from a weight file, one at a time, under the names and in the layout of the transformers model."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

import torch

EVERY_ROW = slice(None)


class Weights(ABC):
    path: Path
    is_layout_known: bool = True
    """False if a converter may have changed tensors in ways that are not undone here."""

    @property
    @abstractmethod
    def contents(self) -> Collection[str]:
        """The file's own names for all its tensors."""

    @abstractmethod
    def stored_names(self, name: str) -> list[str]:
        """The tensors of the file that make up one of the model's. Empty if it lacks them."""

    @abstractmethod
    def stored(self, stored_name: str) -> torch.Tensor:
        """As it is in the file."""

    @abstractmethod
    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        """In float32."""

    @abstractmethod
    def bits(self, name: str) -> float:
        """Of the integers that would round it as coarsely."""


class AlteredWeights(Weights):
    """The tensors of `base`, of which `tensor` gives some with other values."""

    base: Weights

    @property
    def contents(self) -> Collection[str]:
        return self.base.contents

    def stored_names(self, name: str) -> list[str]:
        return self.base.stored_names(name)

    def stored(self, stored_name: str) -> torch.Tensor:
        return self.base.stored(stored_name)

    def bits(self, name: str) -> float:
        return self.base.bits(name)
