"""Matrix products: the fastest that this torch has on a CPU, and without TF32 on a GPU."""

import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_TIMED_SIZE = 512
_FEWEST_ROWS = 32  # Below this the product is bound by memory, and oneDNN's set-up costs more than it gains.
_GAIN_WORTH_BFLOAT16 = 1.3  # Only a processor with instructions for it gains anything.
_is_rough = ContextVar("is_rough", default=False)
Product = Callable[..., torch.Tensor]


@cache
def _operations_a_second(product: Product, _threads: int = 0) -> float:
    rows = torch.ones(_TIMED_SIZE, _TIMED_SIZE)
    try:
        return 2 * _TIMED_SIZE**3 / min(timeit.repeat(partial(product, rows, rows), number=1, repeat=8))
    except (AttributeError, RuntimeError):  # This torch lacks it.
        return 0.0


def _onednn(rows: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _in_bfloat16(rows: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    result = _onednn(rows.bfloat16(), weight.bfloat16()).float()
    return result if bias is None else result.add_(bias)


def _fastest(*, is_rough: bool) -> Product:
    """Which one it is depends on the processor, by twice and more."""
    exact = max(nn.functional.linear, _onednn, key=_operations_a_second)
    is_worth_it = is_rough and _operations_a_second(_in_bfloat16) > _GAIN_WORTH_BFLOAT16 * _operations_a_second(exact)
    return _in_bfloat16 if is_worth_it else exact


def operations_a_second(*, is_rough: bool = False) -> float:
    return _operations_a_second(_fastest(is_rough=is_rough), torch.get_num_threads())


@contextmanager
def rough_products() -> Iterator[None]:
    """They may err by a third of a percent, as they do in bfloat16."""
    token = _is_rough.set(True)
    try:
        yield
    finally:
        _is_rough.reset(token)


class _WithGradient(torch.autograd.Function):
    """For the rows alone."""

    @staticmethod
    def forward(context: Any, product: Product, rows: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        context.product, context.weight = product, weight
        return product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return None, context.product(gradient.contiguous(), context.weight.T), None, None


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    suits = rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and rows.shape[:-1].numel() >= _FEWEST_ROWS
    if not suits or (product := _fastest(is_rough=_is_rough.get())) is nn.functional.linear:
        return nn.functional.linear(rows, weight, bias)
    return _WithGradient.apply(product, rows, weight, bias) if rows.requires_grad else product(rows, weight, bias)


def use_fastest_products(model: nn.Module) -> None:
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Linear:
            module.forward = partial(lambda layer, rows: linear(rows, layer.weight, layer.bias), module)
        elif type(module) is Conv1D:
            module.forward = partial(lambda layer, rows: linear(rows, layer.weight.t(), layer.bias), module)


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
