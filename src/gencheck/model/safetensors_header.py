"""Where each tensor of a safetensors file lies. The library reads only local files, and the header at each opening."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LONGEST_HEADER = 10**8  # The format's own limit.

ReadBytes = Callable[[int, int], np.ndarray]
"""From a start and a size."""


class StoredTensor(NamedTuple):
    read: ReadBytes
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


def tensors_in(read: ReadBytes) -> dict[str, StoredTensor]:
    length = min(int.from_bytes(read(0, 8).tobytes(), "little"), _LONGEST_HEADER)
    return {
        name: StoredTensor(read, each["dtype"], tuple(each["shape"]), 8 + length + start, stop - start)
        for name, each in json.loads(read(8, length).tobytes()).items()
        if name != "__metadata__"
        for start, stop in [each["data_offsets"]]
    }
