"""How checks talk to the engine. Every exchange is kept as soon as it is made."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from gencheck.engines.base import DEFAULT_TIMEOUT, Engine
from gencheck.model.card import ModelCard
from gencheck.records.baseline import STORED_TOP
from gencheck.records.chat_format import ChatFormat, ChatProbes
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import EngineError, EngineLost
from gencheck.records.events import Listener
from gencheck.records.exchange import OVERLAPPED, RENDERED_IN_CODE, TRANSIENT_STATUSES, Exchange, Reply
from gencheck.records.request import NEUTRAL, Request, Route
from gencheck.records.run import Depth
from gencheck.scorers.observations import Observations

NO_SUCH_ROUTE = (404, 405, 501)
# Each has been through all of its retries, so asking on would only take long.
_MOST_BUSY_IN_A_ROW = 3
_TOKENS_A_CHARACTER = 0.22  # Of plain English. It serves only until the engine has counted two lengths.
_Ask = Callable[[list[Request]], Iterable[Reply]]


@dataclass(frozen=True)
class Probe:
    name: str
    request: Request
    notes: dict[str, Any] = field(default_factory=dict)
    derived_from: str | None = None


@dataclass(frozen=True)
class ProbePlan:
    seed: int = 0
    depth: Depth = "standard"
    concurrency: int = 4
    stops_early: bool = True
    """The main probes end as soon as the answer is known."""
    timeout: float = DEFAULT_TIMEOUT


class Recipe(NamedTuple):
    """What a check makes its probes from, so that a baseline can record them without an engine."""

    random: random.Random
    card: ModelCard | None
    plan: ProbePlan
    is_for_a_baseline: bool = False

    @property
    def deep(self) -> bool:
        return self.plan.depth == "deep"


@dataclass
class Recorded:
    """What a baseline gives in place of the model's files."""

    chat: ChatProbes | None
    is_chat_model: bool
    probes: Mapping[str, Sequence[Probe]]
    """By check."""
    notes_for: Callable[[Request], dict[str, Any]]
    """They say on which path its reply is scored."""


