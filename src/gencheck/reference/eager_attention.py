"""Attention with sinks or a soft cap has no fused kernel, and holds a score for each head and each pair of tokens."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.checkpoint import checkpoint

from gencheck.reference.architecture import Architecture

_FUNCTION = "eager_attention_forward"
_QUERIES_AT_ONCE = 256


def attending_in_blocks(architecture: Architecture) -> AbstractContextManager[Any]:
    """The model's own function takes a block of queries at a time, with only the keys that they can see."""
    source = sys.modules[type(architecture.text_model).__module__]
    if not (architecture.has_eager_attention and hasattr(source, _FUNCTION)):
        return nullcontext()
    return patch.object(source, _FUNCTION, partial(_in_blocks, getattr(source, _FUNCTION)))


def _in_blocks(
    attend: Callable[..., Any],
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *more: Any,
    **options: Any,
) -> Any:
    pairs, parts = (query.shape[2], key.shape[2]), []
    has_a_bias = any(getattr(each, "ndim", 0) > 2 for each in options.values())
    if pairs[0] <= _QUERIES_AT_ONCE or has_a_bias or getattr(attention_mask, "shape", ())[2:] != pairs:
        return attend(module, query, key, value, attention_mask, *more, **options)

    def block(*tensors: torch.Tensor) -> Any:
        return attend(module, *tensors, *more, **options)[0]

    for queries, mask in zip(*(each.split(_QUERIES_AT_ONCE, 2) for each in (query, attention_mask)), strict=True):
        visible = (mask.amax((0, 1, 2)) > torch.finfo(mask.dtype).min).nonzero()
        seen = slice(int(visible[0]), int(visible[-1]) + 1)
        tensors = queries, key[:, :, seen], value[:, :, seen], mask[..., seen]
        parts.append(checkpoint(block, *tensors, use_reentrant=False) if torch.is_grad_enabled() else block(*tensors))
    return torch.cat(parts, dim=1), None
