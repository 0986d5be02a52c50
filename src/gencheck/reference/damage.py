"""Whether one of the engine's tensors differs from the source model's by more than quantisation explains."""

import math
from dataclasses import dataclass, field, replace

import torch

from gencheck.reference.architecture import is_matrix
from gencheck.reference.gguf_weights import GgufWeights
from gencheck.reference.rounding import levels_of, round_in_blocks
from gencheck.reference.weights import EVERY_ROW, Weights

# Real quantisers differ from plain rounding in block size and weighting, but not by this much.
_ROOM = 2.5
_UNQUANTISED_BITS, _SIXTEEN_BIT_ERROR = 16, 0.01
_MOST_ERROR_OF_ANY_QUANTISER = 0.8
_ROWS_TO_ROUND = 64
_VANISHING = 1e-4  # The weights of unused tokens and dead experts. A float16 scale rounds them to nothing.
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
    rows: slice = field(default_factory=lambda: EVERY_ROW)
    """The piece that shows it."""


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return first.flatten().dot(second.flatten()).item()


def _allowed_error(values: torch.Tensor, bits: float) -> float:
    if bits >= _UNQUANTISED_BITS:
        return _SIXTEEN_BIT_ERROR
    rounding = relative_error(round_in_blocks(values, levels_of(max(2, int(bits - 0.4)))), values)
    return min(_SIXTEEN_BIT_ERROR + _ROOM * rounding, _MOST_ERROR_OF_ANY_QUANTISER)


def relative_error(seen: torch.Tensor, expected: torch.Tensor) -> float:
    return ((seen - expected).norm() / expected.norm().clamp_min(1e-12)).item()


def known_values(seen: torch.Tensor, expected: torch.Tensor, source: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    if not source.is_sample or expected.ndim < 2:
        return seen, expected
    return seen[known := expected != 0], expected[known]


def flaw_in(weights: Weights, name: str, rows: slice) -> Damage | None:
    """What shows without a source. Vectors may well be zero."""
    values = weights.tensor(name, rows)
    if not math.isfinite(_dot(values, values)) and not values.isfinite().all():
        return Damage("", "NaN", rows=rows)
    if not is_matrix(weights.shapes[name]) or name.endswith("bias"):
        return None
    stored = weights.stored_names(name)
    is_of_two = isinstance(weights, GgufWeights) and len(stored) > 1 and values.count_nonzero() <= values.numel() / 2
    is_zero = not all(weights.stored(each, rows).any() for each in stored) if is_of_two else not _dot(values, values)
    return Damage("", "zeroed", rows=rows) if is_zero else None


def damage_in(source: Weights, name: str, engine: Weights, their_name: str, rows: slice) -> Damage | None:
    expected, seen = source.tensor(name, rows), engine.tensor(their_name, rows)
    if seen.shape != expected.shape:
        return Damage("", "another shape")
    if source.is_sample and not seen.isfinite().all():
        return Damage("", "NaN", rows=rows)
    damage = _damage(*known_values(seen, expected, source), min(source.bits(name), engine.bits(their_name)))
    if damage and damage.kind == "changed" and isinstance(engine, GgufWeights) and engine.heads_of(their_name):
        as_stored = engine.stored(engine.stored_names(their_name)[0], rows)
        if relative_error(*known_values(as_stored, expected, source)) <= damage.allowed:
            damage = replace(damage, kind="not permuted")
    return damage and replace(damage, rows=rows)


def _damage(seen: torch.Tensor, expected: torch.Tensor, bits: float) -> Damage | None:
    if torch.equal(seen, expected):
        return None
    difference, size = seen - expected, max(_dot(expected, expected), 1e-24)
    error = math.sqrt(_dot(difference, difference) / size)
    if max(size, error**2 * size) < _VANISHING**2 * seen.numel():
        return None
    if not math.isfinite(error) and not seen.isfinite().all():
        return Damage("", "NaN")
    rows = expected.reshape(-1, expected.shape[-1])
    some_rows = rows[:: 1 + len(rows) // _ROWS_TO_ROUND]  # They mostly settle it.
    if error <= _allowed_error(some_rows, bits) or error <= (allowed := _allowed_error(expected, bits)):
        # Rounding shrinks a tensor by about the square of its error, so a factor on the whole shows far below that.
        factor = 1 + _dot(difference, expected) / size
        most = _SIXTEEN_BIT_ERROR + _ROOM * (error**2 - (factor - 1) ** 2 + error / math.sqrt(seen.numel()))
        return Damage("", "scaled", abs(factor - 1), most) if abs(factor - 1) > most and expected.any() else None
    # A tensor of the model may be two of the file's, of which one is zeroed.
    is_zeroed = (seen == 0).float().mean() >= 1 / 2 and relative_error(seen, expected * (seen != 0)) <= allowed
    return Damage("", "zeroed" if is_zeroed else "changed", error, allowed)


def stored_label(weights: Weights, name: str, damage: Damage | None = None) -> str:
    """The file's name for a tensor. Of several that make it up, the one that shows the damage."""
    stored, is_gguf = weights.stored_names(name), isinstance(weights, GgufWeights)
    if len(stored) == 1:
        return stored[0]
    for each in stored if damage and damage.kind in BEYOND_ANY_CONVERTER else ():
        values = weights.stored(each, damage.rows if damage and is_gguf else EVERY_ROW)
        if not values.isfinite().all() or not values.any():
            return each
    return " or ".join(stored) if is_gguf else name
