"""Whether one of the engine's tensors differs from the source model's by more than quantisation explains."""

import math
from dataclasses import dataclass, replace

import torch

from gencheck.reference.architecture import is_stack
from gencheck.reference.gguf_weights import GgufWeights
from gencheck.reference.rounding import levels_of, round_in_blocks
from gencheck.reference.weights import Weights

# Real quantisers differ from plain rounding in block size and weighting, but not by this much.
_ROOM = 2.5
_UNQUANTISED_BITS, _SIXTEEN_BIT_ERROR = 16, 0.01
_MOST_ERROR_OF_ANY_QUANTISER = 0.8
_ROWS_TO_ROUND = 64
BEYOND_ANY_CONVERTER = ("NaN", "zeroed")


@dataclass(frozen=True)
class Damage:
    tensor: str
    kind: str
    """`NaN`, `zeroed`, `not permuted`, `swapped`, `missing`, `another shape`, `scaled` or `changed`."""
    error: float = 1.0
    allowed: float = 0.0
    holds: str | None = None
    """For `swapped`: the tensor whose values it has."""
    experts: tuple[int, ...] = ()
    """Those that are damaged, if not all of the tensor's are."""


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return first.flatten().dot(second.flatten()).item()


def _allowed_error(values: torch.Tensor, bits: float) -> float:
    if bits >= _UNQUANTISED_BITS:
        return _SIXTEEN_BIT_ERROR
    rounding = relative_error(round_in_blocks(values, levels_of(max(2, int(bits - 0.4)))), values)
    return min(_SIXTEEN_BIT_ERROR + _ROOM * rounding, _MOST_ERROR_OF_ANY_QUANTISER)


def relative_error(seen: torch.Tensor, expected: torch.Tensor) -> float:
    return ((seen - expected).norm() / expected.norm().clamp_min(1e-12)).item()


def damage_in(source: Weights, name: str, engine: Weights, their_name: str, rows: slice) -> Damage | None:
    expected, seen = source.tensor(name, rows), engine.tensor(their_name, rows)
    if seen.shape != expected.shape:
        return Damage(stored_label(engine, their_name), "another shape")
    bits = min(source.bits(name), engine.bits(their_name))
    # One damaged expert of a hundred would be lost in the rounding of the others.
    pairs = list(zip(seen, expected, strict=True)) if is_stack(expected) else [(seen, expected)]
    damaged = {number: damage for number, pair in enumerate(pairs) if (damage := _damage(*pair, bits))}
    if not damaged:
        return None
    damage = max(damaged.values(), key=lambda each: (each.kind in BEYOND_ANY_CONVERTER, each.error))
    if damage.kind == "changed" and isinstance(engine, GgufWeights) and engine.heads_of(their_name):
        is_as_stored = relative_error(engine.stored(engine.stored_names(their_name)[0]), expected) <= damage.allowed
        damage = replace(damage, kind="not permuted") if is_as_stored else damage
    experts = tuple(damaged) if len(damaged) < len(pairs) else ()
    return replace(damage, tensor=stored_label(engine, their_name, damage.kind), experts=experts)


def _damage(seen: torch.Tensor, expected: torch.Tensor, bits: float) -> Damage | None:
    if torch.equal(seen, expected):
        return None
    difference, size = seen - expected, max(_dot(expected, expected), 1e-24)
    error = math.sqrt(_dot(difference, difference) / size)
    if not math.isfinite(error) and not seen.isfinite().all():
        return Damage("", "NaN")
    some_rows = torch.atleast_2d(expected)[:: 1 + len(expected) // _ROWS_TO_ROUND]  # They mostly settle it.
    if error <= _allowed_error(some_rows, bits) or error <= (allowed := _allowed_error(expected, bits)):
        # Rounding shrinks a tensor by about the square of its error, so a factor on the whole shows far below that.
        factor = 1 + _dot(difference, expected) / size
        most = _SIXTEEN_BIT_ERROR + _ROOM * (error**2 - (factor - 1) ** 2 + error / math.sqrt(seen.numel()))
        return Damage("", "scaled", abs(factor - 1), most) if abs(factor - 1) > most and expected.any() else None
    # A tensor of the model may be two of the file's, of which one is zeroed.
    is_zeroed = (seen == 0).float().mean() >= 1 / 2 and relative_error(seen, expected * (seen != 0)) <= allowed
    return Damage("", "zeroed" if is_zeroed else "changed", error, allowed)


def stored_label(weights: Weights, name: str, kind: str = "") -> str:
    """The file's name for a tensor. Of several that make it up, the one that shows the damage."""
    stored = weights.stored_names(name)
    if len(stored) == 1:
        return stored[0]
    for each in stored if kind in BEYOND_ANY_CONVERTER else ():
        values = weights.stored(each).float()
        if not values.isfinite().all() or not all(part.any() for part in (values if is_stack(values) else [values])):
            return each
    return " or ".join(stored) if isinstance(weights, GgufWeights) else name
