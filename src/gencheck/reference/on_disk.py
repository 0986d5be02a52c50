"""A tensor that stays in its file until an operation needs its values, and then reads only those."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils._pytree import tree_map_only

from gencheck.reference.architecture import is_stack

_ATEN = torch.ops.aten
Change = Callable[[torch.Tensor], torch.Tensor]


class Reader(Protocol):
    def held(self, name: str, expert: int | None) -> torch.Tensor:
        """Its memory is used again for the next layer."""

    def read(self, name: str, rows: slice) -> torch.Tensor: ...

    def rows_of(self, name: str, ids: torch.Tensor) -> torch.Tensor: ...


class Source(NamedTuple):
    reader: Reader
    name: str
    expert: int | None = None
    changes: tuple[Change, ...] = ()


class OnDisk(torch.Tensor):
    """A backward pass keeps this in place of the values, so it too holds no more than the reader does."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _is_param = True
    _source: Source

    def __new__(cls, source: Source, shape: torch.Size, dtype: torch.dtype, device: Any) -> "OnDisk":
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made._source = source
        return made

    def __repr__(self) -> str:
        return f"OnDisk({self._source.name})"

    def then(self, change: Change, dtype: torch.dtype, shape: torch.Size | None = None) -> "OnDisk":
        """With a change that is made to each matrix as it is read."""
        source = self._source._replace(changes=(*self._source.changes, change))
        return OnDisk(source, shape or self.shape, dtype, self.device)

    def _values(self) -> torch.Tensor:
        values = self._source.reader.held(self._source.name, self._source.expert)
        for change in self._source.changes:
            values = change(values)
        return values

    def _part(self, operation: Any, *args: Any) -> torch.Tensor | None:
        """The result of an operation that needs few of the values, or none."""
        source = self._source
        if operation in (_ATEN.detach.default, _ATEN.alias.default):
            return OnDisk(source, self.shape, self.dtype, self.device)
        if operation is _ATEN.t.default:
            return self.then(torch.t, self.dtype, self.shape[::-1])
        if operation is _ATEN.select.int and args[0] == 0 and is_stack(self.shape) and source.expert is None:
            return OnDisk(source._replace(expert=args[1] % len(self)), self.shape[1:], self.dtype, self.device)
        if source.changes or source.expert is not None:
            return None
        if operation is _ATEN.embedding.default:
            return source.reader.rows_of(source.name, args[0])
        if operation is _ATEN.select.int and args[0] == 0:
            return source.reader.read(source.name, slice(row := args[1] % len(self), row + 1))[0]
        if operation is _ATEN.slice.Tensor and len(args) == 3 and args[0] == 0:
            return source.reader.read(source.name, slice(*slice(*args[1:]).indices(len(self))[:2]))
        return None

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), named: Any = None) -> Any:
        if isinstance(args[0], cls) and (part := args[0]._part(operation, *args[1:])) is not None:
            return part
        args, named = tree_map_only(cls, cls._values, (args, named or {}))
        result = operation(*args, **named)
        return tree_map_only(torch.Tensor, torch.clone, result) if operation.is_view else result
