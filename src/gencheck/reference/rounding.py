"""Simulates a lower precision on the fly, with a second copy of one layer at most."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from gencheck.records.scores import UNROUNDED
from gencheck.reference.architecture import Architecture, is_stack, swap_while_running
from gencheck.reference.matmul import rough_products
from gencheck.reference.on_disk import Change, OnDisk

BLOCK = 32
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""The values of a 4-bit float."""
_NVFP4_BLOCK = 16
_FLOATS = {"32": torch.float16, "fp16": torch.float16, "bf16": torch.bfloat16}  # TF32 has float16's mantissa.
_FINEST_NEEDED_HEAD_BITS = 6  # Converters keep the output layer at least this fine.
_K_BLOCK = 256  # They keep it as a K-quant, whose products round their input in blocks of this size.
_VALUES_IN_CACHE = 2**18
_LEVELS_OF_8_BITS = 127
# A dither stretches the grid. Shifting it would do more harm, since beside an outlier most values round to 0.
_DITHER, _GOLDEN_ANGLE = 0.15, 2.4


def round_in_blocks(values: torch.Tensor, levels: float, block: int = BLOCK) -> torch.Tensor:
    """`levels` lie between 0 and the largest value of a block."""
    width = values.shape[-1]
    blocks = (pad(values, (0, -width % block)) if width % block else values).unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / levels
    return (blocks / step).round_().mul_(step).flatten(-2)[..., :width]


def levels_of(bits: int) -> float:
    """For weights. Half a level off the usual grids, so that those that were already quantised still move."""
    return 2 ** (bits - 1) - 0.5


def round_to_fp8(values: torch.Tensor) -> torch.Tensor:
    step = torch.exp2(values.abs().clamp_min(1e-30).log2().floor() - 3)  # Apple's GPUs have no frexp.
    return (values / step).round() * step


