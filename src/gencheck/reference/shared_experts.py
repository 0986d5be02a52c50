"""One call of a layer's streamed experts for many small passes, each of which would read nearly all of them anew.

Each pass runs the layer twice: up to the experts, and then whole, with their output ready.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.functional import pad

_Call = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""For each token: its state, its experts, and their weights."""


class _AtTheExperts(Exception):
    pass


def answered_together(
    experts: nn.Module, passes: Sequence[Callable[[], Any]]
) -> Iterator[AbstractContextManager[Any]] | None:
    """For each pass, the context in which the experts answer it at once. None if they take other arguments."""
    calls: list[_Call] = []

    def note(hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> None:
        calls.append((hidden_states, top_k_index, top_k_weights))
        raise _AtTheExperts

    with patch.dict(vars(experts), forward=note):
        for run in passes:
            with suppress(Exception):  # One that fails here fails again, and is dealt with then.
                run()
    is_by_token = all(states.ndim == 2 and own.shape == weights.shape for states, own, weights in calls)
    if len(calls) != len(passes) or not is_by_token:
        return None
    states, choices, weights = zip(*calls, strict=True)
    most = max(each.shape[1] for each in choices)
    widened = (torch.cat([pad(each, (0, most - each.shape[1])) for each in part]) for part in (choices, weights))
    outputs = experts.forward(torch.cat(states), *widened).split([len(each) for each in states])
    return (patch.dict(vars(experts), forward=partial(lambda own, *_, **__: own, output)) for output in outputs)
