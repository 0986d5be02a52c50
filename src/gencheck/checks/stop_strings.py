"""Stop strings, cut from the engine's own output."""

import re

from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.forks import row_at
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.records.skips import Skip
from gencheck.records.texts import shared_length
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import text_spot

NAME = "stops"

_TOKENS = 20
_ABSENT = "§¤"
_LONGEST_TOKEN = 16
_LEAD_IN = 4  # Characters before a word, so that a stop string can start inside the token before it.
_SEVERAL_WORDS, _LONGEST_REPLY = "several words", 400
_PROMPTS = (
    "January, February, March, April,",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday, Tuesday,",
)
# These do not start and end with a token, so an engine that matches token ids cannot see them.
_UNALIGNED = ("across tokens", "inside a token", "two at once", _SEVERAL_WORDS)


def probes(_: Recipe) -> list[Probe]:
    return [Probe("no stop", Request.raw(prompt, temperature=0, max_tokens=_TOKENS)) for prompt in _PROMPTS]


def ask(prober: Prober) -> None:
    if not prober.info.can("stop"):
        raise Skip("the engine takes no stop strings")
    routes = [route for route in prober.info.offers if prober.info.can("stop", route=route)]
    planned = prober.planned(NAME, probes)
    for index, route in enumerate(routes if prober.deep else routes[:1]):
        for probe in planned if prober.deep else [prober.random(NAME).choice(planned)]:
            route = route if index or prober.info.can("prompt", route=route) else routes[-1]
            request = prober.with_neutral_settings(probe.request, route)
            base = prober.send_one(NAME, "no stop", request)
            streams = (None, True) if prober.info.can("stream", route=route) else (None,)
            with_stops = [
                Probe(name, request.but(stop=stops, stream=stream), {"base": base.id})
                for name, stops in _stop_strings(base.reply.text).items()
                for stream in streams
                if prober.info.stops_on_text or name not in _UNALIGNED
            ]
            prober.send(NAME, with_stops)
    _ask_near_the_natural_end(prober)


def _ask_near_the_natural_end(prober: Prober) -> None:
    """As a chat and as a raw prompt, since a server has separate code for the streams of each."""
    ended = [e for e in prober.sent("agreement") if e.reply.finish_reason == "stop"]
    ended = [e for e in ended if len(e.reply.text.strip()) > 2 * _LEAD_IN]
    if not ended:
        return
    shortest = min(ended, key=lambda e: (not _last_words(e.reply.text), len(e.reply.text)))
    for request in map(prober.with_neutral_settings, filter(None, (shortest.request, _as_raw(prober, shortest)))):
        base = prober.send_one(NAME, "no stop", request)
        stops = {"a near miss at the end": base.reply.text.rstrip()[-4:] + _ABSENT}
        if prober.info.stops_on_text and (words := _last_words(base.reply.text)):
            stops[_SEVERAL_WORDS] = words
        streams = (None, True) if prober.info.can("stream", route=request.route) else (None,)
        probes = [
            Probe(name, request.but(stop=[stop], stream=stream), {"base": base.id})
            for name, stop in stops.items()
            for stream in streams
        ]
        prober.send(NAME, probes)


def _as_raw(prober: Prober, exchange: Exchange) -> Request | None:
    request, ids = exchange.request, exchange.reply.prompt_ids
    if not (request.messages and prober.info.can("prompt", "stream", "stop")):
        return None
    if prober.card and prober.card.template:
        return request.as_raw(prober.card.as_raw_prompt(request.messages, request.template_arguments))
    return Request(prompt_ids=ids, settings=request.settings) if ids and prober.info.can("prompt_ids") else None


def _last_words(text: str) -> str | None:
    """Two, with text before them. They span tokens, so a stream has to hold the first back."""
    found = re.search(r"(?<=\S )\w+,? \w+(?=\W*\Z)", text[-_LONGEST_REPLY:], re.ASCII)
    return found[0] if found and text.find(found[0]) > 0 else None


def _stop_strings(text: str) -> dict[str, list[str]]:
    words = [
        word for word in re.finditer(r"(?<= )[A-Za-z]{4,}", text) if text.find(word[0][1:-1]) > word.start() > _LEAD_IN
    ]
    if not words or not text.isascii():
        return {}
    word = words[min(1, len(words) - 1)]
    start, end = word.span()
    return {
        "a whole word": [text[start - 1 : end]],
        "across tokens": [text[start - _LEAD_IN : start + 2]],
        "inside a token": [word[0][1:-1]],
        "two at once": [word[0][2:], text[start - 3 : end]],
        _SEVERAL_WORDS: [text[start : end + 4]],
        "a near miss": [text[start - 3 : end] + _ABSENT],
        "a near miss at the limit": [text[-5:] + _ABSENT],
    }


