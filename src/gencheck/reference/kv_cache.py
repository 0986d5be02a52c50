"""Keys and values as a quantised KV cache gives them back."""

from functools import cache

import torch

from gencheck.records.scores import CacheFormat
from gencheck.reference.rounding import BLOCK, levels_of, round_in_blocks, round_to_fp8

_SMALLEST_ROTATION = 64


@cache
def _hadamard(size: int) -> torch.Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    return pair if size == len(pair) else torch.kron(pair, _hadamard(size // 2))


def _rounded(vectors: torch.Tensor, name: str) -> torch.Tensor:
    if name == "fp8":
        return round_to_fp8(vectors)
    if name.startswith("int"):
        return round_in_blocks(vectors, levels_of(int(name[3:])) - 0.5, vectors.shape[-1])
    from gguf import GGMLQuantizationType, quants

    kind, width = GGMLQuantizationType[name.upper()], vectors.shape[-1]
    rows = torch.nn.functional.pad(vectors, (0, -width % BLOCK)).cpu().numpy()
    return torch.from_numpy(quants.dequantize(quants.quantize(rows, kind), kind))[..., :width].to(vectors.device)


def from_the_cache(vectors: torch.Tensor, format: CacheFormat | None, *, are_keys: bool) -> torch.Tensor:
    """The last dimension is one head. Gradients pass as if nothing were rounded."""
    if not format:
        return vectors
    width, stored = vectors.shape[-1], vectors.detach().float()
    basis = torch.eye(width)
    if format.is_interleaved:
        basis = basis.unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
    if format.is_rotated and width % _SMALLEST_ROTATION == 0:  # llama.cpp rotates keys in the largest parts that fit.
        size = width & -width if are_keys else _SMALLEST_ROTATION
        basis = basis @ torch.block_diag(*[_hadamard(size)] * (width // size))
    basis = basis.to(vectors.device)
    return vectors + (_rounded(stored @ basis, format.name) @ basis.T - stored).to(vectors.dtype)
