"""How each run counts, and the tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import starmap
from math import inf
from pathlib import Path
from statistics import median

from benchmarks.causes.cases import LADDER_SETUP, RUNGS, Case
from benchmarks.causes.measuring import Measured
from benchmarks.page import findings_in_words, table, write_rows
from benchmarks.scoreboard.peer_scores import KL, TOKEN_DIFR
from benchmarks.scoreboard.results import Summary
from gencheck.records.finding import Finding

Results = Sequence[tuple[Case, Measured]]
_SAME_VALUE = 0.1


def _names(finding: Finding, case: Case) -> bool:
    """Fields that are the same model count as one, if the finding says so."""
    assert case.fault
    field = case.fault.params.get("field")
    return case.fault.is_named_by(finding) or bool(field and finding.id == case.fault.id and field in finding.summary)


def _has_the_value(finding: Finding, case: Case) -> bool:
    assert case.fault
    if case.value is None or not case.fault.is_named_by(finding):  # A field with the same effect has another value.
        return True
    fitted = finding.params.get("value")
    return fitted is not None and abs(fitted - case.value) <= _SAME_VALUE * case.value


def outcome(case: Case, run: Summary) -> str:
    causes = [finding for finding in run.findings if finding.is_cause or finding.id == "weights"]
    if not case.fault:
        is_true = all(finding.id == "kv-cache" and "-ctk" in case.name for finding in causes)
        return run.verdict if is_true and run.verdict != "fail" else "ACCUSED"
    if any(not _names(finding, case) for finding in causes if finding.severity == "error"):
        return "WRONG CAUSE"
    if run.findings and _names(run.findings[0], case):
        return "named" if _has_the_value(run.findings[0], case) else "named, value off"
    return {"pass": "missed", "fail": "caught, not named first"}.get(run.verdict, run.verdict)


def row(case: Case, measured: Measured) -> tuple[object, ...]:
    said = findings_in_words(measured.run.findings, "layer", "part", "field", "value")
    return case.name, outcome(case, measured.run), said, round(measured.own_seconds or 0) or "", measured.reads


def _outcomes(results: Results) -> str:
    counts = Counter(outcome(case, measured.run) for case, measured in results)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _groups(results: Results) -> list[str]:
    return list(dict.fromkeys(case.group for case, _ in results if not case.rung))


def _by_group(results: Results) -> Iterator[tuple[object, ...]]:
    for group in _groups(results):
        own = [(case, measured) for case, measured in results if case.group == group]
        yield group, len(own), _outcomes(own), f"{median(measured.run.tokens for _, measured in own):,.0f}"


def _costs(results: Results) -> Iterator[tuple[object, ...]]:
    for group in _groups(results):
        own = [measured for case, measured in results if case.group == group]
        timed = [(each.own_seconds / each.tokens, each.rates) for each in own if each.own_seconds]
        plain, ours = [each / rate.plain for each, rate in timed], [each / rate.own for each, rate in timed]
        columns = plain, ours, [each.reads for each in own]
        yield group, *(f"{median(each):.3g}; {max(each):.3g}" if each else "not timed" for each in columns)


def _by_healthy_setup(results: Results) -> Iterator[tuple[object, ...]]:
    setups = defaultdict(list)
    for case, measured in results:
        setups[case.name] += [(case, measured)] * (not case.fault)
    for name, own in ((name, own) for name, own in setups.items() if own):
        seen = ([m.sensitivity[kind] for _, m in own if kind in m.sensitivity] for kind in ("rope-base", "layer"))
        yield name, _outcomes(own), *(f"{median(each):.1%}" if each else "" for each in seen)


def _ladder(results: Results) -> Iterator[tuple[object, ...]]:
    """A peer's threshold is its highest score on the healthy runs, and any of its statistics may cross it."""
    healthy = [measured.peers for case, measured in results if case.name == LADDER_SETUP]

    def alarms(peer: str, measured: Measured) -> bool:
        return any(
            score > max((each[peer][name] for each in healthy), default=inf)
            for name, score in measured.peers[peer].items()
        )

    for rung in ((kind, size) for kind, sizes in RUNGS.items() for size in sizes):
        own = [(case, measured) for case, measured in results if case.rung == rung]
        named = sum(outcome(case, measured.run).startswith("named") for case, measured in own)
        peers = (sum(alarms(peer, measured) for _, measured in own) for peer in (TOKEN_DIFR, KL))
        yield f"{rung[0]}, {rung[1]:.1%}", *(f"{count} of {len(own)}" for count in (named, *peers))
    for name, is_faulty in (("Median seconds, with a fault", True), ("Healthy", False)):
        runs = [measured for case, measured in results if measured.peers and bool(case.rung) == is_faulty]
        seconds = [each.run.seconds for each in runs], *[[each.peer_seconds for each in runs]] * 2
        yield name, *(f"{median(each):.0f} s" if each else "not run" for each in seconds)


def section(seed: int, results: Results, drawn: int) -> str:
    parts = (
        f"Seed {seed}." + f" Of its {drawn} runs, {drawn - len(results)} have not been made." * (len(results) < drawn),
        table(("Group", "Runs", "Outcomes", "Median engine tokens"), _by_group(results)),
        table(("Median; most", "Own time, in plain replays", "In gencheck's replays", "Reads"), _costs(results)),
        table(
            ("Fault, and how far off", "gencheck names it", f"{TOKEN_DIFR} sees it", f"The {KL} sees it"),
            _ladder(results),
        ),
    )
    return "\n\n".join(parts)


def write_every_setup(folder: Path, results: Results) -> None:
    faults = starmap(row, ((case, measured) for case, measured in results if case.fault))
    write_rows(folder / "faults.csv", ("Set-up", "Outcome", "Findings", "Own seconds", "Reads"), faults)
    of_healthy = "Set-up", "Outcomes", "Median sensitivity to a RoPE base", "To a block"
    write_rows(folder / "healthy.csv", of_healthy, _by_healthy_setup(results))
