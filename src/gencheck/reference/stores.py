"""The tensors of safetensors files as they are stored: on this machine, or on Hugging Face."""

import math
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _getdtype

from gencheck.model.hub_ranges import tensors_on_the_hub
from gencheck.records.errors import GencheckError, first_line

SAMPLED_ROWS = 8


class Store(ABC):
    types: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    is_sample = False

    @abstractmethod
    def read(self, name: str, rows: slice) -> torch.Tensor: ...


class InFiles(Store):
    def __init__(self, path: Path) -> None:
        self._files, self.types, self.shapes = dict[str, Path](), {}, {}
        for file in [path] if path.is_file() else sorted(path.glob("*.safetensors")):
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118
                        tensor, self._files[name] = opened.get_slice(name), file
                        self.types[name], self.shapes[name] = tensor.get_dtype(), tuple(tensor.get_shape())
            except (SafetensorError, OSError) as error:
                raise GencheckError(f"Cannot read {file} ({first_line(error)}); download it again.") from None

    def read(self, name: str, rows: slice) -> torch.Tensor:
        with safe_open(self._files[name], "pt") as opened:  # Opened anew, so that read pages are let go.
            return opened.get_slice(name)[rows] if self.shapes[name] else opened.get_tensor(name)


class OnTheHub(Store):
    def __init__(self, model: str, *, is_sample: bool) -> None:
        """In a sample, only the first few rows of a matrix are fetched, and the others are 0."""
        self._tensors, self.is_sample = tensors_on_the_hub(model), is_sample
        self.types = {name: tensor.dtype for name, tensor in self._tensors.items()}
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def read(self, name: str, rows: slice) -> torch.Tensor:
        tensor, count = self._tensors[name], math.prod(self.shapes[name][:1])
        start, stop, _ = rows.indices(count)
        values = torch.zeros(stop - start, *tensor.shape[1:], dtype=_getdtype(tensor.dtype))
        raw, row_bytes = values.view(-1).view(torch.uint8), tensor.size // count
        if self.is_sample and values.ndim > 1:
            raw = raw[: SAMPLED_ROWS * row_bytes // (tensor.shape[1] if values.ndim > 2 else 1)]
        fetched = tensor.file.read(tensor.start + start * row_bytes, len(raw))
        raw.copy_(torch.frombuffer(bytearray(fetched), dtype=torch.uint8))
        return values if tensor.shape else values[0]
