"""What a baseline records beyond the main probes: those of the further checks, and the user's own requests."""

from collections.abc import Sequence
from random import Random

from gencheck.checks.prober import Probe, Recipe
from gencheck.checks.table import selected
from gencheck.model.card import ModelCard
from gencheck.model.prompts import as_chat_if_plain
from gencheck.options import Options
from gencheck.records.baseline import RecordedPath, RecordedProbe
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import OWN_CASE
from gencheck.records.request import DEFAULT_MAX_TOKENS, Request

OWN_TOKENS, MOST_OWN_PROMPTS = 96, 200


def further_probes(card: ModelCard | None, options: Options) -> list[RecordedProbe]:
    return [
        RecordedProbe(check=check.name, name=probe.name, request=probe.request, notes=probe.notes)
        for check in selected(options.depth, ())
        if check.probes
        for probe in check.probes(Recipe(Random(f"{options.seed}:{check.name}"), card, options.for_probes, True))
    ]


def for_their_paths(probes: Sequence[RecordedProbe]) -> list[Probe]:
    """One greedy request for each different prompt, as long as the longest that has it."""
    by_length = sorted(probes, key=lambda probe: probe.request.settings.max_tokens or 0)
    longest = {probe.request.text: probe for probe in by_length}
    return [
        Probe(f"{p.check}: {p.name}", Request.raw(text, temperature=0, max_tokens=p.request.settings.max_tokens))
        for text, p in longest.items()
    ]


def own_requests(card: ModelCard | None, options: Options) -> list[Request]:
    if len(options.requests) > MOST_OWN_PROMPTS:
        raise GencheckError(f"A baseline holds at most {MOST_OWN_PROMPTS} of your own prompts; give fewer.")
    if options.requests and not card:
        raise GencheckError("Your own prompts need the model's chat template and tokenizer; add --model.")
    for number, request in enumerate(options.requests, 1):
        if request.images or request.constrained or (request.prompt_ids and not request.prompt):
            what = "an image, token ids, a schema, a forced tool or a field that gencheck cannot replay"
            raise GencheckError(f"Prompt {number} has {what}, which a baseline cannot hold; leave it out.")
    requests = [each if options.raw else as_chat_if_plain(each, card) for each in options.requests]
    is_unset = [request.settings.temperature is None and not request.original for request in requests]
    return [each.but(temperature=0) if unset else each for each, unset in zip(requests, is_unset, strict=True)]


def for_own_paths(requests: Sequence[Request], card: ModelCard | None) -> list[Probe]:
    """A chat with tools or reasoning is followed as its rendered prompt, which no parser touches."""
    probes = []
    for number, request in enumerate(requests, 1):
        limit = min(request.settings.max_tokens or DEFAULT_MAX_TOKENS, OWN_TOKENS)
        plain = Request(prompt=request.prompt, messages=request.messages)
        if card and request.messages and not request.is_plain:
            plain = Request.raw(card.as_raw_prompt(request.messages, request.template_arguments))
        probes.append(Probe(f"prompt {number}", plain.but(temperature=0, max_tokens=limit), {"closed": False}))
    return probes


def own_probes(
    requests: Sequence[Request], paths: Sequence[RecordedPath], card: ModelCard | None
) -> list[RecordedProbe]:
    places, probes = {path.name: place for place, path in enumerate(paths)}, []
    for number, request in enumerate(requests, 1):
        if (name := f"prompt {number}") not in places:
            raise GencheckError(f"Prompt {number} gave no text that can be recorded; leave it out.")
        notes = {"path": places[name], "row": 0}
        if card and request.messages:
            notes |= {"prompt": card.render(request.messages, request.template_arguments)}  # type: ignore[dict-item]
        probes.append(RecordedProbe(check=OWN_CASE, name=name, request=request, notes=notes))
    return probes
