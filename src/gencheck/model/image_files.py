"""Opens images, within the size limits. Pillow is imported only when there is one."""

import io
import warnings
from base64 import b64decode
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gencheck.records.errors import GencheckError
from gencheck.records.image import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, base64_in, data_url

if TYPE_CHECKING:
    from PIL.Image import Image

NEEDS_PILLOW = "it needs Pillow: pip install 'gencheck[images]'"
# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_MANY_BYTES = f"is over the limit of {MAX_IMAGE_BYTES // 2**20} MB; make it smaller"
_TOO_MANY_PIXELS = f"is over the limit of {MAX_IMAGE_PIXELS // 10**6} million pixels; make it smaller"


class UnusableImage(GencheckError):
    def __init__(self, message: str, reason: str = "bad-image") -> None:
        super().__init__(message)
        self.reason = reason
        """The ledger's."""


def has_pillow() -> bool:
    return find_spec("PIL") is not None


def open_image(url: str, name: str = "An image") -> "Image":
    """Its size is checked before its pixels are decoded."""
    if not (content := base64_in(url)):
        raise UnusableImage(f"{name} is given by its URL; add --fetch-images if you trust that.", "image-url")
    if len(content) * 3 // 4 > MAX_IMAGE_BYTES + 2:
        raise UnusableImage(f"{name} {_TOO_MANY_BYTES}.")
    if not has_pillow():
        raise UnusableImage(f"{name} cannot be read, since {NEEDS_PILLOW}.", "no-pillow")
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(b64decode(content)), formats=_FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image.load()
    except Image.DecompressionBombError:
        raise UnusableImage(f"{name} {_TOO_MANY_PIXELS}.") from None
    except (OSError, ValueError, SyntaxError):
        raise UnusableImage(f"{name} is damaged, or is not {', '.join(_FORMATS)}; save it as PNG or JPEG.") from None
    if image.mode.startswith(("I", "F")):
        raise UnusableImage(
            f"{name} has over 8 bits a channel, which engines scale differently; save it with 8.", "image"
        )
    return image


def read_image(path: str) -> str:
    """As a data URL."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise GencheckError(f"Cannot read {path} ({error.strerror}); give --image a file on this machine.") from None
    if not 0 < len(content) <= MAX_IMAGE_BYTES:
        raise UnusableImage(f"{path} {_TOO_MANY_BYTES if content else 'is empty; check the path'}.")
    from_content = open_image(data_url(content), path).format or "png"
    return data_url(content, f"image/{from_content.lower().replace('mpo', 'jpeg')}")


def url_of(image: "Image", kind: str = "png", **options: object) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return data_url(file.getvalue(), f"image/{kind}")
