"""Rotary position embeddings: another base or scale, the declared scaling not applied, or YaRN done otherwise."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from gencheck.causes.cause import Cause, Dial, Family
from gencheck.causes.trials import Trials
from gencheck.model.card import ModelCard
from gencheck.records.scores import FieldValue, RopeChange
from gencheck.scorers.hypothesis import Hypothesis, changed_model

_FALLBACK_BASE = 1e4  # What most engines use when they do not read the model's.
_RATIOS_OF_A_BASE, _SCALES, _YARN_FACTORS = (0.02, 0.35, 3, 10, 60), (0.25, 0.5, 0.8, 1.3, 2, 3, 4, 8), (2, 4, 8)
_RAMP = {"beta_fast": 32.0, "beta_slow": 1.0}  # YaRN's defaults.

_Parameters = Mapping[str, Any]


def _change(name: str, value: FieldValue, layer_type: str | None = None) -> Hypothesis:
    return changed_model(rope=(RopeChange(name, value, layer_type),))


def _cause(name: str, summary: str, change: Hypothesis, **params: Any) -> Cause:
    """`summary` has a `{}` for the layers that it is about."""
    layer_type = change.model_change.rope[0].layer_type
    where = f" in its {layer_type.replace('_', '-')} layers" if layer_type else ""
    return Cause(name, summary.format(where), change, params | ({"layer_type": layer_type} if layer_type else {}))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _base(layer_type: str | None, declared: float, value: float) -> Cause:
    summary = f"The engine uses RoPE base {_rounded(value):,.0f}{{}}; the model declares {declared:,.0f}."
    change = _change("rope_theta", value, layer_type)
    return _cause("rope-base", summary, change, value=_rounded(value), declared=declared)


def _scale(layer_type: str | None, value: float) -> Cause:
    summary = f"The engine scales RoPE positions down by {value:.3g}{{}}, which the model does not declare."
    return _cause("rope-scale", summary, _change("scale", value, layer_type), value=_rounded(value))


def _yarn(layer_type: str | None, value: float) -> Cause:
    summary = f"The engine applies YaRN RoPE scaling by {value:.3g}{{}}, which the model does not declare."
    return _cause("rope-scale", summary, _change("yarn", value, layer_type), value=_rounded(value), scaling="yarn")


def _factor(layer_type: str | None, declared: _Parameters, value: float) -> Cause:
    kind, factor = declared["rope_type"], declared["factor"]
    summary = f"The engine applies {kind} RoPE scaling by {value:.3g}{{}}; the model declares {factor:g}."
    change = _change("factor", value, layer_type)
    return _cause("rope-scale", summary, change, value=_rounded(value), declared=factor, scaling=kind)


def _field(name: str, declared: FieldValue, value: FieldValue, change: Hypothesis, meaning: str) -> Cause:
    seen, own = (_rounded(each) if isinstance(each, float) else each for each in (value, declared))
    summary = f"The engine behaves as with {name} {json.dumps(seen)}{{}}; the model has {json.dumps(own)}. {meaning}"
    return _cause("config-field", summary, change, field=name, value=seen, declared=own, as_json=json.dumps(own))


def _magnitude(layer_type: str | None, declared: float, value: float) -> Cause:
    meaning = "That is the magnitude of RoPE, whose square scales the attention scores."
    return _field("attention_factor", declared, value, _change("magnitude", value / declared, layer_type), meaning)


def _not_applied(layer_type: str | None, kind: str, factor: float | None) -> Cause:
    summary = f"The engine does not apply the {kind} RoPE scaling that the model declares{{}}."
    change = _change("rope_type", "default", layer_type)
    return _cause("rope-scale", summary, change, value=1.0, declared=factor, scaling=kind)


def _declared(trials: Trials) -> dict[str | None, _Parameters]:
    by_type = dict(trials.inputs.reference.rope_parameters)
    return by_type if len(by_type) != 1 else {None: by_type.popitem()[1]}


def _dials(trials: Trials) -> Iterator[Dial]:
    by_type, siblings = _declared(trials), partial(scaling_forms, trials)
    logarithmic = partial(Dial, is_logarithmic=True, siblings=siblings)
    dials = [
        logarithmic(f"scale {kind}", (1.0,), partial(_scale, kind), _SCALES, step=0.002, kind="rope-scale")
        for kind in dict.fromkeys([None, *by_type] if by_type else [])
    ]
    for kind, declared in by_type.items():
        base, magnitude = float(declared["rope_theta"]), declared["attention_factor"]
        bases = {_FALLBACK_BASE, *(_rounded(base * ratio) for ratio in _RATIOS_OF_A_BASE)}
        bases = (bases | {float(other["rope_theta"]) for other in by_type.values()}) - {base}
        dials.append(logarithmic(f"base {kind}", (base,), partial(_base, kind, base), sorted(bases), kind="rope-base"))
        magnitudes = sorted({1.0, magnitude**2, 0.7 * magnitude, 1.4 * magnitude} - {magnitude})
        dials.append(Dial(f"magnitude {kind}", (magnitude,), partial(_magnitude, kind, magnitude), magnitudes))
        if declared["rope_type"] == "default":  # Model cards suggest YaRN, and engines then apply it to all prompts.
            dials.append(logarithmic(f"yarn {kind}", (1.0,), partial(_yarn, kind), _YARN_FACTORS))
        elif declared["rope_type"] in ("yarn", "llama3") and (factor := declared.get("factor")):
            at, factors = partial(_factor, kind, declared), (factor / 4, factor * 4)
            dials.append(logarithmic(f"factor {kind}", (float(factor),), at, factors))
    return (dial for dial in dials if trials.can(dial.at(2 * dial.declared[0]).change))


def scaling_forms(trials: Trials) -> Iterator[Cause]:
    for layer_type, declared in _declared(trials).items():
        if (kind := declared["rope_type"]) != "default":
            yield _not_applied(layer_type, kind, declared.get("factor"))
        if kind in ("yarn", "llama3") and (factor := declared.get("factor")):
            summary = f"The engine scales RoPE linearly by {factor:g}{{}}; the model declares {kind} scaling."
            yield _cause(
                "rope-scale", summary, _change("rope_type", "linear", layer_type), value=factor, scaling="linear"
            )
        if kind == "longrope":
            summary = "The engine uses LongRoPE's long factors at every length, as one with a long context rightly may."
            params = {"value": declared.get("factor"), "scaling": kind}
            yield Cause("rope-scale", summary, _change("long", True, layer_type), params, "info", "settings")
        if kind == "yarn":
            ramp: dict[str, Any] = {name: declared.get(name) or usual for name, usual in _RAMP.items()}
            others = [(name, own, own * ratio) for name, own in ramp.items() for ratio in (0.25, 0.5, 2, 4)]
            others += [(name, own, _RAMP[name]) for name, own in ramp.items() if own != _RAMP[name]]
            truncates = declared.get("truncate", True)
            for name, own, value in (*others, ("truncate", truncates, not truncates)):
                yield _field(name, own, value, _change(name, value, layer_type), "That moves YaRN's ramp.")


def scaling_not_applied(card: ModelCard) -> list[Cause]:
    return [_not_applied(None, rope.scaling, rope.factor)] if (rope := card.rope) and rope.scaling else []


def likeliest(card: ModelCard) -> Iterator[Cause]:
    if rope := card.rope:
        value = _FALLBACK_BASE if rope.base != _FALLBACK_BASE else 1e6
        summary = f"The engine behaves as with a RoPE base near {value:,.0f}; the model declares {rope.base:,.0f}."
        yield Cause("rope-base", summary, _change("rope_theta", value), {"value": value, "declared": rope.base})
        summary = "The engine behaves as with RoPE positions scaled down by about 2."
        yield Cause("rope-scale", summary, _change("scale", 2.0), {"value": 2})


FAMILY = Family(
    "the RoPE base and scale", ("rope-base", "rope-scale"), dials=_dials, forms=scaling_forms, is_common=True
)
