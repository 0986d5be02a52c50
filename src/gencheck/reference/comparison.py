"""Compares the engine's weights with the source model's, piece by piece and expert by expert."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool

from gencheck.model.card import ModelCard
from gencheck.model.hub_ranges import REQUESTS_AT_ONCE
from gencheck.records.errors import GencheckError
from gencheck.reference.architecture import is_stack
from gencheck.reference.damage import (
    BEYOND_ANY_CONVERTER,
    Damage,
    damage_in,
    flaw_in,
    known_values,
    relative_error,
    stored_label,
)
from gencheck.reference.loading import empty_model, open_weights, source_weights
from gencheck.reference.streaming import names_in
from gencheck.reference.weights import Weights, pieces_of

_MOST_MIXED_UP = 64  # More changed tensors than this are another model.
_MOST_FLAWS_FOLLOWED = 4
_LAYER = re.compile(r"\.\d+\.")


@dataclass
class Comparison:
    damages: list[Damage] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    compared: int = 0
    is_sample: bool = False
    calibrated: int = 0
    """Tensors that differ, as the quantiser's calibration makes them."""


def flaws_in(card: ModelCard) -> list[Damage]:
    """Of a GGUF file with no source: what no trained tensor has."""
    architecture = empty_model(card)
    weights, found = open_weights(card.name, architecture), []
    for name in dict.fromkeys(filter(None, names_in(weights, architecture).values())):
        pieces = pieces_of(weights.shapes[name], weights.rows_at_once(name))
        damages = [damage for rows in pieces if (damage := flaw_in(weights, name, rows))]
        # A vocabulary may be padded with zeros.
        if is_stack(weights.shapes[name]) or len(damages) == len(pieces) or any(d.kind == "NaN" for d in damages):
            found += [_worst(weights, name, damages, len(pieces))] if damages else []
    return found


def compare_tensors(card: ModelCard, path: str) -> Comparison:
    architecture = empty_model(card)
    engine, source = open_weights(path, architecture), source_weights(card, architecture, is_sample=True)
    tensors, theirs = architecture.tensors(), names_in(engine, architecture)
    ours = {name: found for name, found in names_in(source, architecture).items() if found in (None, name)}
    if len(lacking := [name for name, found in ours.items() if not found]) > len(ours) / 2:
        raise GencheckError(
            f"{path} cannot be compared with {card.name}, whose safetensors files lack {lacking[0]} and most others; "
            "save the model again with transformers, or check the engine without its weight file."
        )
    claimed = {stored for name in tensors for stored in engine.stored_names(name)}
    layers_with_others = {tuple(_LAYER.findall(stored)[:1]) for stored in engine.contents if stored not in claimed}
    result, found = Comparison(not_compared=list(lacking), is_sample=source.is_sample), dict[str, Damage]()
    names = [name for name in ours if name not in lacking]
    damages = _damages(source, engine, {name: their_name for name in names if (their_name := theirs[name])})
    for name in names:
        if theirs[name]:
            damage, is_sure = damages[name], engine.is_layout_known and source.is_layout_known
        else:  # A tensor of the file that has no place in the model may hold it, fused with others.
            layer = tuple(_LAYER.findall(name)[:1])
            damage = Damage(name, "missing")
            is_sure = engine.is_layout_known and not (layer and layer in layers_with_others)
        if damage and engine.is_calibrated and damage.kind in ("changed", "scaled"):
            result.calibrated += 1
        elif damage and not is_sure and damage.kind not in BEYOND_ANY_CONVERTER:
            result.not_compared.append(name)
        else:
            result.compared += 1
            found |= {name: damage} if damage else {}
    changed = [name for name, damage in found.items() if damage.kind == "changed" and theirs[name] == name]
    result.damages = [_as_swap(name, damage, changed, source, engine) for name, damage in found.items()]
    return result


def _damages(source: Weights, engine: Weights, names: dict[str, str]) -> dict[str, Damage | None]:
    """`names` gives the engine's name for each."""
    pieces = {
        name: pieces_of(source.shapes[name], math.lcm(source.rows_at_once(name), engine.rows_at_once(theirs)))
        for name, theirs in names.items()
        if source.shapes[name]
    }
    wanted = {name: _sample(engine, names[name], own) if source.is_sample else own for name, own in pieces.items()}

    def damage_of(name: str) -> Damage | None:
        damages = [
            each for rows in wanted.get(name, ()) if (each := damage_in(source, name, engine, names[name], rows))
        ]
        return _worst(engine, names[name], damages, len(wanted[name])) if damages else None

    if not source.is_sample:
        return {name: damage_of(name) for name in names}
    with ThreadPool(REQUESTS_AT_ONCE) as pool:  # Its threads do not hold up the end of the process.
        return dict(zip(names, pool.imap(damage_of, names), strict=True))


def _sample(engine: Weights, name: str, pieces: Sequence[slice]) -> list[slice]:
    """With those that are zero or NaN in the file, which is read whole. Experts sorted as text first differ at 2."""
    flawed = [place for place, rows in enumerate(pieces) if flaw_in(engine, name, rows)][:_MOST_FLAWS_FOLLOWED]
    usual = (2 % len(pieces), len(pieces) - 1) if is_stack(engine.shapes[name]) else (len(pieces) // 2,)
    return [pieces[place] for place in sorted({*usual, *flawed})]


def _worst(engine: Weights, name: str, damages: list[Damage], pieces: int) -> Damage:
    damage = max(damages, key=lambda each: (each.kind in BEYOND_ANY_CONVERTER, each.error))
    is_of_some = is_stack(engine.shapes[name]) and len(damages) < pieces
    experts = tuple(each.rows.start for each in damages) if is_of_some else ()
    return replace(damage, tensor=stored_label(engine, name, damage), experts=experts)


def _as_swap(name: str, damage: Damage, changed: list[str], source: Weights, engine: Weights) -> Damage:
    """Looks among the other changed tensors of the same role or the same layer."""
    if name not in changed or len(changed) > _MOST_MIXED_UP:
        return damage
    for other in changed:
        related = _LAYER.sub("", other) == _LAYER.sub("", name) or _LAYER.findall(other) == _LAYER.findall(name)
        if other != name and related and source.shapes[other] == source.shapes[name]:
            both = known_values(engine.tensor(name, damage.rows), source.tensor(other, damage.rows), source)
            if relative_error(*both) <= damage.allowed:
                return replace(damage, kind="swapped", holds=stored_label(engine, other))
    return damage
