"""A mixture of experts on a CPU: one product for each expert, with no copy of every token for each of its experts."""

from functools import partial
from typing import Any

import torch

from gencheck.reference.architecture import Architecture
from gencheck.reference.matmul import linear

_PLAIN = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}


def use_one_product_for_each_expert(architecture: Architecture, *, on: bool) -> None:
    for experts in architecture.experts:
        if (
            all(getattr(experts, name, None) is value for name, value in _PLAIN.items())
            and not experts.down_proj.is_meta
        ):
            vars(experts).pop("forward", None)
            if on:
                experts.forward = partial(_forward, experts)


def _forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    result, choices, weights = torch.zeros_like(hidden_states), top_k_index.flatten(), top_k_weights.flatten()
    by_expert = choices.argsort().split(choices.bincount().tolist())
    for number, places in enumerate(by_expert):
        if len(places):
            tokens = places // top_k_index.shape[1]
            inner = experts._apply_gate(linear(hidden_states.index_select(0, tokens), experts.gate_up_proj[number]))
            result.index_add_(0, tokens, linear(inner.mul_(weights[places, None]), experts.down_proj[number]))
    return result
