"""The engine takes another value for one field of the model's config."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from gencheck.causes.cause import Cause, Dial, Family
from gencheck.causes.trials import Trials
from gencheck.model.card import THRESHOLD, ModelCard
from gencheck.model.gguf_declarations import key_of
from gencheck.records.scores import DeclaredField, FieldValue
from gencheck.scorers.hypothesis import changed_model

ID = "config-field"
# The fields that only scale the logits, each with the power at which it does so.
LOGIT_FIELDS = {"logits_scaling": -1, "logit_scale": 1}

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")
_RATIOS, _RATIOS_OF_AN_EPSILON, _LARGEST_EPSILON = (0.25, 0.6, 1.7, 4), (0.1, 30, 300, 3000), 1e-3
_FULL, _LONGEST_PERIOD = "full_attention", 8


def cause_of(card: ModelCard | None, field: DeclaredField, value: FieldValue) -> Cause:
    shown = float(f"{value:.4g}") if isinstance(value, float) else value
    seen, declared = json.dumps(shown), json.dumps(field.value)
    summary = f"The engine behaves as with {field.name} {seen}; the model declares {declared}."
    if "expert" in field.name and "per_tok" in field.name:
        summary = f"The engine routes to {seen} experts; the model declares {declared} ({field.name})."
    elif isinstance(value, tuple) and isinstance(field.value, tuple):
        ours, theirs = (_full_layers(kinds) for kinds in (value, field.value))
        summary = f"The engine gives full attention to {ours}; the model's {field.name} gives it to {theirs}."
    params: dict[str, Any] = {"field": field.name, "value": json.loads(seen), "declared": json.loads(declared)}
    params["as_json"] = declared
    if card and (key := key_of(card.declared("model_type"), field.name)):
        params |= {"gguf_key": key, "gguf_value": f"{type(field.value).__name__}:{declared}"}
    cause = Cause(ID, summary, changed_model(fields=((field.name, value),)), params)
    if type(value) is not int:
        return cause
    others = [other for other in (value - 1, value + 1) if other != field.value]
    return replace(cause, neighbours=lambda: [cause_of(card, field, other) for other in others])


def _full_layers(kinds: tuple[str, ...]) -> str:
    full = [str(layer) for layer, kind in enumerate(kinds) if kind == _FULL]
    if len(full) in (0, len(kinds)):
        return "every layer" if full else "no layer"
    return f"layers {', '.join(full[:3])}{' and so on' * (len(full) > 3)}" if full[1:] else f"layer {full[0]}"


def _fields(trials: Trials) -> list[DeclaredField]:
    return [field for field in trials.inputs.reference.config_fields() if field.name not in LOGIT_FIELDS]


def _dials(trials: Trials) -> Iterator[Dial]:
    for field in _fields(trials):
        if isinstance(value := field.value, float) and value > 0:
            is_epsilon = value < _LARGEST_EPSILON  # It has no effect until it is off by orders of magnitude.
            step, at = 1.0 if is_epsilon else 0.01, partial(cause_of, trials.card, field)
            usual = [each for each in (field.default, 1.0) if isinstance(each, float) and not is_epsilon]
            coarse = {*(float(f"{value * r:.3g}") for r in (_RATIOS_OF_AN_EPSILON if is_epsilon else _RATIOS)), *usual}
            if trials.can(at(value * (1 + step)).change):
                yield Dial(field.name, (value,), at, sorted(coarse - {value}), step=step, kind=field.name)


def _alternatives(field: DeclaredField) -> list[FieldValue]:
    """transformers' default, off, and the nearest others."""
    value = field.value
    if isinstance(value, tuple):
        return _patterns(value)
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value - 1, value + 1, value // 2, 2 * value, 1, field.default]
    return [None] if isinstance(value, float) else [*_ACTIVATIONS * ("act" in field.name), field.default]


def _patterns(declared: tuple[str, ...]) -> list[FieldValue]:
    """Every nth layer has full attention, as ports have it built in."""
    if len(others := set(declared) - {_FULL}) != 1:
        return []
    (other,), layers = others, range(len(declared))
    periods = [(period, first) for period in range(1, _LONGEST_PERIOD + 1) for first in {0, period - 1}]
    return [(other,) * len(layers), *(tuple(_FULL if n % p == f else other for n in layers) for p, f in periods)]


def _forms(trials: Trials) -> Iterator[Cause]:
    for field in _fields(trials):
        values = (value for value in dict.fromkeys(_alternatives(field)) if value != field.value)
        yield from (cause_of(trials.card, field, value) for value in values)


def forms_on_long_prompts(trials: Trials) -> Iterator[Cause]:
    return (c for c in _forms(trials) if THRESHOLD.search(c.params["field"]) or c.params["field"] == "layer_types")


FAMILY = Family("the fields of the config", (ID,), dials=_dials, forms=_forms)
