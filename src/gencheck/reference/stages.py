"""A model's forward pass taken apart, so that its layers can be called one by one.

The model runs with a stand-in for each layer, which notes its arguments and gives NaN. So a model that uses a layer's
output in any other way than to hand it to the next gives NaN, and not wrong numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn


class Call(NamedTuple):
    """A layer's arguments, all but the hidden states."""

    args: tuple[Any, ...]
    named: dict[str, Any]


class _PastTheLayers(Exception):
    pass


class Stages(NamedTuple):
    layers: Sequence[nn.Module]
    outputs: int
    """The length of the tuple that a layer returns. 0 for a bare tensor."""

    def before(self, forward: Callable[[], Any]) -> tuple[torch.Tensor, list[Call]]:
        """The first layer's input, and the calls of all of them."""
        calls: list[Call] = []
        flowing: list[torch.Tensor] = []

        def note(number: int, hidden: torch.Tensor, *args: Any, **named: Any) -> torch.Tensor:
            if number != len(calls) or (flowing and hidden is not flowing[-1]):
                raise NotImplementedError("the layers are no plain chain")
            calls.append(Call(args, named))
            flowing.extend((hidden, _unknown(hidden)))
            if len(calls) == len(self.layers):
                raise _PastTheLayers
            return flowing[-1]

        try:
            with self._standing_in(note):
                forward()
        except _PastTheLayers:
            return flowing[0], calls
        raise NotImplementedError("the model does not call all its layers")

    def after(self, forward: Callable[[], Any], last_output: torch.Tensor) -> Any:
        def give(number: int, hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return last_output if number == len(self.layers) - 1 else _unknown(hidden)

        with self._standing_in(give):
            return forward()

    @contextmanager
    def _standing_in(self, function: Callable[..., torch.Tensor]) -> Iterator[None]:
        def forward(*args: Any, **named: Any) -> Any:
            hidden = function(*args, **named)
            return (hidden, *[_unknown(hidden)] * (self.outputs - 1)) if self.outputs else hidden

        with ExitStack() as undo:
            for number, layer in enumerate(self.layers):  # Without its hooks, which would count it as run.
                bare = {"forward": partial(forward, number), "_forward_pre_hooks": {}, "_forward_hooks": {}}
                undo.enter_context(patch.dict(vars(layer), bare))
            yield


def _unknown(like: torch.Tensor) -> torch.Tensor:
    return like.new_full((), torch.nan).expand(like.shape)


def stages_of(layers: Sequence[nn.Module], forward: Callable[[], Any]) -> Stages | None:
    for stages in (Stages(tuple(layers), outputs) for outputs in range(4)):
        try:
            stages.after(forward, stages.before(forward)[0])
        except Exception:  # The model takes its layers' output in another form.
            continue
        return stages
    return None
