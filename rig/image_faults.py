"""Changes for a proxy to make to the images of chat requests."""

import io
from base64 import b64decode, b64encode
from collections.abc import Callable

from PIL import Image

from rig.loopback import Body

Change = Callable[[Body], None]


def _images(body: Body) -> list[Body]:
    contents = [turn["content"] for turn in body.get("messages", ()) if isinstance(turn["content"], list)]
    return [part["image_url"] for content in contents for part in content if part["type"] == "image_url"]


def editing(edit: Callable[[Image.Image], Image.Image]) -> Change:
    """The EXIF data is kept."""

    def change(body: Body) -> None:
        for part in _images(body):
            image = Image.open(io.BytesIO(b64decode(part["url"].partition(",")[2])))
            edit(image).save(file := io.BytesIO(), "png", exif=image.getexif())
            part["url"] = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"

    return change


swap_channels = editing(lambda image: Image.merge(image.mode, [*image.split()[2::-1], *image.split()[3:]]))


def drop_images(body: Body) -> None:
    for turn in body.get("messages", ()):
        if isinstance(turn["content"], list):
            turn["content"] = [part for part in turn["content"] if part["type"] != "image_url"]


def reverse_images(body: Body) -> None:
    for part, url in zip(_images(body), [part["url"] for part in _images(body)][::-1], strict=True):
        part["url"] = url


def repeating_the_last_image() -> Change:
    last: list[str] = []

    def change(body: Body) -> None:
        for part in _images(body):
            last[:], part["url"] = [part["url"]], (last or [part["url"]])[0]

    return change
