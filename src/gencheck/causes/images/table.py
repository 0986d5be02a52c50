"""Every family of causes for a reply to a prompt with images. Each wave takes more passes of the vision tower."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from gencheck.causes.cause import Cause, Family
from gencheck.causes.images import counts, evidence, framing, ignored, normalisation, preprocessing
from gencheck.causes.trials import Trials
from gencheck.records.exchange import Exchange

_Forms = Callable[[Trials, Exchange], Iterable[Cause]]


def _for_bad_replies(forms: _Forms, trials: Trials) -> Iterator[Cause]:
    """Where the engine counts a prompt's tokens, a form has to give that count."""
    seen = set()
    for exchange in trials.exchanges:
        is_counted, fits = counts.says_something(trials, exchange), counts.fits(trials, exchange)
        for cause in forms(trials, exchange):
            if cause.change not in seen and (not is_counted or counts.fits(trials, exchange, cause.change)):
                seen.add(cause.change)
                # Decoders and resamplers differ, so no form gives the engine's very pixels.
                yield replace(cause, is_counted=is_counted and not fits, is_likeness=True)


def _family(name: str, forms: _Forms, wave: int = 0) -> Family:
    return Family(name, (), forms=partial(_for_bad_replies, forms), wave=wave, illustrate=evidence.illustrate)


FAMILIES = (
    Family("the tokens around the image", (), facts=framing.by_count, illustrate=framing.illustrate),
    _family("EXIF, transparency and order", preprocessing.of_this_image),
    _family("padding to whole patches", preprocessing.letterboxing),
    _family("a dropped image", ignored.dropped),
    replace(_family("an earlier image", ignored.stale), symptoms=ignored.same_replies),
    replace(_family("other tokens around the image", framing.forms_for, 1), illustrate=framing.illustrate),
    replace(_family("a limit on the image's size", preprocessing.limits, 1), symptoms=preprocessing.by_count),
    _family("red and blue swapped", preprocessing.edits("channel order", slice(1)), 1),
    _family("the processor's switches", preprocessing.switches, 2),
    _family("a flipped image", preprocessing.edits("orientation", slice(2)), 2),
    Family("the pixels' mean or deviation", (), dials=normalisation.for_all, wave=3, illustrate=evidence.illustrate),
    Family("those of each channel", (), dials=normalisation.for_each, wave=4, illustrate=evidence.illustrate),
    _family("another channel order", preprocessing.edits("channel order", slice(1, None)), 4),
    _family("a turned image", preprocessing.edits("orientation", slice(2, None)), 4),
    _family("cropping and padding", preprocessing.edits("size"), 4),
)
