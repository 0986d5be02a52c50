"""Small copies of an image as it was sent, and as the model seems to have got it."""

import numpy as np
from PIL import Image, ImageOps

from gencheck.causes.cause import Cause
from gencheck.causes.images import counts, normalisation
from gencheck.causes.trials import Trials
from gencheck.model.image_files import open_image, url_of
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, ImageDifference
from gencheck.scorers.hypothesis import NO_FAULT

_BOX, _MOST_IMAGES = (360, 240), 4


def illustrate(trials: Trials, exchange: Exchange, cause: Cause, evidence: Evidence) -> None:
    evidence.images = _side_by_side(trials, exchange, cause)


def _side_by_side(trials: Trials, exchange: Exchange, cause: Cause) -> ImageDifference | None:
    """None for a cause that cannot be replayed."""
    if (change := cause.change) == NO_FAULT:
        return None
    seen = change.image_swap.apply(exchange) if change.image_swap else exchange.request
    shown = [_small(counts.processor_of(trials).image(url, change.images)) for url in seen.images[:_MOST_IMAGES]]
    declared, used = normalisation.declared_values(trials), normalisation.values_under(trials, cause)
    if declared is not None and used is not None:
        pixels = [(np.asarray(image) / 255 - used[0]) / used[1] * declared[1] + declared[0] for image in shown]
        shown = [Image.fromarray((255 * each.clip(0, 1)).astype(np.uint8)) for each in pixels]
    elif change.images.settings:  # Fewer tokens hold less detail.
        share = counts.image_length(trials, exchange, change) / max(1, counts.image_length(trials, exchange))
        shown = [
            ImageOps.scale(image, min(1, share) ** 0.5).resize(image.size, Image.Resampling.NEAREST) for image in shown
        ]
    sent = [
        _small(ImageOps.exif_transpose(open_image(url)).convert("RGBA"))
        for url in exchange.request.images[:_MOST_IMAGES]
    ]
    return ImageDifference(sent=list(map(url_of, sent)), seen=list(map(url_of, shown)))


def _small(image: Image.Image) -> Image.Image:
    """A new image, so that it takes no metadata of the user's file along."""
    return Image.fromarray(np.asarray(ImageOps.contain(image, _BOX)))
