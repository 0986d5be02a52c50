"""Dequantises GGML's blocks. The usual types are done in torch, several times as fast as the gguf package does them."""

import gguf
import torch

_VALUES_IN_CACHE = 2**19
_EACH_BYTE = 0x0101


def dequantise(blocks: torch.Tensor, number: int, device: str = "cpu") -> torch.Tensor:
    """From bytes to float32, with a row for each block."""
    kind, width = gguf.GGMLQuantizationType(number), gguf.GGML_QUANT_SIZES[number][0]
    if kind.name in _FLOATS:
        return blocks.view(_FLOATS[kind.name]).to(device).float()
    if kind.name not in _FILLERS:
        return torch.from_numpy(gguf.dequantize(blocks.view(1, -1).numpy(), kind)).view(-1, width).to(device)
    values, blocks = torch.empty(len(blocks), width, device=device), blocks.to(device)
    step = _VALUES_IN_CACHE // width if values.is_cpu else len(blocks)
    for part, into in zip(blocks.split(step), values.split(step), strict=True):
        _FILLERS[kind.name](part, into)
    return values


def _half(blocks: torch.Tensor, place: int) -> torch.Tensor:
    return blocks[:, place : place + 2].view(torch.float16).float()


def _fields(packed: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each run of bytes gives their lowest bits, then their next, and so on. Two bytes are shifted at a time."""
    pairs = packed.contiguous().view(torch.int16)
    planes = [((pairs >> shift) & (2**bits - 1) * _EACH_BYTE) for shift in range(0, 8, bits)]
    return torch.stack([plane.view(torch.int64).view(-1, run // 8) for plane in planes], 1).view(len(packed), -1)


def _scaled(codes: torch.Tensor, scales: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    return into.copy_(codes.view(torch.int8)).view(*scales.shape, -1).mul_(scales[..., None])


def _q8_0(blocks: torch.Tensor, into: torch.Tensor) -> None:
    _scaled(blocks[:, 2:], _half(blocks, 0), into)


def _q4_0(blocks: torch.Tensor, into: torch.Tensor) -> None:
    _scaled(_fields(blocks[:, 2:], 4, 16).view(torch.int8).sub_(8), _half(blocks, 0), into)


def _with_minimums(blocks: torch.Tensor, codes: torch.Tensor, into: torch.Tensor) -> None:
    """Eight scales and eight minimums of six bits each lie in three words."""
    first, second, third = blocks[:, 4:16].contiguous().view(torch.int32).unbind(1)
    sixes, fours, twos = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030
    words = first & sixes, third & fours | first >> 2 & twos, second & sixes, third >> 4 & fours | second >> 2 & twos
    scales, minimums = torch.stack(words, 1).view(torch.int8).float().chunk(2, 1)
    _scaled(codes, scales * _half(blocks, 0), into).sub_((minimums * _half(blocks, 2))[..., None])


def _q4_k(blocks: torch.Tensor, into: torch.Tensor) -> None:
    _with_minimums(blocks, _fields(blocks[:, 16:], 4, 32), into)


def _q5_k(blocks: torch.Tensor, into: torch.Tensor) -> None:
    _with_minimums(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, into)


def _q6_k(blocks: torch.Tensor, into: torch.Tensor) -> None:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    _scaled(codes.view(torch.int8).sub_(32), blocks[:, 192:208].view(torch.int8) * _half(blocks, 208), into)


_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FILLERS = {"Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}
