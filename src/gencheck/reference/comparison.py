"""Compares the engine's weights with the source model's, tensor by tensor and expert by expert."""

import re
from dataclasses import dataclass, field, replace

import torch

from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.reference.architecture import is_stack
from gencheck.reference.gguf_weights import GgufWeights
from gencheck.reference.loading import empty_model, open_weights, source_weights
from gencheck.reference.rounding import round_in_blocks
from gencheck.reference.streaming import names_in, row_slices
from gencheck.reference.weights import EVERY_ROW, Weights

# Real quantisers differ from plain rounding in block size and weighting, but not by this much.
_ROOM = 2.5
_UNQUANTISED_BITS, _SIXTEEN_BIT_ERROR = 16, 0.01
_MOST_ERROR_OF_ANY_QUANTISER = 0.8
_MOST_MIXED_UP = 64  # More changed tensors than this are another model.
_BEYOND_ANY_CONVERTER = ("NaN", "zeroed")
_LAYER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Damage:
    tensor: str
    kind: str
    """`NaN`, `zeroed`, `not permuted`, `swapped`, `missing`, `another shape` or `changed`."""
    error: float = 1.0
    allowed: float = 0.0
    holds: str | None = None
    """For `swapped`: the tensor whose values it has."""
    experts: tuple[int, ...] = ()
    """Those that are damaged, if not all of the tensor's are."""


@dataclass
class Comparison:
    damages: list[Damage] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    compared: int = 0


def compare_tensors(card: ModelCard, path: str, listener: Listener) -> Comparison:
    architecture = empty_model(card)
    engine, source = open_weights(path, architecture), source_weights(card, architecture, listener)
    tensors, theirs = architecture.tensors(), names_in(engine, architecture)
    ours = {name: found for name, found in names_in(source, architecture).items() if found in (None, name)}
    if len(lacking := [name for name, found in ours.items() if not found]) > len(ours) / 2:
        raise GencheckError(
            f"{path} cannot be compared with {card.name}, whose safetensors files lack {lacking[0]} and most others; "
            "save the model again with transformers, or check the engine without its weight file."
        )
    claimed = {stored for name in tensors for stored in engine.stored_names(name)}
    layers_with_others = {tuple(_LAYER.findall(stored)[:1]) for stored in engine.contents if stored not in claimed}
    vocabulary_layers = {architecture.embedding.weight, architecture.head.weight}
    result, found = Comparison(not_compared=list(lacking)), dict[str, Damage]()
    for name in (name for name in ours if name not in lacking):
        if their_name := theirs[name]:
            slices = row_slices(tensors[name]) if tensors[name] in vocabulary_layers else [EVERY_ROW]
            damage = next(filter(None, (_compare(source, name, engine, their_name, rows) for rows in slices)), None)
            is_sure = engine.is_layout_known and source.is_layout_known
        else:  # A tensor of the file that has no place in the model may hold it, fused with others.
            layer = tuple(_LAYER.findall(name)[:1])
            damage, is_sure = (
                Damage(name, "missing"),
                engine.is_layout_known and not (layer and layer in layers_with_others),
            )
        if damage and not is_sure and damage.kind not in _BEYOND_ANY_CONVERTER:
            result.not_compared.append(name)
            continue
        result.compared += 1
        if damage:
            found[name] = damage
    changed = [name for name, damage in found.items() if damage.kind == "changed" and theirs[name] == name]
    result.damages = [_as_swap(name, damage, changed, source, engine) for name, damage in found.items()]
    return result


def _error(seen: torch.Tensor, expected: torch.Tensor) -> float:
    return ((seen - expected).norm() / expected.norm().clamp_min(1e-12)).item()


def _compare(source: Weights, name: str, engine: Weights, their_name: str, rows: slice) -> Damage | None:
    expected, seen = source.tensor(name, rows), engine.tensor(their_name, rows)
    if seen.shape != expected.shape:
        return Damage(_label(engine, their_name), "another shape")
    bits = min(source.bits(name), engine.bits(their_name))
    # One damaged expert of a hundred would be lost in the rounding of the others.
    pairs = list(zip(seen, expected, strict=True)) if is_stack(expected) else [(seen, expected)]
    damaged = {number: damage for number, pair in enumerate(pairs) if (damage := _damage(*pair, bits))}
    if not damaged:
        return None
    damage = max(damaged.values(), key=lambda each: (each.kind in _BEYOND_ANY_CONVERTER, each.error))
    if damage.kind == "changed" and isinstance(engine, GgufWeights) and engine.heads_of(their_name):
        is_as_stored = _error(engine.stored(engine.stored_names(their_name)[0]), expected) <= damage.allowed
        damage = replace(damage, kind="not permuted") if is_as_stored else damage
    experts = tuple(damaged) if len(damaged) < len(pairs) else ()
    return replace(damage, tensor=_label(engine, their_name, damage.kind), experts=experts)


def _damage(seen: torch.Tensor, expected: torch.Tensor, bits: float) -> Damage | None:
    if torch.equal(seen, expected):
        return None
    if not seen.isfinite().all():
        return Damage("", "NaN")
    rounding = _error(round_in_blocks(expected, max(2, int(bits - 0.4))), expected) if bits < _UNQUANTISED_BITS else 0
    error, allowed = _error(seen, expected), min(_SIXTEEN_BIT_ERROR + _ROOM * rounding, _MOST_ERROR_OF_ANY_QUANTISER)
    if error <= allowed:
        return None
    # A tensor of the model may be two of the file's, of which one is zeroed.
    is_zeroed = (seen == 0).float().mean() >= 1 / 2 and _error(seen, expected * (seen != 0)) <= allowed
    return Damage("", "zeroed" if is_zeroed else "changed", error, allowed)


def _label(weights: Weights, name: str, kind: str = "") -> str:
    """The file's name for a tensor. Of several that make it up, the one that shows the damage."""
    stored = weights.stored_names(name)
    if len(stored) == 1:
        return stored[0]
    for each in stored if kind in _BEYOND_ANY_CONVERTER else ():
        values = weights.stored(each).float()
        if not values.isfinite().all() or not all(part.any() for part in (values if is_stack(values) else [values])):
            return each
    return " or ".join(stored) if isinstance(weights, GgufWeights) else name


def _as_swap(name: str, damage: Damage, changed: list[str], source: Weights, engine: Weights) -> Damage:
    """Looks among the other changed tensors of the same role or the same layer."""
    if name not in changed or len(changed) > _MOST_MIXED_UP:
        return damage
    seen = engine.tensor(name)
    for other in changed:
        related = _LAYER.sub("", other) == _LAYER.sub("", name) or _LAYER.findall(other) == _LAYER.findall(name)
        if other != name and related:
            expected = source.tensor(other)
            if expected.shape == seen.shape and _error(seen, expected) <= damage.allowed:
                return replace(damage, kind="swapped", holds=_label(engine, other))
    return damage
