"""How checks talk to the engine. Every exchange is kept as soon as it is made."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gencheck.engines.base import Engine
from gencheck.model.card import ModelCard
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import NEUTRAL, Request, Route
from gencheck.records.run import Depth
from gencheck.scorers.evidence import Evidence

_NO_SUCH_ROUTE = (404, 405, 501)


@dataclass(frozen=True)
class Probe:
    name: str
    request: Request
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Probing:
    engine: Engine
    card: ModelCard | None
    exchanges: list[Exchange]
    listener: Listener = field(default_factory=Listener)
    seed: int = 0
    depth: Depth = "standard"
    concurrency: int = 4
    evidence: Evidence | None = None
    """Set once the first probes have been scored. Without a reference it has no scorer."""
    after_reply: Callable[[], None] = lambda: None
    seconds_waited: float = 0.0

    @property
    def info(self) -> EngineInfo:
        return self.engine.info

    @property
    def deep(self) -> bool:
        return self.depth == "deep"

    @property
    def chats(self) -> bool:
        return self.card.template is not None if self.card else self.info.can("messages")

    def random(self, topic: str) -> random.Random:
        """One stream for each topic, so that a check asks the same whichever others run."""
        return random.Random(f"{self.seed}:{topic}")

    def sent(self, check: str) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.check == check and exchange.answered]

    def token_count(self, text: str) -> int:
        return len(self.card.encode_raw(text)) if self.card else len(text) // 3

    def fitted(self, request: Request, route: Route | None = None) -> Request:
        """In a form that the engine takes: a chat is rendered for one that has no chat route, and the reverse."""
        if request.messages and self.card and not self.info.can("messages", route=route):
            request = request.but(messages=None, prompt=self.card.as_raw_prompt(request.messages))
        elif request.prompt and not self.info.can("prompt", route=route) and self.info.can("messages", route=route):
            request = Request.chat(request.prompt).but(settings=request.settings)
        if request.prompt and self.card and self.info.can("prompt_ids") and not self.info.can("prompt"):
            request = request.but(prompt_ids=self.card.prompt_ids(request))
        return request.but(route=route) if route else request

    def spelled_out(self, request: Request, route: Route | None = None) -> Request:
        """With every sampler setting that the engine offers given, so that none of its defaults apply."""
        request = self.fitted(request, route)
        unset = {name: value for name, value in NEUTRAL.items() if getattr(request.settings, name) is None}
        offered = self.info.offers[route := self.info.route_for(request.but(**unset))]
        return request.but(route=route, **{name: value for name, value in unset.items() if name in offered})

    def send(self, check: str, probes: Sequence[Probe]) -> list[Exchange]:
        requests = [self.fitted(probe.request) for probe in probes]
        exchanges = self._collect(check, probes, requests, lambda: self.engine.generate_each(requests))
        for index, exchange in enumerate(exchanges):
            if self._drop_missing_route(exchange) and self.fitted(probes[index].request) != exchange.request:
                self.exchanges.remove(exchange)
                exchanges[index] = self.send(check, [probes[index]])[0]
        return exchanges

    def send_one(self, check: str, name: str, request: Request, **notes: Any) -> Exchange:
        return self.send(check, [Probe(name, request, notes)])[0]

    def send_together(self, check: str, probes: Sequence[Probe]) -> list[Exchange]:
        requests = [self.fitted(probe.request) for probe in probes]
        return self._collect(check, probes, requests, lambda: self.engine.generate_together(requests))

    def _collect(
        self, check: str, probes: Sequence[Probe], requests: list[Request], ask: Callable[[], Iterable[Reply]]
    ) -> list[Exchange]:
        made: list[Exchange] = []
        if not probes:
            return made
        earlier = [int(e.id.rpartition("-")[2]) for e in self.exchanges if e.check == check]
        number = max(earlier, default=0)
        self.listener.stage(f"Asking the engine: {check}, request {number + 1}")
        started = time.monotonic()
        for probe, request, reply in zip(probes, requests, ask(), strict=True):
            self.seconds_waited += time.monotonic() - started
            if reply.token_ids and not reply.text and self.card:
                reply.text = self.card.vocabulary.decode(reply.token_ids, keep_special=False)
            number += 1
            made.append(
                Exchange(
                    id=f"{check}-{number}",
                    check=check,
                    probe=probe.name,
                    notes=probe.notes,
                    request=request,
                    reply=reply,
                )
            )
            self.exchanges.append(made[-1])
            self.after_reply()
            self.listener.stage(f"Asking the engine: {check}, request {number + 1}")
            started = time.monotonic()
        return made

    def _drop_missing_route(self, exchange: Exchange) -> bool:
        """Some servers have only the chat route, or only the other."""
        error = exchange.reply.error or ""
        form, other = ("messages", "prompt") if exchange.request.messages else ("prompt", "messages")
        if exchange.reply.error_status not in _NO_SUCH_ROUTE or "model" in error.lower():
            return False
        offered = self.info.offers[self.info.route_for(exchange.request)]
        if form in offered and self.info.can(other):
            offered.remove(form)
        return form not in offered