def round_to_fp4(values: torch.Tensor, largest: float) -> torch.Tensor:
    blocks = pad(values, (0, -values.shape[-1] % _NVFP4_BLOCK)).unflatten(-1, (-1, _NVFP4_BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / largest
    step = scale * torch.exp2((blocks / scale).abs().clamp(1, E2M1[-1]).log2().floor() - 1)
    return ((blocks / step).round() * step).flatten(-2)[..., : values.shape[-1]]


def _in_float32(rounded: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """On a CPU, a few rows at a time: the temporaries then stay in its cache."""
    if not values.is_cpu or values.numel() <= _VALUES_IN_CACHE:
        return rounded(values.float())
    rows, step = values.flatten(0, -2), max(1, _VALUES_IN_CACHE // values.shape[-1])
    result = torch.empty(rows.shape, dtype=torch.float32)
    for start in range(0, len(rows), step):
        result[start : start + step] = rounded(rows[start : start + step].float())
    return result.view(values.shape)


class Rounding:
    """Float types round every module's output. Integer types round weights, and activations to 8 bits.

    The arithmetic is float32 even in a 16-bit reference, whose own rounding would hide the simulated one.
    """

    def __init__(self, precision: str, dither: int = 0, own_blocks: Mapping[nn.Module, int] | None = None) -> None:
        """With `own_blocks` the weights are quantised already. It holds the size of each product's blocks."""
        self.precision, self._dither, self._own_blocks = precision, dither, own_blocks
        self.is_scaled_float = precision in ("fp8", "fp4")
        self._float = _FLOATS.get(precision, torch.bfloat16 if self.is_scaled_float else None)
        self._factor = 1 + _DITHER * math.sin(dither * _GOLDEN_ANGLE)

    def weight(self, values: torch.Tensor, *, is_head: bool = False) -> torch.Tensor:
        if self._own_blocks is not None:
            return values.float()
        if self.precision.isdigit() and self._float is None:
            bits = max(int(self.precision), _FINEST_NEEDED_HEAD_BITS if is_head else 0)
            return _in_float32(partial(round_in_blocks, levels=levels_of(bits) * self._factor), values)
        if self.precision == "fp4" and not is_head:
            return _in_float32(self._to_fp4, values)
        if self.precision == "fp8" and not is_head:
            return _in_float32(self._to_fp8, values)
        return _in_float32(self._to_float, values)  # No dither: published weights mostly fit the type exactly.

    def operand(self, values: torch.Tensor, module: nn.Module, *, is_head: bool = False) -> torch.Tensor:
        if self.precision == "fp8":
            return _in_float32(self._to_fp8, values)
        if self.precision == "fp4":
            return _in_float32(self._to_fp4, values)
        if self._float is not None or self.precision == UNROUNDED:
            return values
        is_k_quant = is_head and int(self.precision) <= _FINEST_NEEDED_HEAD_BITS and not values.shape[-1] % _K_BLOCK
        block = (self._own_blocks or {}).get(module, _K_BLOCK if is_k_quant else BLOCK)
        return (
            _in_float32(partial(round_in_blocks, levels=_LEVELS_OF_8_BITS * self._factor, block=block), values)
            if block
            else values
        )

    def _to_fp8(self, values: torch.Tensor) -> torch.Tensor:
        return round_to_fp8(values * self._factor) / self._factor

    def _to_fp4(self, values: torch.Tensor) -> torch.Tensor:
        return round_to_fp4(values, E2M1[-1] / self._factor)

    def _to_float(self, values: torch.Tensor) -> torch.Tensor:
        if self._float is None:
            return values
        largest = torch.finfo(self._float).max
        return values.clamp(-largest, largest).to(self._float).to(values.dtype)

    def result(self, values: Any) -> Any:
        if type(values) is tuple:
            return tuple(map(self.result, values))
        if self._float is None or not isinstance(values, torch.Tensor) or not values.is_floating_point():
            return values
        return self._to_float(values / self._factor) * self._factor if self._dither else self._to_float(values)

    def _parameter(self, module: nn.Module, parameter: nn.Parameter) -> torch.Tensor:
        """Quantisers leave norms, biases, routers and the small tensors of state-space layers alone."""
        is_its_matrix = parameter is getattr(module, "weight", None)
        if isinstance(module, Conv1D) and is_its_matrix:
            rounded: Change = self._transposed_weight
        elif (type(module) is nn.Linear and is_its_matrix) or is_stack(parameter.shape):
            rounded = self.weight
        else:
            return parameter.float()
        return parameter.then(rounded, torch.float32) if isinstance(parameter, OnDisk) else rounded(parameter)

    def _transposed_weight(self, values: torch.Tensor) -> torch.Tensor:
        return self.weight(values.T).T

    @contextmanager
    def applied_to(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """To the matrix products among them."""
        with ExitStack() as stack:
            for module in (module for module in modules if isinstance(module, nn.Linear)):
                hooks = swap_while_running(
                    module, lambda m, parameter: self._parameter(m, parameter).to(parameter.dtype)
                )
                hooks.append(module.register_forward_pre_hook(lambda m, a: (self.operand(a[0], m).to(a[0].dtype),)))
                hooks.append(module.register_forward_hook(lambda _m, _a, output: self.result(output)))
                for hook in hooks:
                    stack.enter_context(hook)
            yield

    @contextmanager
    def applied(self, architecture: Architecture, layers: Sequence[int]) -> Iterator[None]:
        """To these layers and what lies outside all layers, but the output layer, which the caller computes."""
        embedding, head, own = architecture.embedding, architecture.head, [architecture.layers[n] for n in layers]
        is_tied = head is not None and head.weight is embedding.weight
        hooks: list[Any] = [embedding.register_forward_hook(lambda _m, _a, rows: self.weight(rows, is_head=is_tied))]
        for unit in (*own, *architecture.outside_the_layers):
            hooks += swap_while_running(unit, self._parameter)
        outside = [embedding, *architecture.outside_the_layers, *architecture.rotary_embeddings]
        for module in (*outside, *(module for layer in own for module in layer.modules())):
            if isinstance(module, nn.Linear | Conv1D) or module in architecture.experts:
                hooks.append(
                    module.register_forward_pre_hook(lambda m, a: (*(self.operand(x, m) for x in a[:1]), *a[1:]))
                )
            if gate := getattr(module, "_apply_gate", None):  # Between the two products of each expert.
                rounded = partial(lambda gate, m, values: self.operand(gate(values), m), gate, module)
                hooks.append(patch.dict(vars(module), _apply_gate=rounded))
            hooks.append(module.register_forward_hook(lambda _m, _a, output: self.result(output)))
        if head is not None:  # For a model whose output layer cannot be taken apart.
            hooks.append(head.register_forward_pre_hook(lambda _m, args: (args[0].to(head.weight.dtype),)))
        if self.is_scaled_float or (self._float is None and self.precision != UNROUNDED):
            hooks.append(rough_products())  # Activations of 8 bits or fewer hide their error.
        with ExitStack() as undo:
            for hook in hooks:
                undo.enter_context(hook)
            yield
