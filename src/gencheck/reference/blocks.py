"""Each layer's attention and MLP, and what they would give with a fault."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from gencheck.records.scores import BlockChange, BlockKind, Part
from gencheck.reference.architecture import Architecture
from gencheck.reference.rotary import Span

_NAMES: dict[Part, re.Pattern[str]] = {
    "attention": re.compile("attn|attention|mixer|mamba"),
    "mlp": re.compile("mlp|moe|feed_forward|ffn"),
}
_ROPE = "position_embeddings"


def first_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, tensor: torch.Tensor) -> Any:
    return type(output)((tensor, *output[1:])) if isinstance(output, tuple | list) else tensor


class Blocks:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.modules: dict[tuple[int, Part], nn.Module] = {}
        for number, layer in enumerate(architecture.layers):
            for part, pattern in _NAMES.items():
                for name, child in layer.named_children():
                    if pattern.search(name) and any(True for _ in child.children()):  # A norm has no children.
                        self.modules.setdefault((number, part), child)
        self._with_rope: set[nn.Module] = set()

    @contextmanager
    def noting_calls(self) -> Iterator[None]:
        """For one pass, to learn which blocks are given RoPE's cosines and sines."""

        def note(module: nn.Module, _: Any, named: dict[str, Any]) -> None:
            if isinstance(named.get(_ROPE), tuple):
                self._with_rope.add(module)

        with ExitStack() as hooks:
            for module in self.modules.values():
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            yield

    @property
    def changes(self) -> list[BlockChange]:
        """All that can be tried on this model."""
        return [BlockChange(*place, kind) for place, module in self.modules.items() for kind in self._kinds(module)]

    def _kinds(self, module: nn.Module) -> list[BlockKind]:
        if module not in self._with_rope:
            return ["gain"]
        if not getattr(module, "use_rope", True):
            return ["gain", "rope"]
        can_pair = all(hasattr(module, name) for name in ("q_proj", "k_proj", "head_dim"))
        return ["gain", "no rope", "pairing", "inverse pairing"] if can_pair else ["gain", "no rope"]

    @contextmanager
    def altered(self, spans: Sequence[Span], swapped: tuple[int, int] | None) -> Iterator[None]:
        """Each span of the input gets its own changes, so that several candidates share a pass."""
        by_module: dict[nn.Module, list[tuple[slice, BlockChange]]] = defaultdict(list)
        for span, model_change in spans:
            for change in model_change.blocks:
                by_module[self.modules[change.layer, change.part]].append((span, change))
        with ExitStack() as undo:
            for module, changes in by_module.items():
                undo.enter_context(module.register_forward_hook(partial(_substitute, changes), with_kwargs=True))
            if swapped:
                undo.enter_context(self._swapping(*swapped))
            yield

    def _swapping(self, *numbers: int) -> Any:
        first, second = (self._architecture.layers[number] for number in numbers)
        stack = next(m for m in self._architecture.text_model.modules() if first in m._modules.values())
        other = {first: second, second: first}
        return patch.dict(stack._modules, {name: other.get(layer, layer) for name, layer in stack._modules.items()})


def _substitute(changes: list[tuple[slice, BlockChange]], module: nn.Module, args: Any, named: Any, output: Any) -> Any:
    plain = first_of(output)
    result, outputs = plain.clone(), {"gain": plain}
    for span, change in changes:
        if change.kind not in outputs:
            outputs[change.kind] = other_output(module, change.kind, args, named)
        source = result if change.kind == "gain" else outputs[change.kind]
        result[..., span, :] = change.gain * source[..., span, :]
    return with_first(output, result)


def other_output(attention: Any, kind: BlockKind, args: Any, named: dict[str, Any]) -> torch.Tensor:
    cosines, sines = named[_ROPE]
    with ExitStack() as undo:
        if kind == "no rope":
            named = named | {_ROPE: (torch.ones_like(cosines), torch.zeros_like(sines))}
        elif kind == "rope":
            undo.enter_context(patch.object(attention, "use_rope", True))
        else:
            order = _pairing(attention.head_dim, cosines.shape[-1], is_inverse=kind != "pairing").to(cosines.device)
            for name in ("q", "k"):
                norm = getattr(attention, f"{name}_norm", None)
                last = norm if isinstance(norm, nn.Module) else getattr(attention, f"{name}_proj")
                undo.enter_context(last.register_forward_hook(partial(_reordered, order)))
        return first_of(attention.forward(*args, **named))


def _pairing(head_size: int, rotated: int, *, is_inverse: bool) -> torch.Tensor:
    """RoPE turns neighbours together where the model means the two halves of a head, or the reverse."""
    order = torch.arange(rotated).view((2, -1) if is_inverse else (-1, 2)).T.flatten()
    return torch.cat([order, torch.arange(rotated, head_size)])


def _reordered(order: torch.Tensor, _module: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
    return output.unflatten(-1, (-1, len(order)))[..., order].flatten(-2)
