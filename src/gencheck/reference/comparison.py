"""Compares the engine's weights with the source model's, tensor by tensor and expert by expert."""

import re
from dataclasses import dataclass, field, replace

from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.reference.damage import BEYOND_ANY_CONVERTER, Damage, damage_in, relative_error, stored_label
from gencheck.reference.loading import empty_model, open_weights, source_weights
from gencheck.reference.streaming import names_in, row_slices
from gencheck.reference.weights import EVERY_ROW, Weights

_MOST_MIXED_UP = 64  # More changed tensors than this are another model.
_LAYER = re.compile(r"\.\d+\.")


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
            damage = next(filter(None, (damage_in(source, name, engine, their_name, rows) for rows in slices)), None)
            is_sure = engine.is_layout_known and source.is_layout_known
        else:  # A tensor of the file that has no place in the model may hold it, fused with others.
            layer = tuple(_LAYER.findall(name)[:1])
            damage, is_sure = (
                Damage(name, "missing"),
                engine.is_layout_known and not (layer and layer in layers_with_others),
            )
        if damage and not is_sure and damage.kind not in BEYOND_ANY_CONVERTER:
            result.not_compared.append(name)
            continue
        result.compared += 1
        if damage:
            found[name] = damage
    changed = [name for name, damage in found.items() if damage.kind == "changed" and theirs[name] == name]
    result.damages = [_as_swap(name, damage, changed, source, engine) for name, damage in found.items()]
    return result


def _as_swap(name: str, damage: Damage, changed: list[str], source: Weights, engine: Weights) -> Damage:
    """Looks among the other changed tensors of the same role or the same layer."""
    if name not in changed or len(changed) > _MOST_MIXED_UP:
        return damage
    seen = engine.tensor(name)
    for other in changed:
        related = _LAYER.sub("", other) == _LAYER.sub("", name) or _LAYER.findall(other) == _LAYER.findall(name)
        if other != name and related:
            expected = source.tensor(other)
            if expected.shape == seen.shape and relative_error(seen, expected) <= damage.allowed:
                return replace(damage, kind="swapped", holds=stored_label(engine, other))
    return damage
