"""The probes that have images, which are drawn by code from a seed."""

import colorsys
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageStat

from gencheck.model.image_edits import EXIF_IGNORED, edited
from gencheck.model.image_files import open_image, url_of
from gencheck.records.request import Request

WIDE, SAME_TEXT, TWO_IMAGES = "wide", "the same text with another image", "two images"

_TURNED_RIGHT = 6  # In EXIF.
# Odd numbers of pixels. A model that cuts tiles makes few of a narrow image, and each costs as much as an image.
_WIDE, _TINY = (533, 131), (29, 7)
_QUESTIONS = (
    "Describe this image in detail.",
    "Describe each shape in this image, with its colour and its place, in detail.",
    "Write a long description of this picture for someone who cannot see it.",
    "What colours and shapes do you see here? Describe them in detail.",
    "Explain in detail what is in the picture, from one end to the other.",
)
_COMPARISONS = ("Describe the first image in detail, and then the second.", "Describe both images in detail, in order.")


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


def _on_its_side(random: Random) -> str:
    """A JPEG file as a phone's camera stores it."""
    exif = Image.Exif()
    exif[Image.ExifTags.Base.Orientation] = _TURNED_RIGHT
    return url_of(scene(random, *_WIDE[::-1]), "jpeg", exif=exif, quality=95, subsampling=0)


def _with_holes(random: Random, image: Image.Image) -> str:
    """Its colours stay under the transparent parts."""
    shape, image = scene(random, *image.size).convert("L"), image.copy()
    middle = ImageStat.Stat(shape).median[0]
    image.putalpha(shape.point(lambda value: 255 * (value < middle)).filter(ImageFilter.GaussianBlur(1.5)))
    return url_of(image)


def probes(random: Random) -> dict[str, Request]:
    """Several show the same pixels, so that the reference's vision tower runs on only four images."""
    turned, other = _on_its_side(random), scene(random, *_WIDE)
    wide, tall = (url_of(edited(open_image(turned), edits)) for edits in ((), (EXIF_IGNORED,)))
    same, *questions = random.sample(_QUESTIONS, len(_QUESTIONS))
    asked = {
        WIDE: (same, [wide]),
        SAME_TEXT: (same, [url_of(other)]),
        "tall": (questions[0], [tall]),
        "tiny": (questions[1], [url_of(scene(random, *_WIDE).resize(_TINY, Image.Resampling.BOX))]),
        "transparent": (questions[2], [_with_holes(random, other)]),
        "turned by EXIF": (questions[3], [turned]),
        TWO_IMAGES: (random.choice(_COMPARISONS), [url_of(other), wide]),
    }
    return {name: Request.chat(text, temperature=0).adding_images(urls) for name, (text, urls) in asked.items()}