@dataclass
class Prober:
    engine: Engine
    card: ModelCard | None
    listener: Listener = field(default_factory=Listener)
    plan: ProbePlan = field(default_factory=ProbePlan)
    exchanges: list[Exchange] = field(default_factory=list)
    calibrated: Observations | None = None
    """The main replies, once they have been scored. Later checks choose their probes by them."""
    recorded: Recorded | None = None
    reads_logprobs_by_id: bool = False
    has_no_reference: bool = False
    compares_logprobs: bool = False
    """With those that an engine gave: this one's for the same prompts, or another set-up's."""
    after_reply: Callable[[], None] = lambda: None
    lost: str | None = None
    """Why the engine can no longer be asked."""
    without_reply: list[Exchange] = field(default_factory=list)
    """The requests that were in flight then."""
    missing_routes: set[tuple[Route, str]] = field(default_factory=set)
    """Routes that turned out not to take `messages`, or `prompt`."""
    _seconds_by_check: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds_waited(self) -> float:
        return sum(self._seconds_by_check.values())

    @property
    def info(self) -> EngineInfo:
        info = self.engine.info
        if not self.missing_routes:
            return info
        offers = {
            r: [name for name in names if (r, name) not in self.missing_routes] for r, names in info.offers.items()
        }
        return info.model_copy(update={"offers": offers})

    @property
    def deep(self) -> bool:
        return self.plan.depth == "deep"

    @property
    def chats(self) -> bool:
        if self.card:
            return self.card.chats_on(self.info)
        return self.info.can("messages") and (not self.recorded or self.recorded.is_chat_model)

    @property
    def chat_format(self) -> ChatFormat | None:
        chat = self.recorded and self.recorded.chat
        return chat.format if chat else self.card.chat_format if self.card else None

    def planned(self, check: str, make: Callable[[Recipe], list[Probe]]) -> list[Probe]:
        """Those that the baseline recorded, if there are any."""
        recorded = self.recorded.probes.get(check) if self.recorded else None
        return list(recorded or make(Recipe(self.random(check), self.card, self.plan)))

    def random(self, topic: str) -> random.Random:
        """One stream for each topic, so that a check asks the same whichever others run."""
        return random.Random(f"{self.plan.seed}:{topic}")

    def sent(self, check: str) -> list[Exchange]:
        """Those that were answered, with their requests as a later check repeats them."""
        answered = (
            exchange
            for exchange in self.exchanges
            if exchange.check == check and exchange.answered and not exchange.is_resumed
        )
        return [e.model_copy(update={"request": e.request.but(logprobs=None, top_logprobs=None)}) for e in answered]

    def token_count(self, text: str) -> int:
        return self.card.count_tokens(text) if self.card else len(text) // 3

    def token_counter(self, check: str) -> Callable[[str], int]:
        """With no tokenizer, it goes by the engine's counts of the check's prompts, which grow by the same filler."""
        counts = {e.reply.prompt_tokens: len(e.request.text) for e in self.sent(check)[::-1] if e.reply.prompt_tokens}
        if self.card or not (counts and self.info.counts_are_exact):
            return self.token_count
        fewest, most = min(counts), max(counts)
        is_measured = most > 1.5 * fewest and counts[most] > counts[fewest]
        rate = (most - fewest) / (counts[most] - counts[fewest]) if is_measured else _TOKENS_A_CHARACTER
        return lambda text: round(most + rate * (len(text) - counts[most]))

    def afresh(self, request: Request) -> Request:
        """Past the engine's prompt cache, where it can be told so."""
        return request.but(extra=request.extra | dict(self.engine.without_its_cache))

    def to_compare(self, request: Request) -> Request:
        """Logprobs tell far more than the few tokens before a fork."""
        is_wanted = self.compares_logprobs and request.settings.greedy
        return request.but(logprobs=True, top_logprobs=STORED_TOP) if is_wanted else request

    def leave_chats_out(self) -> None:
        self.missing_routes |= {(route, "messages") for route in self.info.offers}

    def takes_as_a_chat(self, request: Request, route: Route | None = None) -> bool:
        return self.info.can("messages", *() if request.is_plain else ("tools",), route=route)

    def for_route(self, request: Request, route: Route | None = None) -> Request:
        """In a form that the engine takes: a chat is rendered for one that has no chat route, and the reverse."""
        info = self.info
        if request.original or request.images:
            return request
        if request.messages and self.card and not self.takes_as_a_chat(request, route):
            request = request.as_raw(self.card.as_raw_prompt(request.messages, request.template_arguments))
        elif request.prompt and not info.can("prompt", route=route) and info.can("messages", route=route):
            request = Request.chat(request.prompt).but(settings=request.settings)
        if request.prompt and self.card and info.can("prompt_ids") and not info.can("prompt"):
            request = request.but(prompt_ids=self.card.prompt_ids(request))
        route = route or (info.route_for(request) if self.missing_routes else None)
        return request.but(route=route) if route else request

    def with_neutral_settings(self, request: Request, route: Route | None = None) -> Request:
        """With every sampler setting that the engine offers given, so that none of its defaults apply."""
        request = self.for_route(request, route)
        unset = {name: value for name, value in NEUTRAL.items() if getattr(request.settings, name) is None}
        offered = self.info.offers[route := self.info.route_for(request.but(**unset))]
        return request.but(route=route, **{name: value for name, value in unset.items() if name in offered})

    @property
    def in_flight(self) -> int:
        """How many independent probes are sent at once."""
        return self.plan.concurrency if self.engine.info.batches_continuously else 1

    def send(self, check: str, probes: Sequence[Probe], *, to_follow: int = 0, alone: bool = False) -> list[Exchange]:
        """`to_follow` is how many more the check will send next, for the time left. `alone` is one after another."""
        exchanges, overlap = [], not alone and min(self.in_flight, len(probes)) > 1
        ask: _Ask | None = partial(self.engine.generate_overlapping, in_flight=self.in_flight) if overlap else None
        if any(probe.request.given_ids for probe in probes):
            ask = partial(map, self.engine.score)
        for exchange in self._collect(check, probes, ask or self.engine.generate_each, to_follow):
            exchange.notes |= {OVERLAPPED: True} if overlap else {}
            exchanges.append(exchange)
            self._give_up_if_busy()
        for index, exchange in enumerate(exchanges):
            if self._shows_a_missing_route(exchange) and self.for_route(probes[index].request) != exchange.request:
                self.exchanges.remove(exchange)
                exchanges[index] = self.send(check, [probes[index]])[0]
        return exchanges

    def send_one(self, check: str, name: str, request: Request, **notes: Any) -> Exchange:
        return self.send(check, [Probe(name, request, notes)])[0]

    def send_together(self, check: str, probes: Sequence[Probe]) -> list[Exchange]:
        return list(self._collect(check, probes, self.engine.generate_together))

    def require_an_answer(self) -> None:
        """An engine that refuses everything was most likely addressed wrongly, which is no verdict on it."""
        if not self.exchanges or not all(exchange.reply.refused for exchange in self.exchanges):
            return
        error, status = self.exchanges[0].reply.error or "", self.exchanges[0].reply.error_status
        step = "check the URL" if status in NO_SUCH_ROUTE else "see its log, and whether it wants an API key"
        if "model" in error.lower():
            step = "set --served-name to the name that it serves"
        raise EngineError(f"{self.info.target} refused every request ({error}); {step}.")

    @contextmanager
    def until_lost(self) -> Iterator[None]:
        """If the engine dies, what it had answered is still judged."""
        try:
            yield
        except EngineLost as error:
            if not any(exchange.answered for exchange in self.exchanges):
                raise
            self.lost = str(error)

    def _collect(self, check: str, probes: Sequence[Probe], ask: _Ask, to_follow: int = 0) -> Iterator[Exchange]:
        if self.lost:
            raise EngineLost(self.lost)
        first = 1 + max((int(e.id.rpartition("-")[2]) for e in self.exchanges if e.check == check), default=0)
        requests = [self.for_route(probe.request) for probe in probes]
        by_id = {"wants_ids": self.reads_logprobs_by_id}
        replies = _lazily(ask, [request.model_copy(update=by_id) for request in requests])
        for number, (probe, request) in enumerate(zip(probes, requests, strict=True), first):
            self.listener.stage(f"Asking the engine: {check}, request {number}")
            self.listener.progress((number - 1) / (first - 1 + len(probes) + to_follow), self._seconds_by_check[check])
            exchange = Exchange(id=f"{check}-{number}", check=check, probe=probe.name, request=request, reply=Reply())
            exchange.notes, exchange.derived_from, started = dict(probe.notes), probe.derived_from, time.monotonic()
            if self.recorded:
                exchange.notes = self.recorded.notes_for(request) | exchange.notes
            self.without_reply.append(exchange)
            exchange.reply = reply = next(replies)
            self.without_reply.pop()
            self._seconds_by_check[check] += time.monotonic() - started
            if (
                reply.token_ids
                and not (reply.text or reply.calls or reply.reasoning or request.wants_details)
                and self.card
            ):
                reply.text = self.card.vocabulary.decode(reply.token_ids, keep_special=False)
            if reply.prompt_ids and self._is_encoded_in_code(request):
                exchange.notes[RENDERED_IN_CODE] = True
            self.exchanges.append(exchange)
            self.after_reply()
            yield exchange

    def _is_encoded_in_code(self, request: Request) -> bool:
        """A raw prompt in a chat's form counts too: mistral-common reads no special token in a text."""
        if not (self.card and self.card.is_rendered_in_code_by(self.info)):
            return False
        return bool(request.messages or (request.prompt and self.card.is_templated(request.prompt)))

    def _give_up_if_busy(self) -> None:
        latest = [exchange.reply for exchange in self.exchanges[-_MOST_BUSY_IN_A_ROW:]]
        if sum(reply.error_status in TRANSIENT_STATUSES for reply in latest) == _MOST_BUSY_IN_A_ROW:
            step = "try again when it is less busy" if latest[-1].refused else "check that the engine behind it runs"
            raise EngineLost(f"{self.info.target} keeps answering {latest[-1].error}; {step}.")

    def _shows_a_missing_route(self, exchange: Exchange) -> bool:
        """Some servers have only the chat route, or only the other. One that has answered before is not missing."""
        if exchange.reply.error_status not in NO_SUCH_ROUTE or "model" in (exchange.reply.error or "").lower():
            return False
        if exchange.request.original:
            return False
        route, form = place = self._place(exchange.request)
        has_answered = any(other.answered and self._place(other.request) == place for other in self.exchanges)
        if not has_answered and self.info.can("prompt" if form == "messages" else "messages"):
            self.missing_routes.add((route, form))
        return place in self.missing_routes

    def _place(self, request: Request) -> tuple[Route, str]:
        return self.engine.info.route_for(request), "messages" if request.messages else "prompt"


def _lazily(ask: _Ask, requests: list[Request]) -> Iterator[Reply]:
    """Nothing is sent until the first reply is wanted."""
    yield from ask(requests)
