"""The model gets the image that was sent, but prepared otherwise than its own processor does it."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gencheck.causes.cause import Cause
from gencheck.causes.images import counts
from gencheck.causes.trials import Trials
from gencheck.model import image_edits
from gencheck.model.image_files import open_image
from gencheck.records.exchange import Exchange
from gencheck.records.image import ImageChange
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.scorers.image_prompts import Reversed

ID = "image-preprocessing"
_TILING = re.compile("split|patch|tile|scan|thumbnail|crops")
_NORMALISATION = re.compile("normal|rescale")
_MOST_DOUBLINGS, _HALVINGS_OF_A_STEP = 12, 7
_MOST_PIXEL_VALUES, _OTHER_IMAGES = 20_000_000, 3
_SMALL_MISCOUNT = 0.1  # Of the image's tokens. A tile more or less is more than this.
_LIMIT_FIX = "If the engine's limit on an image's size or tokens was not set on purpose, remove it."


def settings_of(trials: Trials) -> dict[str, Any]:
    return counts.processor_of(trials).settings


def with_settings(**values: object) -> Hypothesis:
    return Hypothesis(images=ImageChange(settings=tuple((name, json.dumps(value)) for name, value in values.items())))


def _edit(kind: str, name: str, **more: Any) -> Cause:
    return Cause(
        ID, f"The model gets the image {name}.", Hypothesis(images=ImageChange((name,))), {"kind": kind}, **more
    )


def edits(kind: str, part: slice = slice(None)) -> Callable[[Trials, Exchange], Iterator[Cause]]:
    return lambda _trials, _exchange: (_edit(kind, name) for name in image_edits.NAMES_BY_KIND[kind][part])


def of_this_image(trials: Trials, exchange: Exchange) -> Iterator[Cause]:
    """Those that only its EXIF data, its transparency or a second image allow."""
    images = list(map(open_image, exchange.request.images))
    if any(map(image_edits.is_turned_by_exif, images)):
        fix = "Turn photos upright before you send them, as Pillow's ImageOps.exif_transpose does."
        yield _edit("orientation", image_edits.EXIF_IGNORED, severity="warning", fix=fix)
    if any(map(image_edits.is_transparent, images)):
        on_white, on_black, on_grey = edits("alpha")(trials, exchange)
        summary = "The engine lays a transparent image on white. Others drop the alpha channel; both are usual."
        yield replace(on_white, summary=summary, severity="info")
        fix = "Lay transparent images on white before you send them."
        # A GIF has no colour under its transparent parts, and some decoders give black there.
        is_usual = all(image.format == "GIF" for image in images)
        yield replace(on_black, severity="info") if is_usual else replace(on_black, fix=fix)
        yield replace(on_grey, fix=fix)
    if len(images) > 1:
        summary = "The model gets the images of a request in reverse order."
        yield Cause(ID, summary, Hypothesis(image_swap=Reversed()), {"kind": "order"})


def letterboxing(trials: Trials, _: Exchange) -> Iterator[Cause]:
    """A warning, since the model still gets the whole image."""
    if counts.processor_of(trials).has_a_free_grid:
        fix = "Update the engine, or resize images to whole patches before you send them."
        yield _edit("size", image_edits.LETTERBOXED, severity="warning", fix=fix)


def _kind_of(name: str) -> str:
    return "normalisation" if _NORMALISATION.search(name) else "tiling" if _TILING.search(name) else "size"


def _setting(name: str, value: object, declared: object, change: Hypothesis, **more: Any) -> Cause:
    summary = (
        f"The engine prepares images as if {name} were {json.dumps(value)}; the model declares {json.dumps(declared)}."
    )
    return Cause(
        ID, summary, change, {"kind": _kind_of(name), "field": name, "value": value, "declared": declared}, **more
    )


def switches(trials: Trials, exchange: Exchange) -> Iterator[Cause]:
    for name, value in settings_of(trials).items():
        if isinstance(value, bool) and "rgb" not in name:
            yield _setting(name, not value, value, with_settings(**{name: not value}))


def limits(trials: Trials, exchange: Exchange) -> Iterator[Cause]:
    """Each limit on the size or on the tiles, at a value that gives the engine's count. An operator may set these."""
    if not counts.is_miscounted(trials, exchange):
        return
    settings = settings_of(trials)
    sizes = settings.get("size") if isinstance(settings.get("size"), dict) else {}
    fields = [("size", key, value) for key, value in (sizes or {}).items()]
    fields += [(name, "", value) for name, value in settings.items() if name.startswith(("min_", "max_"))]
    for name, key, declared in fields:

        def change(value: int, name: str = name, key: str = key) -> Hypothesis:
            return with_settings(**{name: settings[name] | {key: value} if key else value})

        if type(declared) is int and (value := _value_that_fits(trials, exchange, declared, change)):
            field = f"{name}.{key}" if key else name
            yield _setting(field, value, declared, change(value), severity="warning", blame="settings", fix=_LIMIT_FIX)


