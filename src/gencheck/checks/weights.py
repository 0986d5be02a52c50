"""The engine's weight file against the source model."""

from collections import defaultdict

from gencheck.checks.base import Judgement, Skip
from gencheck.model.card import ModelCard
from gencheck.records.events import Listener
from gencheck.records.finding import Evidence, Finding, Measure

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


def compare_weights(card: ModelCard, path: str, listener: Listener) -> dict[str, Judgement]:
    from gencheck.reference.comparison import Damage, compare_tensors

    listener.stage("Comparing the weights with the source model")
    by_kind: dict[str, list[Damage]] = defaultdict(list)
    damages, not_compared = compare_tensors(card, path, listener)
    for damage in damages:
        by_kind[damage.kind].append(damage)
    findings = []
    for kind, damaged in by_kind.items():
        names = [damage.tensor + (f" (holds {damage.holds})" if damage.holds else "") for damage in damaged]
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        worst = max(damaged, key=lambda damage: damage.error)
        measures = [Measure(name="relative error", value=worst.error, limit=worst.allowed)] if worst.allowed else []
        findings.append(
            Finding(
                id="weights",
                blame="model" if kind == "another shape" else "engine",
                summary=f"Tensors in the engine's weight file {_WHAT[kind]}: {listed}.",
                params={"value": len(damaged), "kind": kind, "tensors": [damage.tensor for damage in damaged]},
                evidence=Evidence(measures=measures),
            )
        )
    judgements = {NAME: Judgement("each tensor against the source model", findings)}
    if not_compared:
        note = (
            f"{len(not_compared):,} were not compared, such as {not_compared[0]}; the two files store them differently"
        )
        judgements[NOT_COMPARED] = Judgement.of_skip(Skip(note))
    return judgements
