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
    streamed: bool = False
    """Even if they would fit in memory."""


@dataclass(frozen=True)
class Neighbour:
    """The engine, as far as it shares this machine's memory with the reference."""

    is_here: bool = False
    weight_bytes: int | None = None
    loads_for_each_request: bool = False