def _value_that_fits(
    trials: Trials, exchange: Exchange, declared: int, change: Callable[[int], Hypothesis]
) -> int | None:
    """It doubles or halves the value until the count is passed, and then bisects. Other images narrow it down."""
    others = [other for other in trials.replies if other is not exchange and counts.is_miscounted(trials, other)]
    is_more, near, far, misses = (counts.surplus(trials, exchange) or 0) > 0, declared, None, dict[int, int]()
    for step in range(_MOST_DOUBLINGS + _HALVINGS_OF_A_STEP):
        value = (near + far) // 2 if far else near * 2 if is_more else near // 2
        more = counts.surplus(trials, exchange, change(value)) if value else None
        if more is None or (step >= _MOST_DOUBLINGS and not far):
            break
        if abs(more) <= counts.slack(exchange):
            each = [more, *(counts.surplus(trials, other, change(value)) or 0 for other in others[:_OTHER_IMAGES])]
            misses[value], more = sum(map(abs, each)), sum(each)
        if not more or (not far and _pixel_values(trials, exchange, change(value)) > _MOST_PIXEL_VALUES):
            break
        near, far = (value, far) if (more > 0) == is_more else (near, value)
    return min(misses, key=lambda value: misses[value], default=None)


def _pixel_values(trials: Trials, exchange: Exchange, change: Hypothesis) -> int:
    assert trials.card
    return counts.processor_of(trials).size_of(
        trials.card.processor_input(exchange.request, (trials.current + change).images)
    )


def by_count(trials: Trials, _found: Sequence[Cause]) -> Iterator[Cause]:
    """For a count that no form explains."""
    if miscounted := [exchange for exchange in trials.off if counts.is_miscounted(trials, exchange)]:
        ids = frozenset(exchange.id for exchange in miscounted)
        if by_a_limit := next(limits(trials, miscounted[0]), None):  # The engine may only round it otherwise.
            yield replace(by_a_limit, change=Hypothesis(), excludes=ids, is_unconfirmed=True)
        else:
            yield from counts.shown_by(trials, _other_count(trials, miscounted[0]), ids)


def _other_count(trials: Trials, exchange: Exchange) -> Cause:
    own, more = counts.image_length(trials, exchange), counts.surplus(trials, exchange) or 0
    sizes = " and ".join("{} by {}".format(*open_image(url).size) for url in exchange.request.images)
    summary = f"The engine makes {own + more:,} tokens of {sizes} pixels, where the model's processor makes {own:,}."
    if abs(more) < _SMALL_MISCOUNT * own:
        summary += " So it puts other tokens around the image."
        return Cause("chat-template", summary, params={"part": "images", "tokens": own + more})
    is_tiled = any(value is True and _TILING.search(name) for name, value in settings_of(trials).items())
    return Cause(ID, summary, params={"kind": "tiling" if is_tiled else "size", "value": own + more, "declared": own})
