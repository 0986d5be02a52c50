"""The one interface behind which every engine stands."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Reply, TokenLogprob, numbered
from gencheck.records.request import Request
from gencheck.records.secrets import ApiKey, learn_keys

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
    key: ApiKey = field(default_factory=ApiKey)


def parse_engine_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Each is NAME=VALUE. A value that reads as JSON, or as Python's True, False or None, is taken as that."""
    options = {}
    for pair in pairs:
        name, found, text = pair.partition("=")
        if not found or not name.strip():
            learn_keys(pair, f"--{pair}")
            raise GencheckError(f"{pair} is no engine option; write NAME=VALUE, such as n_gpu_layers=0.")
        try:
            options[name.strip()] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            options[name.strip()] = text
    return options


class Engine(ABC):
    """An engine's own error comes back as a Reply with `error`. Losing the engine raises EngineLost."""

    info: EngineInfo
    takes_batches = False
    """Requests that are in flight together reach it in one call."""

    @property
    def without_its_cache(self) -> Mapping[str, Any]:
        """The fields that make it read the whole prompt again."""
        return {}

    @abstractmethod
    def generate(self, request: Request) -> Reply: ...

    def score(self, request: Request) -> Reply:
        """For a request with `given_ids`. Without prompt logprobs, each of them takes a request for one token."""
        prompt, given, entries = request.prompt_ids or [], request.given_ids or [], []
        for place, token in enumerate(given):
            step = request.but(prompt_ids=prompt + given[:place], given_ids=None, extra=dict(self.without_its_cache))
            if (reply := self.generate(step)).error:
                return reply
            entries.append(TokenLogprob(text=numbered(token), best=reply.logprobs[0].best if reply.logprobs else []))
        return Reply(token_ids=given, logprobs=entries)

    def as_it_is(self, request: Request) -> tuple[Request, list[str]] | None:
        """A user's own API request as it will be sent, with any changes. None if the engine has no such API."""
        return None

    def cache_counts(self) -> tuple[float, float] | None:
        """The prompt tokens found in its cache and those looked up, for all clients. None if it does not say."""
        return None

    def has_a_foreign_template(self) -> bool:
        """Its chat template has markers that the model lacks, as when it wraps a base model's chats in a stock one."""
        return False

    def generate_each(self, requests: Sequence[Request]) -> Iterator[Reply]:
        """Replies in order. An engine that is slow to launch takes them all in one go."""
        return (self.generate(request) for request in requests)

    def generate_overlapping(self, requests: Sequence[Request], in_flight: int) -> Iterator[Reply]:
        """Replies in order."""
        pool = ThreadPoolExecutor(in_flight)
        try:
            yield from pool.map(self.generate, requests)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def generate_together(self, requests: Sequence[Request]) -> list[Reply]:
        """All in flight at once."""
        return list(self.generate_overlapping(requests, len(requests)))

    def close(self) -> None:  # noqa: B027 - an engine that holds nothing has nothing to close
        """Frees what the adapter holds. It never stops a server that gencheck did not start."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
