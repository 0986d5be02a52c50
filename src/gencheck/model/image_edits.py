"""What may happen to an image before the model's processor gets it."""

import math
from collections.abc import Callable, Sequence

from PIL import Image, ImageOps

_Edit = Callable[[Image.Image], Image.Image]
_Transpose = Image.Transpose

EXIF_IGNORED = "with its EXIF orientation ignored"
LETTERBOXED = "with thin black bars, where the model's processor stretches it to whole patches"
"""The processor makes this one, since it depends on the size that it chooses."""
ON_WHITE = "on a white background"
_BACKGROUNDS = {ON_WHITE: "white", "on a black background": "black", "on a grey background": "grey"}


def _channels(order: str) -> _Edit:
    return lambda image: Image.merge("RGB", [image.getchannel(name) for name in order])


def _transposed(method: Image.Transpose) -> _Edit:
    return lambda image: image.transpose(method)


def _padded(colour: str, centring: float) -> _Edit:
    return lambda image: ImageOps.pad(image, (max(image.size),) * 2, color=colour, centering=(centring,) * 2)


# By kind. Each name completes "The model gets the image …".
_OF_RGB: dict[str, dict[str, _Edit]] = {
    "channel order": {
        **{f"as {order}, not RGB": _channels(order) for order in ("BGR", "GRB", "RBG", "BRG", "GBR")},
        "in shades of grey": lambda image: image.convert("L").convert("RGB"),
    },
    "orientation": {
        "upside down": _transposed(_Transpose.FLIP_TOP_BOTTOM),
        "mirrored": _transposed(_Transpose.FLIP_LEFT_RIGHT),
        "with its rows as columns": _transposed(_Transpose.TRANSPOSE),
        "turned to the left": _transposed(_Transpose.ROTATE_90),
        "turned to the right": _transposed(_Transpose.ROTATE_270),
        "turned by 180 degrees": _transposed(_Transpose.ROTATE_180),
    },
    "size": {
        "stretched to a square": lambda image: image.resize((max(image.size),) * 2),
        "cropped to a square": lambda image: ImageOps.fit(image, (min(image.size),) * 2),
        "padded to a square with black": _padded("black", 0.5),
        "padded to a square with grey": _padded("grey", 0.5),
        "padded to a square with white": _padded("white", 0.5),
        "in the corner of a black square": _padded("black", 0),
    },
}
_BY_NAME = {name: edit for edits in _OF_RGB.values() for name, edit in edits.items()}
NAMES_BY_KIND = {kind: list(edits) for kind, edits in _OF_RGB.items()} | {"alpha": list(_BACKGROUNDS)}


def is_turned_by_exif(image: Image.Image) -> bool:
    return image.getexif().get(Image.ExifTags.Base.Orientation, 1) != 1


def is_transparent(image: Image.Image) -> bool:
    return image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def edited(image: Image.Image, edits: Sequence[str] = ()) -> Image.Image:
    """In RGB. With no edits it is as transformers loads it: turned as its EXIF data says, and without its alpha."""
    image = image if EXIF_IGNORED in edits else ImageOps.exif_transpose(image)
    for colour in [_BACKGROUNDS[name] for name in edits if name in _BACKGROUNDS]:
        image = Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA"))
    image = image.convert("RGB")
    for name in edits:
        image = _BY_NAME[name](image) if name in _BY_NAME else image
    return image


def letterboxed(image: Image.Image, size: tuple[int, int], resample: int | None) -> Image.Image:
    scale = min(wanted / own for wanted, own in zip(size, image.size, strict=True))
    width, height = (min(wanted, math.ceil(own * scale)) for wanted, own in zip(size, image.size, strict=True))
    canvas = Image.new("RGB", size)
    canvas.paste(image.resize((width, height), resample), ((size[0] - width) // 2, (size[1] - height) // 2))
    return canvas
