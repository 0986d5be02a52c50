"""The runs that a watch writes: an alarm's, and the summary at its end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gencheck.checks.base import Judgement, finding
from gencheck.judging.pipeline import conclude, list_findings
from gencheck.judging.tally import Tally
from gencheck.judging.verdict import COVERAGE, Doubt
from gencheck.records.coverage import SAVED_REPLIES, Coverage
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.reports.redaction import redacted
from gencheck.watch.metrics import Counts
from gencheck.watch.settings import Watch

COMMAND = "watch"


def with_unexplained(run: Run, watch: Watch) -> Run:
    """For an alarm that the audit of its few replies could not bear out. The detector's evidence stands."""
    summary = "The engine's tokens are further from the model's than their temperature and its precision can explain."
    found = finding("unexplained", summary, run.exchanges)
    others = Judgement("{} replies", [each for each in run.findings if each.id != found.id], counts=(run.replies,))
    tally = Tally(run.coverage, {"audit": others, "replay": replace(others, findings=[found])})
    list_findings(run, tally)
    return conclude(run, tally, watch.options.for_judging())


def without_text(run: Run) -> list[Finding]:
    """Its warnings, which may be kept although they are no alarm."""
    warnings = [found for found in redacted(run).findings if found.severity == "warning"]
    return [found.model_copy(update={"exchanges": []}) for found in warnings]


def summary_of(
    run: Run, watch: Watch, counts: Counts, alarms: Sequence[Run], warnings: Sequence[Finding], doubts: Sequence[str]
) -> Run:
    """The verdict on the whole watch. The only replies in it are the evidence of its alarms."""
    coverage = Coverage.of_counts(Counter({(SAVED_REPLIES, name): count for name, count in counts.outcomes.items()}))
    run.alarm = alarms[0].alarm if alarms else None
    run.exchanges = list({exchange.id: exchange for alarm in alarms for exchange in alarm.exchanges}.values())
    raised = [found for alarm in alarms for found in alarm.findings if found.severity != "info"]
    rare = [_rare(name, count, counts.replies) for name, count in counts.flagged.items() if not alarms]
    judgements = {
        "alarms": Judgement(
            f"{counts.alarms.total() or 'none'} in {counts.replies:,} replies", [*raised, *warnings, *rare]
        )
    }
    list_findings(run, tally := Tally(coverage, judgements))
    run.noise, run.sampling = (alarms[0].noise, alarms[0].sampling) if alarms else (None, [])
    return conclude(run, tally, watch.options.for_judging(), [Doubt(COVERAGE, reason) for reason in doubts])


def with_counts(latest: Run | None, watch: Watch, counts: Counts) -> Run:
    """The summary of a relay some of whose traffic the last judging process did not get."""
    counts.outcomes["behind"] += counts.replies - counts.outcomes.total()
    run, alarms = latest or watch.options.new_run(COMMAND), [latest.model_copy()] if latest and latest.alarm else []
    doubts = [latest.reason] if latest and latest.reason and latest.coverage.judged else []
    if counts.alarms and not alarms:
        doubts.insert(0, f"An alarm was raised before judging stopped; it is in {watch.alarm_folder}.")
    elif not latest:
        doubts.append("Judging had stopped when the watch ended.")
    return summary_of(run, watch, counts, alarms, [f for f in run.findings if f.severity == "warning"], doubts)


def _rare(name: str, count: int, replies: int) -> Finding:
    summary = "Some replies show it, and they raised no alarm."
    fix = "Run gencheck audit on the log, to see those replies and whether the model would write them too."
    found = finding(name, summary, [], severity="info", blame="unknown", out_of=replies, fix=fix)
    found.evidence.seen = count
    return found
