"""Every candidate cause for a reply to a prompt with images."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gencheck.causes.images import framing, ignored, normalisation, preprocessing
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.records.exchange import Exchange


class Candidate(NamedTuple):
    name: str
    forms: Callable[[SearchRound, Exchange], Iterable[Cause]]
    fit: Callable[[SearchRound, Exchange, Cause | None, float], Cause | None] | None = None
    """Improves on its best form, until the noise is down to the given value."""


FRAMING = Candidate("the tokens around the image", framing.forms_for)
# These need few passes of the vision tower, or none.
QUICK = (
    Candidate("EXIF, transparency and order", preprocessing.of_this_image),
    Candidate("padding to whole patches", preprocessing.letterboxing),
    Candidate("a dropped image", ignored.dropped),
    Candidate("an earlier image", ignored.stale),
)
# The likeliest first.
SLOW = (
    Candidate("a limit on the image's size", preprocessing.limits),
    Candidate("red and blue swapped", preprocessing.edits("channel order", slice(1))),
    Candidate("the processor's switches", preprocessing.switches),
    Candidate("a flipped image", preprocessing.edits("orientation", slice(2))),
    Candidate("the mean and deviation of the pixels", normalisation.rough, normalisation.fitted),
    Candidate("another channel order", preprocessing.edits("channel order", slice(1, None))),
    Candidate("a turned image", preprocessing.edits("orientation", slice(2, None))),
    Candidate("cropping and padding", preprocessing.edits("size")),
)
