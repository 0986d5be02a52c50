"""The ways in which engines put other images into a prompt, or other tokens around them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, takewhile

from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request
from gencheck.scorers.prompt_edits import PromptEdit, image_tokens

_AFTER_ANY_TEXT = 10**6


class ImageSwap(ABC):
    @abstractmethod
    def apply(self, exchange: Exchange) -> Request:
        """The request as the model got it."""


@dataclass(frozen=True)
class Dropped(ImageSwap):
    kept: int = 0

    def apply(self, exchange: Exchange) -> Request:
        return exchange.request.with_images(exchange.request.images[: self.kept])


@dataclass(frozen=True)
class Reversed(ImageSwap):
    def apply(self, exchange: Exchange) -> Request:
        return exchange.request.with_images(exchange.request.images[::-1])


@dataclass(frozen=True)
class Replaced(ImageSwap):
    images: tuple[tuple[str, tuple[str, ...]], ...]
    """For some exchanges, by id: the URLs of the images that took the place of their own."""

    def apply(self, exchange: Exchange) -> Request:
        return exchange.request.with_images(dict(self.images).get(exchange.id, exchange.request.images))


@dataclass(frozen=True)
class Moved(ImageSwap):
    is_to_the_start: bool
    """Of their message. Otherwise to its end."""

    def apply(self, exchange: Exchange) -> Request:
        request = exchange.request.model_copy(deep=True)
        for image in (image for message in request.messages or () for image in message.images or ()):
            image.place = 0 if self.is_to_the_start else _AFTER_ANY_TEXT
        return request


@dataclass(frozen=True)
class AroundImages(PromptEdit):
    """Other white space at the edges of the images' tokens: text to add, or a number of characters to take away."""

    before: str | int = ""
    after: str | int = ""
    stage = 2

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        vocabulary = card.vocabulary

        def spaces(tokens: Iterable[int]) -> int:
            return len(list(takewhile(lambda token: vocabulary.piece(token).isspace(), tokens)))

        def changed(tokens: list[int], change: str | int, way: int) -> list[int]:
            """`way` is 1 if the image follows them, and -1 if it comes first."""
            text = b"".join(map(vocabulary.piece, tokens)).decode()[::way]
            text = text + change if isinstance(change, str) else text[:-change]
            return vocabulary.encode_continuation(text[::way]) if change else tokens

        for start, end in reversed(_spans(card, exchange, ids)):
            first, last = start - spaces(reversed(ids[:start])), end + spaces(ids[end:])
            before, after = changed(ids[first:start], self.before, 1), changed(ids[end:last], self.after, -1)
            ids = ids[:first] + before + ids[start:end] + after + ids[last:]
        return ids


def _spans(card: ModelCard, exchange: Exchange, ids: list[int]) -> list[tuple[int, int]]:
    """Each reaches from the first to the last special token of some images that no text of the chat parts."""
    if not exchange.request.images:
        return []
    special = image_tokens(card, exchange.request)
    places = [place for place, token in enumerate(ids) if token in special]
    text = card.render(exchange.request.with_images(()).messages or [], exchange.request.template_arguments)
    gaps = [
        (a + 1, b)
        for a, b in pairwise(places)
        if (gap := card.vocabulary.decode(ids[a + 1 : b]).strip()) and gap in text
    ]
    edges = [*places[:1], *(edge for gap in gaps for edge in gap), *(place + 1 for place in places[-1:])]
    return list(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class WithoutMarkers(PromptEdit):
    """Only the placeholders are left of an image's tokens."""

    are_outer_kept: bool
    stage = 2

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        for start, end in reversed(_spans(card, exchange, ids)):
            own = ids[start:end]
            placeholder = max(set(own), key=own.count)
            first, last = ([token] * (self.are_outer_kept and token != placeholder) for token in (own[0], own[-1]))
            ids = [*ids[:start], *first, *[placeholder] * own.count(placeholder), *last, *ids[end:]]
        return ids
