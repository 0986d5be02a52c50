"""How a function of the logits would move with a change to each block: one backward pass for all of them.

The pass goes back a layer at a time and runs each again. So it holds one layer's activations, and weights may stream.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from gencheck.records.scores import BlockChange
from gencheck.reference.blocks import Blocks, first_of, other_output, with_first


def slopes_by_token(
    layers: Sequence[nn.Module],
    blocks: Blocks,
    changes: Sequence[BlockChange],
    forward: Callable[[], Sequence[torch.Tensor]],
) -> torch.Tensor:
    """[function, change, token]. `forward` runs the model and gives the functions' values.

    The slope of a gain is for one unit of it, and that of another kind for the whole change.
    """
    calls: list[tuple[nn.Module, Any, Any]] = []
    last: list[torch.Tensor] = []

    def note(layer: nn.Module, args: Any, named: Any, output: Any) -> Any:
        calls.append((layer, args, named))
        if len(calls) == len(layers):
            last.append(first_of(output).detach().requires_grad_())
        return with_first(output, last[0]) if last else None

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        values = forward()
    gradients = [torch.autograd.grad(value, last, retain_graph=True)[0] for value in values]
    slopes = torch.zeros(len(values), len(changes), last[0].shape[-2], device=last[0].device)
    for layer, (hidden, *args), named in reversed(calls):
        own = {place: change for place, change in enumerate(changes) if layers[change.layer] is layer}
        outputs: dict[int, torch.Tensor] = {}
        shifts: dict[int, torch.Tensor] = {}
        with ExitStack() as hooks:
            for place, change in own.items():
                module, keep = blocks.modules[change.layer, change.part], partial(_keep, change, place, outputs, shifts)
                hooks.enter_context(module.register_forward_hook(keep, with_kwargs=True))
            result = first_of(layer(start := hidden.detach().requires_grad_(), *args, **named))
        for row, gradient in enumerate(gradients):
            gradients[row], *inner = torch.autograd.grad(
                result, [start, *outputs.values()], gradient, retain_graph=True
            )
            for place, at_the_block in zip(outputs, inner, strict=True):
                slopes[row, place] = (at_the_block.float() * shifts[place]).sum(-1).flatten()
        del result
    return slopes


def _keep(
    change: BlockChange,
    place: int,
    outputs: dict[int, torch.Tensor],
    shifts: dict[int, torch.Tensor],
    module: nn.Module,
    args: Any,
    named: Any,
    output: Any,
) -> Any:
    outputs[place] = plain = first_of(output)
    with torch.no_grad():
        shifts[place] = (
            plain.detach() if change.kind == "gain" else other_output(module, change.kind, args, named) - plain
        )
    return with_first(output, plain.clone())  # The layer may add to it in place.