def judge(inputs: Observations) -> Judgement:
    exchanges = {exchange.id: exchange for exchange in answered_by(inputs, NAME)}
    probes = [exchange for exchange in exchanges.values() if exchange.notes.get("base") in exchanges]
    if not probes:
        raise Skip("the reply had no word to cut a stop string from")
    findings = [found for e in probes if (found := _problem(inputs, e, exchanges[e.notes["base"]]))]
    findings += [found for e in probes if (found := _leaked_by_the_stream(e, probes))]
    reached = sum(_came_to_its_stop_string(e, exchanges[e.notes["base"]]) for e in probes)
    judgement = Judgement(f"{len(probes)} stop strings, of which {reached} were reached", findings)
    return judgement.unless_shown(reached, "no reply came to its stop string")


def _came_to_its_stop_string(exchange: Exchange, base: Exchange) -> bool:
    text, whole = exchange.reply.text.strip(), base.reply.text.lstrip()
    places = [place for stop in exchange.request.settings.stop or () if (place := whole.find(stop)) >= 0]
    return bool(places) and whole.startswith(text) and len(text) >= len(whole[: min(places)].rstrip())


def _leaked_by_the_stream(streamed: Exchange, probes: list[Exchange]) -> Finding | None:
    """To keep a stop string is a convention, but a stream and a whole reply have to follow the same one."""
    unstreamed = streamed.request.but(stream=None)
    whole = next((e for e in probes if e is not streamed and e.request == unstreamed), None)
    if not whole or not streamed.request.settings.stream or whole.reply.finish_reason == "length":
        return None
    text, kept = streamed.reply.text.strip(), whole.reply.text.strip()
    sent = text[len(kept) :].strip() if text.startswith(kept) else ""
    stop = next((stop for stop in unstreamed.settings.stop or () if sent and stop.strip().startswith(sent)), None)
    if not stop or _ABSENT in stop:
        return None
    summary = f"A stream sends {sent!r} of the stop string {stop!r}, which the whole reply leaves out."
    spot = text_spot(streamed, streamed.reply.text.rfind(sent), len(streamed.reply.text), "the end")
    return finding("stream-mismatch", summary, [streamed, whole], spot=spot, value=len(kept), form="stream")


def _problem(inputs: Observations, exchange: Exchange, base: Exchange) -> Finding | None:
    stops, reply = exchange.request.settings.stop or [], exchange.reply
    text, whole = reply.text.lstrip(), base.reply.text.lstrip()
    stripped = len(reply.text) - len(text)
    manner = f"{exchange.probe}{', streamed' if exchange.request.settings.stream else ''}"

    def problem(summary: str, start: int, end: int, expected: str, finding_id: str = "stop-string") -> Finding:
        spot = text_spot(exchange, stripped + start, stripped + end, expected)
        return finding(finding_id, f"{summary} ({manner}).", [exchange], spot=spot, stop=stops, probe=exchange.probe)

    # Keeping the stop string, and the rest of its token, is a convention.
    for stop in stops:
        if (place := text.find(stop)) >= 0 and len(text) > place + len(stop) + _LONGEST_TOKEN:
            made = problem(f"The engine goes on past the stop string {stop!r}", place, place + len(stop), "the end")
            return made.model_copy(update={"severity": "warning"}) if exchange.probe in _UNALIGNED else made
    if shared_length(text, whole) < len(text.rstrip()):
        return None  # The reply forked from the one that the stop strings were cut from.
    places = [place for stop in stops if (place := whole.find(stop)) >= 0]
    owed = whole[: min(places, default=len(whole))].rstrip()
    if len(text) < len(owed) and not _may_end_here(inputs, base, len(base.reply.text) - len(whole) + len(text)):
        summary = f"The engine loses text when it is given the stop string {stops[0]!r}"
        made = problem(summary, len(text), len(text), owed[len(text) :])
        if exchange.request.settings.stream and reply.finish_reason == "length":
            made.severity = "info"  # The client is told that it was cut, and it takes a contrived stop string.
            made.summary = (
                f"When max_tokens ends a stream, text held back for a possible stop string is lost ({manner})."
            )
        return made
    if places and len(text) <= max(places) < len(whole) - _LONGEST_TOKEN and reply.finish_reason == "length":
        summary = "The engine reports the finish reason length for a reply that a stop string ended"
        return problem(summary, len(text), len(text), "stop", "finish-reason")
    return None


def _may_end_here(inputs: Observations, base: Exchange, character: int) -> bool:
    scores = inputs.scores(base)
    return bool(
        scores
        and scores.end_lead[min(row_at(inputs, base, scores, character), scores.count)]
        > -inputs.calibration.decisive_margin
    )


CHECK = Check(
    NAME, ("stop-string", "stream-mismatch"), judge, ask, needs_reference=False, probes=probes, needs_training=True
)
