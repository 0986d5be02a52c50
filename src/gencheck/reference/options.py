"""How the user wants the reference loaded. This file does not import torch."""

from dataclasses import dataclass

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class ReferenceOptions:
    device: str | None = None
    dtype: str | None = None
    max_memory: int | None = None
    weights: str | None = None
    """The engine's own weights, to use in place of the model's."""
    quantised_like: str | None = None
    """The engine's GGUF file, of which only the quantisation is taken over."""

    @property
    def is_from_the_engine(self) -> bool:
        return bool(self.weights or self.quantised_like)


@dataclass(frozen=True)
class Neighbour:
    """The engine, as far as it shares this machine's memory with the reference."""

    is_here: bool = False
    weight_bytes: int | None = None
    loads_for_each_request: bool = False
