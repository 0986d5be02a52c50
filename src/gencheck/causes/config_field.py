"""The engine takes another value for one field of the model's config."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gencheck.causes.scan import Scan
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.model.gguf_declarations import key_of
from gencheck.records.exchange import Exchange
from gencheck.records.scores import DeclaredField, FieldValue
from gencheck.scorers.hypothesis import Hypothesis, changed_model
from gencheck.stats import thresholds
from gencheck.stats.mismatch import logprob_factor, mismatch_of, spread, with_factor

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")
_NEAR, _FAR = 1.2, (0.6, 2, 0.25, 4, 8)
# A field such as an epsilon has no effect until it is off by orders of magnitude.
_NO_EFFECT_NATS, _MAGNITUDES, _REACH = 0.5, (30, 300, 3000), 50
_TOLERANCE = 0.004
_FITTED, _SAME_NOISE, _SAME_NUMBER = 3, 1.03, 0.015
# The fields that only scale the logits, each with the power at which it does so.
_LOGIT_FIELDS = {"logits_scaling": -1, "logit_scale": 1}


class _Fit(NamedTuple):
    gain: float
    field: DeclaredField
    value: FieldValue


def _assume(field: DeclaredField, value: FieldValue) -> Hypothesis:
    return changed_model(fields=((field.name, value),))


def _simplest(value: float) -> float:
    """The shortest number that a fit cannot tell from it."""
    numbers = (float(f"{value:.{digits}g}") for digits in (1, 2, 3))
    return next(number for number in numbers if abs(number - value) <= _SAME_NUMBER * abs(value))


def _cause(search: SearchRound, field: DeclaredField, value: FieldValue) -> Cause:
    seen, declared = json.dumps(value), json.dumps(field.value)
    summary = f"The engine behaves as with {field.name} {seen}; the model declares {declared}."
    if "expert" in field.name and "per_tok" in field.name:
        summary = f"The engine routes to {seen} experts; the model declares {declared} ({field.name})."
    params: dict[str, Any] = {"field": field.name, "value": value, "declared": field.value, "as_json": declared}
    if search.card and (key := key_of(search.card.declared("model_type"), field.name)):
        params |= {"gguf_key": key, "gguf_value": f"{type(field.value).__name__}:{declared}"}
    return Cause("config-field", summary, _assume(field, value), params)


def _alternatives(field: DeclaredField) -> list[FieldValue]:
    """transformers' default, off, and the nearest others. The first two show whether the field matters."""
    value = field.value
    if isinstance(value, bool):
        values: list[FieldValue] = [not value]
    elif isinstance(value, int):
        values = [value - 1, value + 1, value // 2, 2 * value]
    elif isinstance(value, float):
        values = [_NEAR * value, 1.0, None]
    else:
        values = list(_ACTIVATIONS) if "act" in field.name else []
    return [other for other in dict.fromkeys([*values, field.default]) if other != value]


def _best_among(
    search: SearchRound, field: DeclaredField, values: Sequence[FieldValue], exchanges: Sequence[Exchange]
) -> _Fit:
    values = [value for value in values if search.can(_assume(field, value))]
    found = search.compare([search.current + _assume(field, value) for value in values], exchanges)
    fits = [_Fit(each.gain, field, value) for each, value in zip(found, values, strict=True)]
    return max(fits, key=lambda fit: fit.gain, default=_Fit(0, field, field.value))


def _scanned(
    search: SearchRound, field: DeclaredField, starts: Sequence[float], exchanges: Sequence[Exchange], replays: int
) -> _Fit:
    declared = float(field.value or 0)
    scan = Scan(search, lambda x: search.current + _assume(field, declared * (1 + x)), exchanges, _REACH)
    scan.replay([start / declared - 1 for start in starts])
    if max(map(abs, scan.gains.values())) < _NO_EFFECT_NATS:
        scan.replay([ratio - 1 for ratio in _MAGNITUDES])
    scan.refine(replays, _TOLERANCE * (1 + scan.best), lowest=-1)
    return _Fit(scan.gains[scan.best], field, declared * (1 + scan.best))


def _sifted(search: SearchRound, field: DeclaredField) -> _Fit:
    fit = _best_among(search, field, _alternatives(field), search.sample)
    if not isinstance(field.value, float) or not field.value:
        return fit
    scanned = _scanned(search, field, [_NEAR * field.value], search.sample, 3)
    if search.noise > search.inputs.calibration.four_bit_limit:
        starts = [float(scanned.value or 0), *(ratio * field.value for ratio in _FAR)]
        scanned = _scanned(search, field, starts, search.sample, 3)
    return max(fit, scanned, key=lambda each: each.gain)


def _refined(search: SearchRound, start: _Fit) -> _Fit:
    field, value = start.field, start.value
    best = _best_among(search, field, [value], search.choosing)
    while type(value) is int and type(field.value) is int:
        best = _best_among(search, field, [value, value - 1, value + 1], search.choosing)
        if best.value == value:
            break
        value = best.value
    if not isinstance(value, float) or not isinstance(field.value, float) or not field.value or not value:
        return best
    scanned = _scanned(search, field, [value, 1.03 * value], search.choosing, 3)
    fitted = float(scanned.value or 0)
    usual = (number for number in (field.default, 1.0) if isinstance(number, float))
    simplest = next((number for number in usual if abs(number - fitted) < 2 * _SAME_NUMBER * number), _simplest(fitted))
    return scanned._replace(value=simplest)


def _fields(search: SearchRound, *, are_counts: bool) -> list[DeclaredField]:
    taken = {name for name, _ in search.current.model_change.fields}
    return [
        field
        for field in search.inputs.reference.config_fields()
        if field.name not in (*taken, *_LOGIT_FIELDS)
        and (type(field.value) is int) == are_counts
        and any(search.can(_assume(field, value)) for value in _alternatives(field)[:2])
    ]


def counts(search: SearchRound) -> list[Cause]:
    """The whole numbers, such as the experts for each token."""
    starts = (_best_among(search, f, _alternatives(f), search.choosing) for f in _fields(search, are_counts=True))
    fits = [_refined(search, start) for start in starts if start.gain > 0]
    best = max(fits, key=lambda fit: fit.gain, default=None)
    return [_cause(search, best.field, best.value)] if best and best.value != best.field.value else []


def propose(search: SearchRound) -> list[Cause]:
    fields = _fields(search, are_counts=False)
    sifted = sorted((_sifted(search, field) for field in fields), key=lambda fit: -fit.gain)[:_FITTED]
    fits = [_refined(search, fit) for fit in sifted if fit.gain > max(1, sifted[0].gain / 3)]
    if not (fits := [fit for fit in fits if fit.gain > 0 and fit.value != fit.field.value]):
        return []
    # Under RMSNorm, a larger embedding is the same model as smaller residuals.
    slack = max(
        0.03 * max(fit.gain for fit in fits), 2 * math.log(_SAME_NOISE) * len(search.inputs.choices(search.choosing))
    )
    alike = [fit for fit in fits if fit.gain > max(each.gain for each in fits) - slack * search.has_logprobs - 2]
    first, *others = sorted(alike, key=lambda fit: (fit.value != fit.field.default, len(f"{fit.value}".strip("0."))))
    cause = _cause(search, first.field, first.value)
    also = "".join(f" {fit.field.name} {fit.value} for {fit.field.value} has the same effect." for fit in others)
    return [replace(cause, summary=cause.summary + also)]


def scaled_logits(search: SearchRound) -> list[Cause]:
    """It changes no greedy token, and the mismatch allows for a slope, so it has a test of its own."""
    replies = [rows for rows in search.inputs.noise_rows(search.exchanges) if len(mismatch_of([rows]))]
    if not search.has_logprobs or not replies:
        return []
    factor = logprob_factor(replies)
    flattened = mismatch_of([with_factor(scores, factor) for scores in replies]).size / spread(replies)
    if abs(math.log(factor + 1e-9)) < thresholds.LEAST_LOGPROB_FACTOR + flattened or flattened > 0.5:
        return []
    for field in search.inputs.reference.config_fields():
        if field.name in _LOGIT_FIELDS and isinstance(field.value, int | float):
            value = _simplest(field.value / factor ** _LOGIT_FIELDS[field.name])
            return [replace(_cause(search, field._replace(value=float(field.value)), value), is_reported=True)]
    summary = f"The engine's logprobs are those of the model at a temperature of {factor:.2f}, which was not asked for."
    params = {"value": round(factor, 3)}
    return [Cause("logprobs", summary, Hypothesis(logprob_factor=factor), params, "warning", is_reported=True)]
