"""The one interface behind which every engine stands."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply
from gencheck.records.request import Request

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class EngineOptions:
    model: str | None = None
    """The reference's name: a hint for finding the served name, and the model that a script loads."""
    served_name: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    """Seconds that one reply may take."""
    python: str | None = None
    """The interpreter under which a library engine or a script runs."""
    constructor: Mapping[str, Any] = field(default_factory=dict)
    """Passed to a library engine's constructor."""


class Engine(ABC):
    """An engine's own error comes back as a Reply with `error`. Losing the engine raises EngineLost."""

    info: EngineInfo

    @abstractmethod
    def generate(self, request: Request) -> Reply: ...

    def generate_each(self, requests: Sequence[Request]) -> Iterator[Reply]:
        """Replies in order. An engine that is slow to launch takes them all in one go."""
        return (self.generate(request) for request in requests)

    def generate_together(self, requests: Sequence[Request]) -> list[Reply]:
        """All in flight at once."""
        pool = ThreadPoolExecutor(len(requests))
        try:
            return list(pool.map(self.generate, requests))
        finally:
            pool.shutdown(wait=False)

    def close(self) -> None:  # noqa: B027 - an engine that holds nothing has nothing to close
        """Frees what the adapter holds. It never stops a server that gencheck did not start."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
