"""Many replays in one pass with no padding: a tree of tokens, in which a shared prefix is computed once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from gencheck.records.scores import ModelChange
from gencheck.reference.kv_cache import from_the_cache

_ATTENTION = "gencheck_packed"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


@dataclass
class Branch:
    """The tokens that one sequence added to the pack."""

    own: slice
    path: list[int]
    """The slots of the whole sequence."""
    model_change: ModelChange
    _views: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def view(self, window: int, device: torch.device) -> tuple[Any, Any]:
        """The slots that its tokens can see, and the mask over them. The same for every layer."""
        if window not in self._views:
            length, added = len(self.path), self.own.stop - self.own.start
            if added == length and not 0 < window < length:
                self._views[window] = self.own, None
            else:
                earlier = length - added
                visible = torch.ones(added, length, dtype=torch.bool).tril_(earlier)
                visible.triu_(earlier + 1 - (window or length))
                self._views[window] = torch.tensor(self.path, device=device), visible.to(device)
        return self._views[window]


class Pack:
    def __init__(self, *, shares_prefixes: bool = True) -> None:
        self._shares_prefixes = shares_prefixes
        self.paths: list[list[int]] = []
        """For each sequence, the slot of each token."""
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.branches: list[Branch] = []
        self._children: dict[tuple[object, int], int] = {}

    def _shared(self, sequence: tuple[int, ...], model_change: ModelChange) -> list[int]:
        path: list[int] = []
        for token in sequence if self._shares_prefixes else ():
            if (slot := self._children.get((path[-1] if path else model_change, token))) is None:
                break
            path.append(slot)
        return path

    def has_room(self, sequence: tuple[int, ...], model_change: ModelChange, limit: int) -> bool:
        """A long prefix is worth going over the limit."""
        shared, size = len(self._shared(sequence, model_change)), len(self.tokens)
        return size + len(sequence) - shared <= limit or (shared > limit / 4 and size < len(sequence) + limit)

    def add(self, sequence: tuple[int, ...], model_change: ModelChange) -> None:
        path, start = self._shared(sequence, model_change), len(self.tokens)
        for position in range(len(path), len(sequence)):
            self._children[path[-1] if path else model_change, sequence[position]] = len(self.tokens)
            path.append(len(self.tokens))
            self.tokens.append(sequence[position])
            self.positions.append(position)
        if len(self.tokens) > start:
            self.branches.append(Branch(slice(start, len(self.tokens)), path, model_change))
        self.paths.append(path)


_current: ContextVar[Pack] = ContextVar("pack")


@contextmanager
def attending_within(pack: Pack, config: Any) -> Iterator[None]:
    plain, token = config._attn_implementation, _current.set(pack)
    config._attn_implementation = _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = plain
        _current.reset(token)


def _attend(_module: Any, query: Any, key: Any, value: Any, own_mask: Any = None, **options: Any) -> tuple[Any, None]:
    # transformers makes no mask for this attention. One that comes is the model's own, as for sparse attention.
    if own_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("this attention needs the plain pass")
    branches, parts = _current.get().branches, []
    # Splitting, unlike slicing, has a gradient that costs no more than the tensor.
    own = (each.split([b.own.stop - b.own.start for b in branches], dim=2) for each in (query, key, value))
    for branch, queries, keys, values in zip(branches, *own, strict=True):
        change, window = branch.model_change, branch.model_change.window
        slots, mask = branch.view((options.get("sliding_window") or 0) if window is None else window, query.device)
        if len(branch.path) > queries.shape[2]:
            keys, values = key[:, :, slots], value[:, :, slots]
        attended = scaled_dot_product_attention(
            queries,
            from_the_cache(keys, change.keys, are_keys=True),
            from_the_cache(values, change.values, are_keys=False),
            attn_mask=mask,
            is_causal=mask is None,
            scale=options.get("scaling"),
            enable_gqa=query.shape[1] != key.shape[1],
        )
        parts.append(attended.transpose(1, 2))
    return torch.cat(parts, dim=1), None


AttentionInterface.register(_ATTENTION, _attend)
