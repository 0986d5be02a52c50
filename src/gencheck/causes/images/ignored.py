"""The model gets no image, or another one than was sent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from gencheck.causes.cause import Cause
from gencheck.causes.images.counts import shown_by
from gencheck.causes.trials import Trials
from gencheck.records.exchange import Exchange
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.scorers.image_prompts import Dropped, Replaced

ID = "image-ignored"
_SAME_LOGPROB = 0.02

_Urls = tuple[str, ...]
_Rule = Callable[[Exchange, Sequence[Exchange]], _Urls]
"""From a request and those before it, the images that the model gets."""


def _of_request(place: int, *, with_the_same_text: bool) -> _Rule:
    def rule(exchange: Exchange, earlier: Sequence[Exchange]) -> _Urls:
        own = exchange.request
        others = [e.request for e in earlier if e.request.text == own.text or not with_the_same_text]
        if not others:
            return own.images
        return (
            others[place].images
            if len(others[place].images) == len(own.images)
            else (others[place].images[place],) * len(own.images)
        )

    return rule


def _one_behind(exchange: Exchange, earlier: Sequence[Exchange]) -> _Urls:
    own = exchange.request.images
    return ((earlier[-1].request.images[-1] if earlier else own[0]), *own[:-1])


# Each name completes "The model gets …".
_RULES: dict[str, _Rule] = {
    "the image of the first request with the same text": _of_request(0, with_the_same_text=True),
    "the image of the last request with the same text": _of_request(-1, with_the_same_text=True),
    "the image of the request before": _of_request(-1, with_the_same_text=False),
    "the image that was sent before": _one_behind,
    "the first image that the engine was sent": _of_request(0, with_the_same_text=False),
    "the first image of a request for each of them": lambda e, _: e.request.images[:1] * len(e.request.images),
    "the last image of a request for each of them": lambda e, _: e.request.images[-1:] * len(e.request.images),
}


def dropped(trials: Trials, exchange: Exchange) -> Iterator[Cause]:
    yield Cause(ID, "The model gets the text without the image.", Hypothesis(image_swap=Dropped()), {"kind": "dropped"})
    if len(exchange.request.images) > 1:
        summary = "The model gets only the first image of a request."
        yield Cause(ID, summary, Hypothesis(image_swap=Dropped(kept=1)), {"kind": "dropped"})


def stale(trials: Trials, exchange: Exchange) -> Iterator[Cause]:
    """Every rule that gives this request another image."""
    sent = [e for e in trials.inputs.exchanges if e.request.images and e.answered]
    for name, rule in _RULES.items():
        images = {e.id: seen for place, e in enumerate(sent) if (seen := rule(e, sent[:place])) != e.request.images}
        if exchange.id in images:
            change = Hypothesis(image_swap=Replaced(tuple(images.items())))
            yield Cause(ID, f"In place of the image that was sent, the model gets {name}.", change, {"kind": "stale"})


def _are_the_same(first: Exchange, second: Exchange) -> bool:
    ours, theirs = ([entry.logprob or 0 for entry in e.reply.logprobs or ()] for e in (first, second))
    is_alike = len(ours) == len(theirs) and np.allclose(ours, theirs, atol=_SAME_LOGPROB)
    return first.reply.text == second.reply.text and is_alike


def same_replies(trials: Trials, _found: Sequence[Cause]) -> Iterator[Cause]:
    """Greedy replies that are those to the same text with another image."""
    pairs = combinations([exchange for exchange in trials.replies if exchange.greedy], 2)
    alike = {
        exchange.id
        for a, b in pairs
        if a.request.text == b.request.text and a.request.images != b.request.images and _are_the_same(a, b)
        for exchange in (a, b)
    }
    summary = "The engine gives the same reply to the same text whatever the image, and the model does not."
    for cause in shown_by(trials, Cause(ID, summary, params={"kind": "stale"}), alike):
        yield cause if cause.is_unconfirmed else replace(cause, excludes=frozenset(e.id for e in trials.off))
