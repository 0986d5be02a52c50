"""A mixture of experts on a CPU: one product for each expert, with no copy of every token for each of its experts."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from gencheck.reference.architecture import Architecture
from gencheck.reference.matmul import linear

_PLAIN = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}


def use_one_product_for_each_expert(architecture: Architecture) -> None:
    for experts in architecture.experts:
        if all(getattr(experts, name, None) is value for name, value in _PLAIN.items()) and experts.down_proj.is_cpu:
            experts.forward = partial(_first_call, experts)


def _first_call(experts: Any, *args: Any, **named: Any) -> torch.Tensor:
    """The model's own code stays unless the products give the same."""
    del experts.forward
    plain = experts.forward(*args, **named)
    with suppress(Exception):
        tolerance = 100 * torch.finfo(plain.dtype).eps * plain.norm()
        if (_forward(experts, *args, **named) - plain).norm() <= min(tolerance, plain.norm() / 20):
            experts.forward = partial(_forward, experts)
    return plain


def _forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    choices, result = top_k_index.flatten(), torch.zeros_like(hidden_states)
    places, counts = choices.argsort(), choices.bincount().tolist()
    tokens, weights = (each.split(counts) for each in (places // top_k_index.shape[1], top_k_weights.flatten()[places]))
    # One copy for all experts, where there is a gradient: that of each expert's own would be as large as all tokens.
    copies = hidden_states[torch.cat(tokens)].split(counts) if hidden_states.requires_grad else None
    for number in (number for number, count in enumerate(counts) if count):
        rows = copies[number] if copies else hidden_states.index_select(0, tokens[number])
        inner = experts._apply_gate(linear(rows, experts.gate_up_proj[number]))
        result.index_add_(0, tokens[number], linear(inner * weights[number][:, None], experts.down_proj[number]))
    return result
