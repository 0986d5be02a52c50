"""What an export's reader gives: the records inside it, in gencheck's own field names."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from gencheck.readers.base import Fields, Unreadable
from gencheck.readers.literals import DECODER

Record = dict[Any, Any]

NOT_RECORDED = Unreadable("its reply was not recorded; check that the requests succeed and that their text is logged")


class Export(NamedTuple):
    signs: Collection[str]
    """A record of it has one of these fields. Empty if any names will do."""
    recognises: Callable[[Record], object]
    records: Callable[[Record], Iterable[Any]]
    """An `Unreadable` among them counts as a reply that could not be read."""
    takes: Fields | None = None
    """None if the records keep their own field names."""
    notes: Mapping[str, bool] = {}


def parsed(value: Any) -> Any:
    """Tracers keep an object or a list as a JSON string."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return DECODER.decode(value)
    return value
