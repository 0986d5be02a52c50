"""The parts of each layer, and what they would give with a fault."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gencheck.records.scores import BlockChange, BlockKind, Part
from gencheck.reference.architecture import Architecture
from gencheck.reference.rotary import Span

_NAMES: dict[Part, re.Pattern[str]] = {
    "recurrent": re.compile("mixer|mamba|linear_attn"),
    "convolution": re.compile("conv"),
    "attention": re.compile("attn|attention"),
    "mlp": re.compile("mlp|moe|feed_forward|ffn"),
}
_ROUTERS, _ROUTERS_BIAS = ("router", "gate"), "e_score_correction_bias"
_GROUPS = ("n_groups", "num_k_heads")  # Of a recurrent block, whose heads share them.
ROPE = "position_embeddings"
_Changes = list[tuple[slice, BlockChange]]


def first_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, tensor: torch.Tensor) -> Any:
    return type(output)((tensor, *output[1:])) if isinstance(output, tuple | list) else tensor


def _parts_of(layer: nn.Module) -> Iterator[tuple[Part, nn.Module]]:
    for name, child in layer.named_children():
        part = next((part for part, pattern in _NAMES.items() if pattern.search(name)), None)
        if part and any(True for _ in child.children()):  # A norm has no children.
            yield "attention" if hasattr(child, "q_proj") else part, child
    for module in layer.modules():
        children = dict(module.named_children())
        yield from (("router", children[name]) for name in _ROUTERS if name in children and "experts" in children)


class Blocks:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.modules: dict[tuple[int, Part], nn.Module] = {}
        for number, layer in enumerate(architecture.layers):
            for part, module in _parts_of(layer):
                self.modules.setdefault((number, part), module)
                if part == "recurrent" and hasattr(module, "chunk_size"):
                    module.register_forward_pre_hook(_fit_the_chunks, with_kwargs=True)
        self._rotated: dict[nn.Module, int] = {}
        self._given_a_bias: set[nn.Module] = set()

    @contextmanager
    def noting_calls(self) -> Iterator[None]:
        """For one pass, to learn which blocks are given RoPE's cosines and sines, and which routers a bias."""

        def note(module: nn.Module, args: Any, named: dict[str, Any]) -> None:
            if isinstance(named.get(ROPE), tuple):
                self._rotated[module] = named[ROPE][0].shape[-1]
            elif any(isinstance(each, torch.Tensor) for each in args[1:]):
                self._given_a_bias.add(module)

        with ExitStack() as hooks:
            for module in self.modules.values():
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            yield

    @property
    def changes(self) -> list[BlockChange]:
        """All that can be tried on this model."""
        return [BlockChange(*place, kind) for place in self.modules for kind in self._kinds(*place)]

    def _kinds(self, layer: int, part: Part) -> Iterator[BlockKind]:
        module = self.modules[layer, part]
        yield "gain"
        if part == "router":
            has_a_bias = bool(_holders_of_a_bias(module)) or module in self._given_a_bias
            if has_a_bias:
                yield "no bias"
            if not isinstance(module, nn.Linear):  # Or else the block around it does the scoring.
                yield "scoring"
                if has_a_bias:
                    yield "biased weights"
        elif module not in self._rotated:
            if any(getattr(module, name, 1) > 1 for name in _GROUPS):
                yield "groups"
        elif not getattr(module, "use_rope", True):
            yield "rope"
        else:
            yield from ("sharpness", "no rope")
            if all(hasattr(module, name) for name in ("q_proj", "k_proj", "head_dim")):
                yield from ("pairing", "inverse pairing")
                if self._rotated[module] != module.head_dim:
                    yield "whole head pairing"

    @contextmanager
    def altered(self, spans: Sequence[Span], layers: Sequence[int]) -> Iterator[None]:
        """Each span of the input gets its own changes, so that several candidates share a pack."""
        by_module: dict[nn.Module, _Changes] = defaultdict(list)
        for span, model_change in spans:
            for change in model_change.blocks:
                if change.layer in layers:
                    by_module[self.modules[change.layer, change.part]].append((span, change))
        with ExitStack() as undo:
            for module, changes in by_module.items():
                undo.enter_context(module.register_forward_pre_hook(partial(_other_input, changes), with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(_other_output, changes), with_kwargs=True))
            yield

    def swapping(self, numbers: tuple[int, int] | None) -> AbstractContextManager[Any]:
        if not numbers:
            return nullcontext()
        first, second = (self._architecture.layers[number] for number in numbers)
        stack = next(m for m in self._architecture.text_model.modules() if first in m._modules.values())
        other = {first: second, second: first}
        return patch.dict(stack._modules, {name: other.get(layer, layer) for name, layer in stack._modules.items()})


def _holders_of_a_bias(router: nn.Module) -> list[dict[str, Any]]:
    holders = (holder for module in router.modules() for holder in (module._buffers, module._parameters))
    return [holder for holder in holders if _ROUTERS_BIAS in holder]


