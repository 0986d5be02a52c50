"""The tensors of safetensors files as they are stored: on this machine, or on Hugging Face."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _getdtype

from gencheck.model.safetensors_header import StoredTensor, tensors_in
from gencheck.records.errors import GencheckError, first_line

SAMPLED_ROWS = 8


class Store:
    def __init__(self, tensors: dict[str, StoredTensor], *, is_sample: bool = False) -> None:
        """In a sample, only the first few rows of a matrix are read, and the others are 0."""
        self._tensors, self.is_sample = tensors, is_sample
        self.types = {name: tensor.dtype for name, tensor in tensors.items()}
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def read(self, name: str, rows: slice) -> torch.Tensor:
        tensor, count = self._tensors[name], math.prod(self.shapes[name][:1])
        (start, stop, _), row_bytes = rows.indices(count), tensor.size // max(1, count)
        size = whole = (stop - start) * row_bytes
        if self.is_sample and len(tensor.shape) > 1:
            size = min(whole, SAMPLED_ROWS * row_bytes // (tensor.shape[1] if len(tensor.shape) > 2 else 1))
        raw = tensor.read(tensor.start + start * row_bytes, size)
        values = torch.from_numpy(np.pad(raw, (0, whole - size)) if size < whole else raw).view(_getdtype(tensor.dtype))
        return values.view(stop - start, *tensor.shape[1:]) if tensor.shape else values[0]


def _read_bytes(file: Path, start: int, size: int) -> np.ndarray:
    return np.fromfile(file, np.uint8, size, offset=start)  # Not mapped, so that the file does not pile up in memory.


def in_files(path: Path) -> Store:
    tensors = dict[str, StoredTensor]()
    for file in [path] if path.is_file() else sorted(path.glob("*.safetensors")):
        try:
            with safe_open(file, "pt"):  # It refuses a damaged file.
                tensors |= tensors_in(partial(_read_bytes, file))
        except (SafetensorError, OSError) as error:
            raise GencheckError(f"Cannot read {file} ({first_line(error)}); download it again.") from None
    return Store(tensors)
