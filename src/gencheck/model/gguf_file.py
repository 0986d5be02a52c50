"""A GGUF file's header. gguf's own reader takes seconds over the vocabulary alone."""

import math
import mmap
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gencheck.records.errors import GencheckError
from gencheck.records.precision import Precision, is_quantised, precision_of_bits

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_F32, _F16 = 0, 1
_MAX_ITEMS = 5_000_000
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]
    """Rows first, as in torch."""
    kind: int
    offset: int
    path: Path
    """Of the part that holds it, if the file is split."""

    @property
    def block(self) -> int:
        """How many weights share a scale. 1 if they are not quantised."""
        from gguf import GGML_QUANT_SIZES

        return int(GGML_QUANT_SIZES[self.kind][0])

    @property
    def row_bytes(self) -> int:
        from gguf import GGML_QUANT_SIZES

        block, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block * size

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    @property
    def bits(self) -> float:
        return 8 * self.row_bytes / self.shape[-1]


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def setting(self, key: str, default: Any = None) -> Any:
        """A key under the architecture's name, such as `rope.freq_base`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def average_bits(self) -> float:
        return 8 * self.weight_bytes / max(1, sum(math.prod(tensor.shape) for tensor in self.tensors.values()))

    @property
    def precision(self) -> Precision:
        by_size = precision_of_bits(self.average_bits)
        if quantised := [tensor.bits for tensor in self.tensors.values() if tensor.block > 1]:
            return by_size if is_quantised(by_size) else precision_of_bits(min(quantised))
        return "fp16" if by_size == "bf16" and {t.kind for t in self.tensors.values()} <= {_F32, _F16} else by_size

    def blocks(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """[block, byte]. Read rather than mapped, so that the file does not pile up in memory."""
        tensor = self.tensors[name]
        start, stop, _ = rows.indices(tensor.shape[0])
        first, last = (row * tensor.size // tensor.shape[0] for row in (start, stop))
        raw = np.fromfile(tensor.path, np.uint8, last - first, offset=tensor.offset + first)
        if raw.size < last - first:
            raise GencheckError(f"{tensor.path} ends inside the tensor {name}; download it again.")
        return raw.reshape(-1, tensor.row_bytes * tensor.block // tensor.shape[-1])

    def values(self, name: str) -> np.ndarray:
        """Of a vector. Converters leave those unquantised."""
        import gguf

        return gguf.dequantize(self.blocks(name), gguf.GGMLQuantizationType(self.tensors[name].kind)).ravel()


def is_gguf(name: str) -> bool:
    """By name, or by content: Ollama's files have no ending."""
    if name.lower().endswith(".gguf"):
        return True
    try:
        with Path(name).expanduser().open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def read_gguf(path: Path) -> GgufFile:
    """Any part of a split file gives the whole."""
    file = _read_part(path)
    if (count := file.metadata.get("split.count", 1)) in (0, 1):
        return file
    if not (named := _PART.fullmatch(path.name)) or int(named[2]) != count:
        raise GencheckError(f"{path} is one of {count} parts; name them as llama-gguf-split does, in one folder.")
    parts = [_read_part(path.with_name(f"{named[1]}-{n:05}-of-{count:05}.gguf")) for n in range(1, count + 1)]
    return replace(parts[0], tensors={name: tensor for part in parts for name, tensor in part.tensors.items()})


def _read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Header(data).read(path)
    except OSError as error:
        raise GencheckError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except (ValueError, KeyError, OverflowError, struct.error):
        raise GencheckError(f"{path} is not a whole GGUF file of version 2 or 3; download it again.") from None


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def read(self, path: Path) -> GgufFile:
        if self.take("4s")[0] != b"GGUF" or self.take("I")[0] not in (2, 3):
            raise ValueError
        tensor_count, key_count = self.count(), self.count()
        metadata = {self.string(): self.value(self.take("I")[0]) for _ in range(key_count)}
        tensors = {}
        for _ in range(tensor_count):
            name, dimensions = self.string(), self.take("I")[0]
            if not 1 <= dimensions <= 8:
                raise ValueError
            tensors[name] = GgufTensor(name, self.take(f"{dimensions}Q")[::-1], *self.take("IQ"), path)  # type: ignore[call-arg]
        alignment = int(metadata.get("general.alignment") or 32)
        start = -(-self.at // alignment) * alignment
        return GgufFile(path, metadata, {name: replace(t, offset=start + t.offset) for name, t in tensors.items()})

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.at)
        self.at += struct.calcsize("<" + layout)
        return values

    def count(self) -> int:
        (count,) = self.take("Q")
        if count > _MAX_ITEMS:
            raise ValueError
        return int(count)

    def string(self) -> str:
        (size,) = self.take("Q")
        self.at += size
        if self.at > len(self.data):
            raise ValueError
        return self.data[self.at - size : self.at].decode("utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.take(_SCALARS[kind])[0]
        kind, count = self.take("I")[0], self.count()
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        return list(self.take(f"{count}{_SCALARS[kind]}"))
