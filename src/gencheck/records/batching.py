"""Batches that are bounded in number and in bytes, since one reply with images can weigh as much as a thousand."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


Item = TypeVar("Item", bound=_Sized)


def in_batches(items: Iterable[Item], most: int, most_bytes: int) -> Iterator[list[Item]]:
    """A batch ends with the item that takes it to either limit."""
    batch, size = list[Item](), 0
    for item in items:
        batch.append(item)
        size += item.size
        if len(batch) >= most or size >= most_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
