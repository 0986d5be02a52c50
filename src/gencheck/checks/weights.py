"""The engine's weight file against the source model."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gencheck.checks.base import Judgement, Skip
from gencheck.model.card import ModelCard
from gencheck.records.events import Listener
from gencheck.records.finding import Evidence, Finding, Measure

if TYPE_CHECKING:
    from gencheck.reference.comparison import Damage

NAME, NOT_COMPARED = "weights", "other tensors"

_WHAT = {
    "NaN": "hold NaN",
    "zeroed": "are all zero",
    "not permuted": "lack the row permutation that GGUF's attention needs",
    "swapped": "hold another tensor's values",
    "missing": "are missing",
    "another shape": "have another shape",
    "changed": "differ by more than quantisation explains",
}
_UNLOADABLE = ("NaN", "missing", "another shape")
_MOST_LISTED = 3


def compare_weights(card: ModelCard, path: str, listener: Listener) -> dict[str, Judgement]:
    from gencheck.reference.comparison import compare_tensors

    listener.stage("Comparing the weights with the source model")
    comparison, by_kind = compare_tensors(card, path, listener), defaultdict(list)
    for damage in comparison.damages:
        by_kind[damage.kind].append(damage)
    findings = [_finding(kind, damaged) for kind, damaged in by_kind.items()]
    judgements = {NAME: Judgement(f"{comparison.compared:,} tensors against the source model", findings)}
    if left := comparison.not_compared:
        note = f"{len(left):,} were not compared, such as {left[0]}, since the file may store them in another layout"
        judgements[NOT_COMPARED] = Judgement.of_skip(Skip(note))
    return judgements


def can_be_the_reference(judgements: Mapping[str, Judgement]) -> bool:
    """A tensor that was not understood would make the reference wrong, and the engine would get the blame."""
    is_whole = not any(found.params["kind"] in _UNLOADABLE for found in judgements[NAME].findings)
    return is_whole and NOT_COMPARED not in judgements


def _some(items: list[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if (more := len(items[_MOST_LISTED:])) else "")


def _named(damage: "Damage") -> str:
    experts = f" (expert {_some(list(map(str, damage.experts)))})" if damage.experts else ""
    return damage.tensor + (f" (holds {damage.holds})" if damage.holds else experts)


def _finding(kind: str, damaged: list["Damage"]) -> Finding:
    worst = max(damaged, key=lambda damage: damage.error)
    measures = [Measure(name="relative error", value=worst.error, limit=worst.allowed)] if worst.allowed else []
    return Finding(
        id="weights",
        blame="model" if kind == "another shape" else "engine",
        summary=f"Tensors in the engine's weight file {_WHAT[kind]}: {_some(list(map(_named, damaged)))}.",
        params={"value": len(damaged), "kind": kind, "tensors": [damage.tensor for damage in damaged]},
        evidence=Evidence(measures=measures),
    )