def _fit_the_chunks(module: Any, args: Any, named: dict[str, Any]) -> None:
    """A scan gives the same with any size. Its cost is quadratic both in a chunk and in their number."""
    module.chunk_size = 2 * math.isqrt((args[0] if args else named["hidden_states"]).shape[-2]) + 16


def _times(tensor: torch.Tensor, span: slice, gain: float, shift: float = 0.0) -> torch.Tensor:
    tensor = tensor.clone()
    tensor[..., span, :] = gain * tensor[..., span, :] + shift
    return tensor


def _other_input(changes: _Changes, _module: nn.Module, args: Any, named: dict[str, Any]) -> Any:
    for span, change in changes:
        if change.part == "router":
            args = (_times(args[0], span, change.gain), *args[1:])
        elif change.kind in ("sharpness", "no rope"):  # Queries and keys both pass through the cosines and sines.
            (cosines, sines), is_off = named[ROPE], change.kind == "no rope"
            gain = 0.0 if is_off else change.gain**0.5
            named = named | {ROPE: (_times(cosines, span, gain, is_off), _times(sines, span, gain))}
    return args, named


def _other_output(changes: _Changes, module: nn.Module, args: Any, named: Any, output: Any) -> Any:
    reruns = [(span, change) for span, change in changes if change.kind not in ("gain", "sharpness", "no rope")]
    others: dict[tuple[BlockKind, ...], Any] = {}
    for span, change in reruns:
        kinds = tuple(each.kind for its_span, each in reruns if its_span == span)
        if kinds not in others:
            with ExitStack() as undo:
                given = args
                for kind in kinds:
                    given = _alter(undo, module, kind, given, named)
                others[kinds] = module.forward(*given, **named)
        other = others[kinds]
        # An attention's further outputs are not used, and a router's are.
        for ours, theirs in zip(output, other, strict=True) if change.part == "router" else [(output, other)]:
            first_of(ours)[..., span, :] = first_of(theirs)[..., span, :]
    for span, change in changes:
        if change.kind == "gain" and change.part != "router":
            output = with_first(output, _times(first_of(output), span, change.gain))
    return output


def _alter(undo: ExitStack, module: Any, kind: BlockKind, args: Any, named: dict[str, Any]) -> Any:
    """Makes the module run otherwise until `undo` ends, and gives the arguments to call it with."""
    if kind == "no bias":
        args = args[0], *(0 * given for given in args[1:])
        for holder in _holders_of_a_bias(module):
            undo.enter_context(patch.dict(holder, {_ROUTERS_BIAS: 0 * holder[_ROUTERS_BIAS]}))
    elif kind == "scoring":
        undo.enter_context(_OtherScoring())
    elif kind == "biased weights":
        undo.enter_context(_BiasedWeights())
    elif kind == "groups":
        undo.enter_context(_GroupsInTurn())
    elif kind == "rope":
        undo.enter_context(patch.object(module, "use_rope", True))
    else:
        cosines = named[ROPE][0]
        order = _pairing(module.head_dim, cosines.shape[-1], kind).to(cosines.device)
        for name in ("q", "k"):
            norm = getattr(module, f"{name}_norm", None)
            last = norm if isinstance(norm, nn.Module) else getattr(module, f"{name}_proj")
            undo.enter_context(last.register_forward_hook(partial(_reordered, order)))
    return args


class _GroupsInTurn(TorchFunctionMode):
    """Heads take the groups in turn, where the model gives each group to a run of heads."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), named: Any = None) -> Any:
        if function is torch.Tensor.repeat_interleave and "dim" in (named or {}):
            return torch.cat([args[0]] * args[1], named["dim"])
        return function(*args, **named or {})


class _OtherScoring(TorchFunctionMode):
    """A softmax for a sigmoid, and the reverse."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), named: Any = None) -> Any:
        if function.__name__ == "softmax":
            return args[0].sigmoid()
        return args[0].softmax(-1) if function.__name__ == "sigmoid" else function(*args, **named or {})


class _BiasedWeights(TorchFunctionMode):
    """The bias goes into the experts' weights, where the model has it only choose them."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), named: Any = None) -> Any:
        if function.__name__ == "gather":
            args = self._sums.get(args[0], args[0]), *args[1:]
        result = function(*args, **named or {})
        if function.__name__ == "add":
            self._sums[args[0]] = result
        return result


def _pairing(head_size: int, rotated: int, kind: BlockKind) -> torch.Tensor:
    """RoPE turns neighbours together where the model means the two halves of what it rotates, or the reverse.

    Where it covers a part of the head, it may also take its pairs from the two halves of the whole head.
    """
    if kind == "whole head pairing":
        halves = torch.arange(head_size).view(2, -1)
        return torch.cat([halves[:, : rotated // 2].flatten(), halves[:, rotated // 2 :].flatten()])
    order = torch.arange(rotated).view((-1, 2) if kind == "pairing" else (2, -1)).T.flatten()
    return torch.cat([order, torch.arange(rotated, head_size)])


def _reordered(order: torch.Tensor, _module: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
    return output.unflatten(-1, (-1, len(order)))[..., order].flatten(-2)
