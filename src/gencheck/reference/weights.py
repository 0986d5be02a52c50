"""Tensors from a safetensors folder or a GGUF file, one at a time, under transformers' names."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gencheck.model.gguf_file import GgufFile, is_gguf, read_gguf
from gencheck.model.hub import require_weights
from gencheck.records.errors import GencheckError, first_line

EVERY_ROW = slice(None)

_INTERLEAVED_HEADS = ("llama", "granite", "smollm3", "olmo")
_NORMS_STORED_PLUS_ONE = ("gemma", "gemma2", "gemma3")


class Weights(ABC):
    path: Path

    @abstractmethod
    def stored_name(self, name: str) -> str | None:
        """What the file calls a parameter, or None if it lacks it."""

    @abstractmethod
    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor: ...

    @abstractmethod
    def bits(self, name: str) -> float: ...


class SafetensorsWeights(Weights):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, Path] = {}
        for file in [path] if path.is_file() else sorted(path.glob("*.safetensors")):
            try:
                with safe_open(file, "pt") as opened:
                    self._files |= dict.fromkeys(opened.keys(), file)
            except (SafetensorError, OSError) as error:
                raise GencheckError(f"Cannot read {file} ({first_line(error)}); download it again.") from None

    @property
    def stored_names(self) -> list[str]:
        return list(self._files)

    def stored_name(self, name: str) -> str | None:
        # Some checkpoints were saved from the bare model, without its prefix.
        return next((known for known in (name, name.partition(".")[2]) if known in self._files), None)

    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        stored = self.stored_name(name) or name
        with safe_open(self._files[stored], "pt") as opened:  # Opened anew, so that read pages are let go.
            return opened.get_slice(stored)[rows].to(torch.float32, copy=True)

    def bits(self, name: str) -> float:
        stored = self.stored_name(name) or name
        with safe_open(self._files[stored], "pt") as opened:
            return {"F32": 32, "F16": 16, "BF16": 16}.get(opened.get_slice(stored).get_dtype(), 8)


class GgufWeights(Weights):
    def __init__(self, file: GgufFile) -> None:
        import gguf

        self.file, self.path = file, file.path
        architecture = next((key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture), None)
        if architecture is None or file.metadata.get("split.count", 1) > 1:
            raise GencheckError(f"{file.path} is split, or of an unknown architecture; merge it, or upgrade gguf.")
        self._names = gguf.get_tensor_name_map(architecture, file.setting("block_count", 0))

    def stored_name(self, name: str) -> str | None:
        for spelling in (name, name.partition(".")[2]):
            stored = self._names.get_name(spelling, try_suffixes=(".weight", ".bias"))
            if stored in self.file.tensors:
                return stored
        return None

    def heads_of(self, name: str) -> int | None:
        """For a tensor whose rows the converter interleaves within each head."""
        stored, heads = self.stored_name(name) or "", self.file.setting("attention.head_count")
        if self.file.architecture not in _INTERLEAVED_HEADS:
            return None
        kv_heads = self.file.setting("attention.head_count_kv", heads)
        return heads if ".attn_q." in stored else kv_heads if ".attn_k." in stored else None

    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        stored = self.stored_name(name) or name
        values = torch.from_numpy(self.file.values(stored, rows)).float()
        if heads := self.heads_of(name):
            return values.reshape(heads, -1, 2, *values.shape[1:]).transpose(1, 2).reshape(values.shape)
        if self.file.architecture == "gpt2" and stored.startswith("blk.") and values.ndim == 2:
            return values.T.contiguous()
        if self.file.architecture in _NORMS_STORED_PLUS_ONE and stored.endswith("norm.weight"):
            return values - 1
        return values

    def bits(self, name: str) -> float:
        return self.file.tensors[self.stored_name(name) or name].bits

    def rope_divisors(self) -> Any:
        """Llama 3's scaling, which a GGUF file holds as a tensor."""
        present = "rope_freqs.weight" in self.file.tensors
        return torch.from_numpy(self.file.values("rope_freqs.weight")) if present else None


def open_weights(name: str) -> Weights:
    path = Path(name).expanduser()
    if is_gguf(name):
        return GgufWeights(read_gguf(path))
    require_weights(name)
    return SafetensorsWeights(path)
