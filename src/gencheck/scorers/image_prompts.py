"""The ways in which engines put other images into a prompt, or other tokens around them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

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
    """Other white space at the edges of the images' tokens. None keeps the model's own."""

    before: str | None = None
    after: str | None = None
    stage = 2

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        vocabulary = card.vocabulary

        def is_space(place: int) -> bool:
            return 0 <= place < len(ids) and not vocabulary.piece(ids[place]).strip()

        for start, end in reversed(_spans(card, exchange, ids)):
            if self.after is not None:
                ids = ids[:end] + vocabulary.encode_continuation(self.after) + ids[end + is_space(end) :]
            if self.before is not None:
                ids = ids[: start - is_space(start - 1)] + vocabulary.encode_continuation(self.before) + ids[start:]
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
