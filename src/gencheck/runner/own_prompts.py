"""Sends the user's own requests, each as it is where the engine allows that. Any change is noted beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gencheck.checks import own_requests
from gencheck.checks.base import Check
from gencheck.checks.prober import NO_SUCH_ROUTE, Probe, Prober
from gencheck.model.image_files import has_pillow, open_image
from gencheck.model.prompts import as_chat_if_plain
from gencheck.readers.apis.table import APIS
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import AS_GIVEN, OWN_CASE, Exchange
from gencheck.records.image import base64_in
from gencheck.records.request import DEFAULT_MAX_TOKENS, Request


@dataclass(frozen=True)
class OwnPrompts:
    requests: Sequence[Request] = ()
    raw: bool = False
    repeat: int = 1

    @property
    def checks(self) -> list[Check]:
        return [own_requests.CHECK] * any(request.original or not request.is_plain for request in self.requests)

    def ask(self, prober: Prober) -> None:
        probes = [self._probe(prober, f"prompt {number}", given) for number, given in enumerate(self.requests, 1)]
        for exchange in prober.send(OWN_CASE, [probe for probe in probes for _ in range(self.repeat)], alone=True):
            if _needs_another_form(exchange):
                prober.exchanges.remove(exchange)
                prober.send(OWN_CASE, [_translated(prober, exchange.probe, exchange.request, exchange.reply.error)])
        own_requests.ask_for_raw_texts(prober)

    def _probe(self, prober: Prober, name: str, given: Request) -> Probe:
        probe = self._as_the_engine_takes_it(prober, name, given)
        is_rendered = prober.for_route(probe.request).text != given.text
        return replace(probe, notes=probe.notes | {AS_GIVEN: given.text}) if is_rendered else probe

    def _as_the_engine_takes_it(self, prober: Prober, name: str, given: Request) -> Probe:
        request = as_chat_if_plain(given, prober.card) if prober.chats and not self.raw else given
        is_taken = bool(not request.messages or request.images or prober.takes_as_a_chat(request))
        if request.images:
            _require_usable_images(prober, name, request)
        if not (is_taken or request.is_plain or prober.card):
            raise GencheckError(f"{prober.info.name} takes no tools or reasoning; add --model, to send them rendered.")
        if prober.card and not request.images and (request.is_plain or not is_taken):
            prober.card.prompt_ids(request)  # A chat that the model cannot render is refused here.
        if not (sent := prober.engine.as_it_is(request) if is_taken else None):
            return _translated(prober, name, request)
        request, changes = sent
        if request.original and (unknown := request.original.unknown_fields):
            changes.append(f"Its reply cannot be replayed, because of: {', '.join(name[:40] for name in unknown[:8])}.")
        return Probe(name, request.but(wants_details=bool(request.messages)), {"changes": changes} if changes else {})


def _require_usable_images(prober: Prober, name: str, request: Request) -> None:
    info, card = prober.info, prober.card
    if not info.can("messages", "images"):
        raise GencheckError(f"{info.name} takes no images here; {info.remedies.get('images', 'leave the image out')}.")
    held = [url for url in request.images if base64_in(url)]
    for url in held if card or has_pillow() else ():
        open_image(url, f"The image of {name}")
    if card and len(held) == len(request.images):
        card.prompt_ids(request)  # A model that takes no images is refused here.


def _needs_another_form(exchange: Exchange) -> bool:
    """The engine lacks this API, or the model that the body names."""
    original, reply = exchange.request.original, exchange.reply
    if not original or not reply.refused:
        return False
    is_about_the_model = "model" in (error := reply.error or "").lower() and "support" not in error
    return reply.error_status in NO_SUCH_ROUTE or (is_about_the_model and str(original.body.get("model")) in error)


def _translated(prober: Prober, name: str, request: Request, error: str | None = None) -> Probe:
    info, changes = prober.info, []
    if original := request.original:
        why = f"as it is, it got {error}" if error else f"{info.name} does not take it in {APIS[original.api].title}"
        changes.append(f"It was sent in the engine's own form, since {why}.")
        changes += [f"Left out: {', '.join(original.unknown_fields[:8])}."] * bool(original.unknown_fields)
    if not (request.is_plain or request.images or prober.takes_as_a_chat(request)):
        changes.append("It was rendered with the model's template, and sent as a raw prompt.")
    if request.settings.max_tokens is None:
        request = request.but(max_tokens=DEFAULT_MAX_TOKENS)
        changes += [f"It had no limit, and got {DEFAULT_MAX_TOKENS} tokens."] * bool(changes)
    offered = {"temperature", "max_tokens", *(name for names in info.offers.values() for name in names)}
    if lacking := sorted(prober.for_route(request.but(original=None)).features - offered):
        prober.listener.note(f"{info.name} may not take {', '.join(lacking)}.")
    request = request.but(original=None, wants_details=not request.is_plain)
    return Probe(name, request, {"changes": changes} if changes else {})
