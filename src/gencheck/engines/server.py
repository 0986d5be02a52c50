"""What all HTTP engines share."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.transport import ErrorReply, Transport
from gencheck.readers.apis.table import APIS
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import EngineError, UnreadableReply, first_line
from gencheck.records.exchange import Call, Reply
from gencheck.records.request import Request, Settings


class ServerEngine(Engine):
    """A subclass says how it is recognised, and translates a request and its reply."""

    def __init__(self, transport: Transport, options: EngineOptions) -> None:
        self.transport = transport
        self.options = options
        self.info = self.describe()
        self.info.target = transport.url
        self.info.needs_key = transport.has_key
        self.info.headers = [name for name, _ in transport.key.headers]

    @classmethod
    @abstractmethod
    def recognises(cls, transport: Transport) -> bool:
        """From harmless GET requests alone."""

    @abstractmethod
    def describe(self) -> EngineInfo: ...

    @abstractmethod
    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        """The path and the body."""

    @abstractmethod
    def decode(self, request: Request, events: list[Any]) -> Reply:
        """From a stream's events, or from a list that holds the one JSON reply."""

    def generate(self, request: Request) -> Reply:
        original = request.original
        path, body = (APIS[original.api].path(original.body), original.body) if original else self.encode(request)
        body = body | request.extra
        started, failures = time.monotonic(), list[Exception]()
        try:
            if request.settings.stream:
                timed = self.transport.post_for_events(path, body, request.abort_after, failures)
            else:
                timed = [(0.0, self.transport.post(path, body, failures))]
            reply = self._decoded(request, [event for _, event in timed])
            # The first event may come before the request's turn, and the last after its end.
            if len(between := [round(when, 4) for when, _ in timed[1:-1]]) > 1:
                reply.streamed_between = between[0], between[-1]
            reply.retried = bool(failures)
        except ErrorReply as error:
            reply = Reply(error=str(error), refused=error.refused)
        reply.seconds = round(time.monotonic() - started, 3)
        reply.call = Call(url=self.transport.url + self.transport.route(path), body=body)
        return reply

    def _decoded(self, request: Request, events: list[Any]) -> Reply:
        try:
            return APIS[request.original.api].reply(events) if request.original else self.decode(request, events)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise UnreadableReply(
                f"{self.transport.url} sent JSON that is no reply of {self.info.name} "
                f"({type(error).__name__}: {first_line(error, 80)}); check that the URL is the engine's own."
            ) from None

    def close(self) -> None:
        self.transport.close()

    def choose_served_name(self, served: Sequence[str], *, any_name_works: bool = False) -> str | None:
        asked, listed = self.options.served_name, ", ".join(served[:8])
        if asked and served and asked not in served and not any_name_works:
            raise EngineError(f"{self.transport.url} serves no model named {asked}; set --served-name to {listed}.")
        if asked or len(served) == 1:
            return asked or served[0]
        if not served or self.options.model in served:
            return self.options.model
        raise EngineError(f"{self.transport.url} serves several models; set --served-name to one of {listed}.")


def translated(settings: Settings, names: Mapping[str, str]) -> dict[str, Any]:
    """The given settings that `names` lists, under the engine's names for them."""
    return {names[name]: value for name, value in settings.given().items() if name in names}


def same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}
