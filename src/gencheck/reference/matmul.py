"""The fastest float32 matrix product that this torch has on a CPU."""

from functools import cache, partial
from typing import Any

import torch
from torch import nn

_FEWEST_ROWS = 16  # Below this the product is bound by memory, and oneDNN's set-up costs more than it gains.


@cache
def _has_onednn() -> bool:
    try:
        ones = torch.ones(_FEWEST_ROWS, 4)
        return bool(torch.equal(torch.ops.mkldnn._linear_pointwise(ones, ones, None, "none", [], ""), ones @ ones.T))
    except (AttributeError, RuntimeError):
        return False


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """torch's default BLAS runs well below oneDNN's rate on processors that are not Intel's."""
    suits = rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and rows.shape[:-1].numel() >= _FEWEST_ROWS
    if suits and _has_onednn():
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def use_fastest_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = partial(lambda layer, rows: linear(rows, layer.weight, layer.bias), module)
