"""The images of the probes, drawn by code from a seed."""

import colorsys
from random import Random

from PIL import Image, ImageDraw, ImageFilter

from gencheck.model.image_files import url_of

_TURNED_RIGHT = 6  # In EXIF.


def _colours(random: Random, count: int) -> list[tuple[int, ...]]:
    """Strong ones, far apart."""
    start = random.random()
    hues = random.sample([start + step / count for step in range(count)], count)
    colours = (colorsys.hsv_to_rgb(hue % 1, random.uniform(0.7, 1), random.uniform(0.55, 1)) for hue in hues)
    return [tuple(round(255 * value) for value in colour) for colour in colours]


def scene(random: Random, width: int, height: int, blur: float = 1.5) -> Image.Image:
    """A row of shapes on a gradient. The edges are soft, so that the choice of a resampler matters little."""
    if height > width:
        return scene(random, height, width, blur).transpose(Image.Transpose.ROTATE_90)
    count = max(2, round(width / height))
    first, second, *colours = _colours(random, count + 2)
    fade = Image.linear_gradient("L").resize((width, height))
    image = Image.composite(Image.new("RGB", fade.size, first), Image.new("RGB", fade.size, second), fade)
    image = Image.blend(image, Image.new("RGB", fade.size, "white"), random.uniform(0.2, 0.7))
    draw = ImageDraw.Draw(image)
    for place, colour in enumerate(colours):
        radius = min(height, width / count) * random.uniform(0.25, 0.45)
        centre = (place + 0.5) * width / count, random.uniform(radius, height - radius)
        draw.regular_polygon((*centre, radius), random.choice((3, 4, 5, 40)), random.randrange(90), colour)
    return image.filter(ImageFilter.GaussianBlur(blur))


def plain(random: Random, width: int, height: int) -> str:
    return url_of(scene(random, width, height))


def transparent(random: Random, width: int, height: int) -> str:
    """Another scene lies hidden under its transparent parts."""
    image, shown = scene(random, width, height), scene(random, width, height).convert("L")
    image.putalpha(shown.point(lambda value: 255 * (value < 140)).filter(ImageFilter.GaussianBlur(1.5)))
    return url_of(image)


def rotated(random: Random, width: int, height: int) -> str:
    """A JPEG file that is stored on its side, as a phone's camera does it."""
    exif = Image.Exif()
    exif[Image.ExifTags.Base.Orientation] = _TURNED_RIGHT
    stored = scene(random, width, height).transpose(Image.Transpose.ROTATE_90)
    return url_of(stored, "jpeg", exif=exif, quality=95, subsampling=0)
