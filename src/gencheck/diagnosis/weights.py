"""The engine's weight file against the source model."""

from collections import defaultdict

from gencheck.model.card import ModelCard
from gencheck.records.events import Listener
from gencheck.records.finding import Evidence, Finding, Measure

_WHAT = {
    "NaN": "hold NaN",
    "zeroed": "are all zero",
    "not permuted": "lack the row permutation that GGUF's attention needs",
    "swapped": "hold another tensor's values",
    "missing": "are missing",
    "another shape": "have another shape",
    "changed": "differ by more than quantisation explains",
}


def compare_weights(card: ModelCard, path: str, listener: Listener) -> list[Finding]:
    from gencheck.reference.comparison import Damage, damaged_tensors

    listener.stage("Comparing the weights with the source model")
    by_kind: dict[str, list[Damage]] = defaultdict(list)
    for damage in damaged_tensors(card, path, listener):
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
    return findings
