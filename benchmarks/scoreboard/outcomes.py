"""How a run of gencheck counts: for each fault of its set-up, or as a healthy one."""

from typing import Literal

from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.faults import KNOWN, Fault
from benchmarks.scoreboard.results import Summary
from gencheck.records.finding import Finding

OfAFault = Literal["caught", "only a warning", "inconclusive", "missed"]
OfAHealthyRun = Literal["pass", "inconclusive", "false alarm"]


def news(case: Case, run: Summary, fault: Fault | None = None) -> list[Finding]:
    """The findings, less those that the engine's other faults and defaults account for."""
    others = (*KNOWN.get(run.adapter, ()), *case.known, *case.faults)
    return [
        finding
        for finding in run.findings
        if (fault and fault.is_named_by(finding)) or not any(other.is_named_by(finding) for other in others)
    ]


def of_a_fault(case: Case, run: Summary, fault: Fault) -> OfAFault:
    """Among several faults, only its own finding catches it. A setting that the user can turn off needs no error."""
    own = list(filter(fault.is_named_by, run.findings))
    counted = own if len(case.faults) > 1 else news(case, run, fault)
    if any(finding.severity == "error" for finding in counted) or any(finding.blame == "settings" for finding in own):
        return "caught"
    return "inconclusive" if run.verdict == "inconclusive" else "only a warning" if counted else "missed"


def is_named_first(case: Case, run: Summary, fault: Fault) -> bool:
    return any(map(fault.is_named_by, news(case, run, fault)[:1]))


def has_a_wrong_cause(case: Case, run: Summary) -> bool:
    """An error names a cause that the engine does not have."""
    return any(finding.is_cause for finding in _other_errors(case, run))


def has_a_second_error(case: Case, run: Summary, fault: Fault) -> bool:
    """The fault is named, and a further error, such as a symptom of it, accuses the engine of something else."""
    return any(map(fault.is_named_by, run.findings)) and not all(each.is_cause for each in _other_errors(case, run))


def _other_errors(case: Case, run: Summary) -> list[Finding]:
    return [finding for finding in news(case, run) if finding.severity == "error"]


def of_a_healthy_run(case: Case, run: Summary) -> OfAHealthyRun:
    """An inconclusive run may warn of the noise that it cannot explain, which accuses nobody."""
    is_doubt = run.verdict == "inconclusive"
    if run.verdict == "fail" or any(not (is_doubt and finding.id == "unexplained") for finding in news(case, run)):
        return "false alarm"
    return "inconclusive" if is_doubt else "pass"
