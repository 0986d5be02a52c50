"""The engine's weight file against the source model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gencheck.checks.base import Judgement
from gencheck.model.card import ModelCard
from gencheck.model.gguf_file import read_gguf
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.finding import Evidence, Finding, Measure
from gencheck.records.skips import Skip

if TYPE_CHECKING:
    from gencheck.reference.damage import Damage

NAME, NOT_COMPARED = "weights", "other tensors"
BY_A_SAMPLE = ", by a few rows of each"
CALIBRATED = "others differ, as a quantiser's calibration makes them"

_WHAT = {
    "NaN": "hold NaN",
    "zeroed": "are all zero",
    "not permuted": "lack the row permutation that GGUF's attention needs",
    "swapped": "hold another tensor's values",
    "missing": "are missing",
    "another shape": "have another shape",
    "scaled": "are scaled",
    "changed": "differ by more than quantisation explains",
}
_UNLOADABLE = ("NaN", "missing", "another shape")
_MOST_LISTED = 3


def compare_weights(
    card: ModelCard, path: str, listener: Listener, *, is_engine_here: bool = False
) -> dict[str, Judgement]:
    from gencheck.reference.comparison import compare_tensors
    from gencheck.reference.matmul import half_the_threads

    listener.stage("Comparing the weights with the source model")
    with half_the_threads() if is_engine_here else nullcontext():
        comparison = compare_tensors(card, path)
    note = f"{comparison.compared:,} tensors against the source model{BY_A_SAMPLE * comparison.is_sample}"
    if comparison.calibrated:
        note += f"; {comparison.calibrated:,} {CALIBRATED}"
    judgements = {NAME: Judgement(note, _findings(comparison.damages))}
    if left := comparison.not_compared:
        note = f"{len(left):,} were not compared, such as {left[0]}, since the file may store them in another layout"
        judgements[NOT_COMPARED] = Judgement.of_skip(Skip(note))
    return judgements


def look_for_flaws(card: ModelCard, listener: Listener, *, is_engine_here: bool = False) -> dict[str, Judgement]:
    """In a GGUF file that is its own reference, where the replay would repeat them."""
    from gencheck.reference.comparison import flaws_in
    from gencheck.reference.matmul import half_the_threads

    listener.stage("Reading the weights")
    with half_the_threads() if is_engine_here else nullcontext():
        findings = _findings(flaws_in(card))
    for zeroed in (finding for finding in findings if finding.params["kind"] == "zeroed"):
        zeroed.severity, zeroed.blame = "warning", "unknown"
        note = "some merged models have such tensors, so only the source model can tell"
        return {NAME: Judgement(note, findings, outcome="inconclusive")}
    return {NAME: Judgement("no tensor is all zero or holds NaN", findings)}


def look_for_nan(engine: EngineInfo) -> dict[str, Judgement]:
    """In the norms and biases of the GGUF file that the engine says it serves, if that is on this machine.

    Some kernels turn a NaN into an ordinary number, and the noise that this adds may be less than rounding's.
    """
    try:
        file = read_gguf(Path(engine.weight_file or ""))
        if file.weight_bytes != engine.weight_bytes:
            return {}
        vectors = [name for name, tensor in file.tensors.items() if len(tensor.shape) == 1]
        damaged = [name for name in vectors if np.isnan(file.values(name)).any()]
    except GencheckError:
        return {}
    return {NAME: Judgement("its norms and biases", [_of_tensors("NaN", damaged, damaged)])} if damaged else {}


def can_be_the_reference(judgements: Mapping[str, Judgement]) -> bool:
    """A tensor that was not understood would make the reference wrong, and the engine would get the blame."""
    is_whole = not any(found.params["kind"] in _UNLOADABLE for found in judgements[NAME].findings)
    return is_whole and NOT_COMPARED not in judgements


def _findings(damages: Sequence["Damage"]) -> list[Finding]:
    kinds = dict.fromkeys(damage.kind for damage in damages)
    return [_finding(kind, [damage for damage in damages if damage.kind == kind]) for kind in kinds]


def _some(items: list[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if (more := len(items[_MOST_LISTED:])) else "")


def _named(damage: "Damage") -> str:
    experts = f" (expert {_some(list(map(str, damage.experts)))})" if damage.experts else ""
    return damage.tensor + (f" (holds {damage.holds})" if damage.holds else experts)


def _finding(kind: str, damaged: list["Damage"]) -> Finding:
    worst = max(damaged, key=lambda damage: damage.error)
    measures = [Measure(name="relative error", value=worst.error, limit=worst.allowed)] if worst.allowed else []
    return _of_tensors(kind, [damage.tensor for damage in damaged], list(map(_named, damaged)), measures)


def _of_tensors(kind: str, tensors: list[str], shown: list[str], measures: Sequence[Measure] = ()) -> Finding:
    return Finding(
        id="weights",
        blame="model" if kind == "another shape" else "engine",
        summary=f"Tensors in the engine's weight file {_WHAT[kind]}: {_some(shown)}.",
        params={"value": len(tensors), "kind": kind, "tensors": tensors},
        evidence=Evidence(measures=list(measures)),
    )
