"""Compares the engine's weights with the source model's, tensor by tensor."""

import re
from dataclasses import dataclass

import torch

from gencheck.model.card import ModelCard
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.reference.loading import empty_model, source_weights
from gencheck.reference.rounding import round_in_blocks
from gencheck.reference.streaming import row_slices
from gencheck.reference.weights import EVERY_ROW, GgufWeights, SafetensorsWeights, Weights, open_weights

# Real quantisers differ from plain rounding in block size and weighting, but not by this much.
_ROOM = 2.5
_SIXTEEN_BIT_ERROR = 0.01
_MOST_ERROR_OF_ANY_QUANTISER = 0.8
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


def compare_tensors(card: ModelCard, path: str, listener: Listener) -> tuple[list[Damage], list[str]]:
    """The damaged tensors, and the names of those that could not be compared."""
    source, engine, model = source_weights(card, listener), open_weights(path), empty_model(card)
    vocabulary_layers = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    lacking = [name for name, _ in model.named_parameters() if not source.stored_name(name)]
    if len(lacking) > len(list(model.parameters())) / 2:
        raise GencheckError(
            f"{path} cannot be compared with {card.name}, whose safetensors files lack {lacking[0]} and most others; "
            "save the model again with transformers, or check the engine without its weight file."
        )
    found: dict[str, Damage] = {}
    for name, parameter in model.named_parameters():
        if not source.stored_name(name):
            continue
        if not engine.stored_name(name):
            found[name] = Damage(name, "missing")
            continue
        is_large = any(parameter is layer for layer in vocabulary_layers)
        for rows in row_slices(parameter) if is_large else [EVERY_ROW]:
            if damage := _compare(name, source, engine, rows):
                found[name] = damage
                break
    # Experts are stored one by one, and joined only as the model loads.
    used = {source.stored_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    apart = (
        [n for n in source.stored_names if n not in used] if lacking and isinstance(source, SafetensorsWeights) else []
    )
    not_compared = [name for name in apart if not engine.stored_name(name)] if apart else lacking
    for name in apart:
        if name not in not_compared and (damage := _compare(name, source, engine, EVERY_ROW)):
            found[name] = damage
    changed = [name for name, damage in found.items() if damage.kind == "changed"]
    return [_as_swap(name, damage, changed, source, engine) for name, damage in found.items()], not_compared


def _error(seen: torch.Tensor, expected: torch.Tensor) -> float:
    return float((seen - expected).norm() / expected.norm().clamp_min(1e-12))


def _compare(name: str, source: Weights, engine: Weights, rows: slice) -> Damage | None:
    expected, seen, stored = source.tensor(name, rows), engine.tensor(name, rows), engine.stored_name(name) or name
    if seen.shape != expected.shape:
        return Damage(stored, "another shape")
    if not seen.isfinite().all():
        return Damage(stored, "NaN")
    bits = min(source.bits(name), engine.bits(name))
    rounding = _error(round_in_blocks(expected, max(2, int(bits - 0.4))), expected) if bits < 16 else 0
    error, allowed = _error(seen, expected), min(_SIXTEEN_BIT_ERROR + _ROOM * rounding, _MOST_ERROR_OF_ANY_QUANTISER)
    if error <= allowed:
        return None
    if not seen.any():
        return Damage(stored, "zeroed", error, allowed)
    interleaved = isinstance(engine, GgufWeights) and engine.heads_of(name)
    if interleaved and _error(torch.from_numpy(engine.file.values(stored)), expected) <= allowed:  # type: ignore[attr-defined]
        return Damage(stored, "not permuted", error, allowed)
    return Damage(stored, "changed", error, allowed)


def _as_swap(name: str, damage: Damage, changed: list[str], source: Weights, engine: Weights) -> Damage:
    """Looks among the other changed tensors of the same role or the same layer."""
    if damage.kind != "changed" or len(changed) > 64:  # That many is another model, not a mix-up.
        return damage
    seen = engine.tensor(name)
    for other in changed:
        related = _LAYER.sub("", other) == _LAYER.sub("", name) or _LAYER.findall(other) == _LAYER.findall(name)
        if other != name and related:
            expected = source.tensor(other)
            if expected.shape == seen.shape and _error(seen, expected) <= damage.allowed:
                return Damage(damage.tensor, "swapped", damage.error, damage.allowed, engine.stored_name(other))
    return damage
