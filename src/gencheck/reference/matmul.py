"""Float32 matrix products: the fastest that this torch has on a CPU, and without TF32 on a GPU."""

import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

_TIMED_SIZE = 512
_FEWEST_ROWS = 32  # Below this the product is bound by memory, and oneDNN's set-up costs more than it gains.


@cache
def _operations_a_second(product: Callable[..., torch.Tensor], _threads: int = 0) -> float:
    rows = torch.ones(_TIMED_SIZE, _TIMED_SIZE)
    try:
        return 2 * _TIMED_SIZE**3 / min(timeit.repeat(partial(product, rows, rows), number=1, repeat=8))
    except (AttributeError, RuntimeError):  # This torch lacks it.
        return 0.0


def operations_a_second() -> float:
    return max(_operations_a_second(each, torch.get_num_threads()) for each in (_product, nn.functional.linear))


def _is_onednn_faster() -> bool:
    """Than torch's default BLAS. Which one is depends on the processor, by up to twice."""
    return _operations_a_second(_product) > _operations_a_second(nn.functional.linear)


def _product(rows: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    """With a gradient for the rows alone."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        context.weight = weight
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _product(gradient.contiguous(), context.weight.T), None, None


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    suits = rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and rows.shape[:-1].numel() >= _FEWEST_ROWS
    if suits and _is_onednn_faster():
        return _Product.apply(rows, weight, bias) if rows.requires_grad else _product(rows, weight, bias)
    return nn.functional.linear(rows, weight, bias)


def use_fastest_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = partial(lambda layer, rows: linear(rows, layer.weight, layer.bias), module)


@contextmanager
def tf32(*, on: bool) -> Iterator[None]:
    """TF32 has float16's precision. An engine in this process may have turned it on, and gets it back."""
    backends = torch.backends
    is_new = hasattr(backends.cudnn, "conv")  # From torch 2.9 on.
    switches = backends.cuda.matmul, backends.cudnn.conv if is_new else backends.cudnn
    name, wanted = ("fp32_precision", "tf32" if on else "ieee") if is_new else ("allow_tf32", on)
    before = [getattr(switch, name) for switch in switches]
    try:
        for switch in switches:
            setattr(switch, name, wanted)
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            setattr(switch, name, value)


@contextmanager
def half_the_threads() -> Iterator[None]:
    """While an engine on this machine generates. Two thread pools that both spin on every core slow down tenfold."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
