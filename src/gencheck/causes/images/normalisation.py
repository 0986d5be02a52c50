"""Another mean or standard deviation for the pixels: usual values first, then a fit to the logprobs."""

import json
from collections.abc import Iterator

import numpy as np

from gencheck.causes.images.preprocessing import ID, settings_of, with_settings
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.records.exchange import Exchange
from gencheck.records.scores import Floats
from gencheck.stats.mismatch import Residuals

FIELDS = ("image_mean", "image_std")
# What ports of other models have built in: CLIP's, ImageNet's and SigLIP's.
_USUAL = np.array(
    [
        [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]],
        [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]],
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]],
    ]
)
_SHIFTS, _FACTORS = (-0.15, 0.15, -0.4, 0.4), (0.7, 0.45, 1.5, 2.2)
_STEP, _LONGEST_STEP, _MOST_STEPS = 0.06, 0.6, 4  # In deviations, and as the logarithm of their factor.
_PROGRESS = 0.9
_ALL_CHANNELS, _EACH_CHANNEL = np.kron(np.eye(2), np.ones(3)), np.eye(6)


def declared_values(search: SearchRound) -> Floats | None:
    """[mean or deviation, channel]."""
    settings = settings_of(search)
    if not settings.get("do_normalize") or any(settings.get(name) is None for name in FIELDS):
        return None
    return np.array([np.broadcast_to(settings[name], 3) for name in FIELDS], float)


def values_under(search: SearchRound, cause: Cause) -> Floats | None:
    declared, changed = declared_values(search), dict(cause.change.images.settings)
    if declared is None or not changed.keys() & set(FIELDS):
        return None
    return np.array(
        [json.loads(changed[name]) if name in changed else own for name, own in zip(FIELDS, declared, strict=True)]
    )


def _words(values: Floats) -> str:
    return f"{values[0]:.2f}" if np.ptp(values) < 0.005 else f"({', '.join(f'{value:.2f}' for value in values)})"


def _cause(values: Floats, declared: Floats) -> Cause:
    rows = [row for row in (0, 1) if not np.allclose(values[row], declared[row])] or [0]
    what = " and ".join(f"a {('mean', 'standard deviation')[row]} of about {_words(values[row])}" for row in rows)
    own = " and ".join(_words(declared[row]) for row in rows)
    summary = f"The engine normalises pixels with {what}; the model declares {own}."
    params = {"kind": "normalisation", "field": ", ".join(FIELDS[row] for row in rows)}
    params["gguf_key"] = " and ".join(f"clip.vision.{FIELDS[row]}" for row in rows)
    numbers = {name: each[rows].round(3).ravel().tolist() for name, each in (("value", values), ("declared", declared))}
    return Cause(ID, summary, with_settings(**{FIELDS[row]: values[row].tolist() for row in rows}), params | numbers)


def rough(search: SearchRound, exchange: Exchange) -> Iterator[Cause]:
    if (declared := declared_values(search)) is None:
        return
    (mean, deviation), usual = declared, [values for values in _USUAL if not np.allclose(values, declared)]
    moved = [
        [[mean + shift, deviation], [mean, deviation * factor]] for shift, factor in zip(_SHIFTS, _FACTORS, strict=True)
    ]
    halves = [half for values in usual[:1] for half in ([values[0], deviation], [mean, values[1]])]
    for values in (*usual, *halves, *(each for pair in moved for each in pair)):
        yield _cause(np.array(values), declared)


def fitted(search: SearchRound, exchange: Exchange, start: Cause | None, good_enough: float) -> Cause | None:
    """Gauss-Newton steps: with one value for all channels, and then, if that leaves too much, with one for each."""
    declared = declared_values(search)
    if declared is None or not len(search.inputs.mismatch([exchange])):
        return start
    origin = values if start and (values := values_under(search, start)) is not None else declared

    def values_at(point: Floats) -> Floats:
        return np.array([origin[0] + point[:3] * origin[1], origin[1] * np.exp(point[3:])])

    def change_at(point: Floats) -> Cause:
        return _cause(values_at(point), declared)

    def errors(point: Floats) -> Floats:
        return Residuals.of(
            search.scores([search.current + change_at(point).change], [exchange])[0][0]
        ).differences.ravel()

    def noise(cause: Cause) -> float:
        return search.compare([search.current + cause.change], [exchange])[0].after

    def descend(point: Floats, directions: Floats) -> Floats:
        for _ in range(_MOST_STEPS):
            if (before := noise(change_at(point))) <= good_enough:
                break
            slopes = np.stack([errors(point + _STEP * way) - errors(point) for way in directions], axis=1) / _STEP
            step = np.linalg.lstsq(slopes, -errors(point))[0] @ directions
            step *= min(1, _LONGEST_STEP / max(np.abs(step).max(), 1e-9))
            # Far from the answer the slopes hold only nearby, and the step comes out too short.
            point = min((point, point + step, point + 2 * step), key=lambda each: noise(change_at(each)))
            if noise(change_at(point)) > _PROGRESS * before:
                break
        return point

    point = descend(descend(np.zeros(6), _ALL_CHANNELS), _EACH_CHANNEL)
    # The two fields stand in for each other in part, so the one that moved less may not have moved at all.
    as_declared = np.concatenate([(declared[0] - origin[0]) / origin[1], np.log(declared[1] / origin[1])])
    is_free = np.repeat(np.arange(2) == np.abs(point - as_declared).reshape(2, 3).max(axis=1).argmax(), 3)
    simpler = change_at(descend(np.where(is_free, point, as_declared), _EACH_CHANNEL[is_free]))
    return simpler if noise(simpler) <= max(good_enough, noise(change_at(point)) / _PROGRESS**2) else change_at(point)
