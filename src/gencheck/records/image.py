"""An image in a request, and the ways in which an engine may show it to the model."""

from base64 import b64encode
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gencheck.records.base import Record

MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 20 * 2**20, 50_000_000
BASE64 = ";base64,"


def data_url(content: bytes | str, media_type: str = "image/png") -> str:
    """`content` is the file, or its base64. Engines go by the content, so a wrong media type does no harm."""
    return f"data:{media_type}{BASE64}{content if isinstance(content, str) else b64encode(content).decode()}"


def base64_in(url: str) -> str | None:
    """None for an image that has to be fetched."""
    return (url.partition(BASE64)[2] or None) if url.startswith("data:") else None


class Image(Record):
    url: str
    """A data URL, or where the image is to be fetched."""
    place: int = 0
    """How many of its message's text parts come before it."""


@dataclass(frozen=True)
class ImageChange:
    """Another way to preprocess images."""

    edits: tuple[str, ...] = ()
    """Made before the model's processor gets the image. model/image_edits.py has their names."""
    settings: tuple[tuple[str, str], ...] = ()
    """Other settings of the processor, with their values in JSON."""
    rounding: str | None = None
    """A precision to simulate in the vision tower."""

    def __add__(self, other: Self) -> Self:
        settings = tuple(sorted((dict(self.settings) | dict(other.settings)).items()))
        return replace(
            self, edits=self.edits + other.edits, settings=settings, rounding=other.rounding or self.rounding
        )


class ProcessorInput(NamedTuple):
    text: str
    """The rendered chat, with one placeholder for each image."""
    urls: tuple[str, ...]
    change: ImageChange = ImageChange()
