"""What every reader takes and gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange


@dataclass(frozen=True)
class BadLine:
    number: int
    problem: str


@dataclass(frozen=True)
class Reader:
    name: str
    recognises: Callable[[str], bool]
    """From the start of the text."""
    read: Callable[[Iterable[str]], Iterator[Exchange | BadLine]]
    """From lines that keep their line ends, lazily. An exchange with no id of its own has an empty one."""
    engine: EngineInfo | None = None
    """What the format says of the engine that wrote it."""
