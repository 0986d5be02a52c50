"""Another mean or standard deviation for the pixels."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gencheck.causes.cause import Cause, Dial, Family
from gencheck.causes.fitting import Suspect, fit
from gencheck.causes.images.preprocessing import ID, settings_of, with_settings
from gencheck.causes.trials import Trials
from gencheck.records.scores import Floats, Mask

FIELDS = ("image_mean", "image_std")
# What ports of other models have built in: CLIP's, ImageNet's and SigLIP's.
_USUAL = np.array(
    [
        [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]],
        [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]],
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]],
    ]
)
_LEAST, _TOKENS = 0.01, 480
_SHIFTS, _FACTORS = (-0.3, -0.15, 0.15, 0.4), (0.45, 0.7, 1.5, 2.2)


def declared_values(trials: Trials) -> Floats | None:
    """[mean or deviation, channel]."""
    settings = settings_of(trials)
    if not settings.get("do_normalize") or any(settings.get(name) is None for name in FIELDS):
        return None
    return np.array([np.broadcast_to(settings[name], 3) for name in FIELDS], float)


def values_under(trials: Trials, cause: Cause) -> Floats | None:
    declared, changed = declared_values(trials), dict(cause.change.images.settings)
    if declared is None or not changed.keys() & set(FIELDS):
        return None
    return np.array(
        [json.loads(changed[name]) if name in changed else own for name, own in zip(FIELDS, declared, strict=True)]
    )


def _words(values: Floats) -> str:
    return f"{values[0]:.2f}" if np.ptp(values) < 0.005 else f"({', '.join(f'{value:.2f}' for value in values)})"


def _cause(values: Floats, declared: Floats) -> Cause:
    changed = [row for row in (0, 1) if not np.allclose(values[row], declared[row])] or [0]
    rows = [row for row in changed if np.abs(values[row] - declared[row]).max() >= _LEAST] or changed
    what = " and ".join(f"a {('mean', 'standard deviation')[row]} of about {_words(values[row])}" for row in rows)
    own = " and ".join(_words(declared[row]) for row in rows)
    summary = f"The engine normalises pixels with {what}; the model declares {own}."
    params = {"kind": "normalisation", "field": ", ".join(FIELDS[row] for row in rows)}
    params["gguf_key"] = " and ".join(f"clip.vision.{FIELDS[row]}" for row in rows)
    numbers = {name: each[rows].round(3).ravel().tolist() for name, each in (("value", values), ("declared", declared))}
    return Cause(ID, summary, with_settings(**{FIELDS[row]: values[row].tolist() for row in changed}), params | numbers)


def _dial(declared: Floats, name: str, is_free: Mask, starts: Sequence[Floats]) -> Dial:
    """The values of the free places are turned. A single one stands for all three channels."""
    size = 1 if name.endswith("for all") else int(is_free.sum())

    def at(*values: float) -> Cause:
        changed = declared.copy()
        changed[is_free] = values if size > 1 else declared[is_free] + values[0] - declared[is_free][0]
        cause = _cause(np.maximum(changed, _LEAST * (declared > 0)), declared)
        is_rough = size == 1 and np.ptp(declared[is_free]) > 0  # The engine may have one value for all channels.
        return replace(cause, refit=partial(by_channel, changed)) if is_rough else cause

    def by_channel(start: Floats, trials: Trials) -> Cause | None:
        dial = _dial(declared, "each channel", is_free, [])
        suspect = Suspect.at(Family(name, (ID,)), dial, tuple(start[is_free].tolist()))
        return next((each.cause for each in fit(trials, [suspect], _TOKENS)), None)

    coarse = [
        tuple(each[is_free][:size].tolist()) for each in starts if not np.allclose(each[is_free], declared[is_free])
    ]
    return Dial(name, tuple(declared[is_free][:size].tolist()), at, coarse)


def _of_one_field(declared: Floats, how: str) -> Iterator[Dial]:
    shifted, stretched = [declared + shift for shift in _SHIFTS], [declared * factor for factor in _FACTORS]
    for row, starts in enumerate((shifted, stretched)):
        is_free = np.repeat(np.arange(2)[:, None] == row, 3, axis=1)
        yield _dial(declared, f"{FIELDS[row]} {how}", is_free, [np.maximum(each, _LEAST) for each in starts])


def for_all(trials: Trials) -> Iterator[Dial]:
    if (declared := declared_values(trials)) is not None:
        yield from _of_one_field(declared, "for all")


def for_each(trials: Trials) -> Iterator[Dial]:
    if (declared := declared_values(trials)) is not None:
        yield from _of_one_field(declared, "for each")
        yield _dial(declared, "both", np.ones((2, 3), bool), list(_USUAL))
