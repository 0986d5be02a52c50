"""Simulates a lower precision on the fly, with no second copy of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

BLOCK = 32
_FLOATS = {"32": torch.float16, "fp16": torch.float16, "bf16": torch.bfloat16}  # TF32 has float16's mantissa.
_FINEST_NEEDED_HEAD_BITS = 6  # Converters keep the output layer at least this fine.


def round_in_blocks(values: torch.Tensor, bits: int) -> torch.Tensor:
    width = values.shape[-1]
    blocks = (pad(values, (0, -width % BLOCK)) if width % BLOCK else values).unflatten(-1, (-1, BLOCK))
    # Half a level off the usual grids, so that weights that were already quantised still move.
    step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / (2 ** (bits - 1) - 0.5)
    return (blocks / step).round_().mul_(step).flatten(-2)[..., :width]


def _round_to_fp8(values: torch.Tensor) -> torch.Tensor:
    mantissa, exponent = torch.frexp(values.float())
    return torch.ldexp((mantissa * 16).round() / 16, exponent).to(values.dtype)


class Rounding:
    """Float types round every module's output. Integer types round weights, and activations to 8 bits."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self._float = _FLOATS.get(precision, torch.bfloat16 if precision == "fp8" else None)

    def weight(self, values: torch.Tensor, *, is_head: bool = False) -> torch.Tensor:
        if self.precision.isdigit() and self._float is None:
            return round_in_blocks(values, max(int(self.precision), _FINEST_NEEDED_HEAD_BITS if is_head else 0))
        return _round_to_fp8(values) if self.precision == "fp8" and not is_head else self.result(values)

    def operand(self, values: torch.Tensor) -> torch.Tensor:
        if self.precision == "fp8":
            return _round_to_fp8(values)
        return round_in_blocks(values, 8) if self._float is None else values

    def result(self, values: Any) -> Any:
        if isinstance(values, tuple):
            return tuple(map(self.result, values))
        if self._float is None or not isinstance(values, torch.Tensor) or not values.is_floating_point():
            return values
        largest = torch.finfo(self._float).max
        return values.clamp(-largest, largest).to(self._float).to(values.dtype)

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """To everything but the output layer, which the caller computes."""
        hooks = []
        exact: dict[nn.Module, dict[str, Any]] = {}
        head = model.get_output_embeddings()
        is_tied = head is not None and head.weight is model.get_input_embeddings().weight

        def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            exact[module] = {name: p for name, p in module._parameters.items() if p is not None and p.ndim > 1}
            for name, matrix in exact[module].items():
                stored_transposed = type(module).__name__ == "Conv1D"
                module._parameters[name] = self.weight(matrix.T).T if stored_transposed else self.weight(matrix)
            return (self.operand(args[0]), *args[1:]) if args and args[0].is_floating_point() else args

        def restore(module: nn.Module, *_: Any) -> None:
            module._parameters.update(exact.pop(module, {}))

        for module in model.modules():
            if module is head:
                continue
            if isinstance(module, nn.Embedding):
                if module is model.get_input_embeddings():
                    hooks.append(module.register_forward_hook(lambda _m, _a, rows: self.weight(rows, is_head=is_tied)))
            elif any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
                hooks.append(module.register_forward_pre_hook(before))
                hooks.append(module.register_forward_hook(restore, prepend=True, always_call=True))
            hooks.append(module.register_forward_hook(lambda _m, _a, output: self.result(output)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
