"""The runs that a watch writes: an alarm's, and the summary at its end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gencheck.auditing.batch_judge import checks_for
from gencheck.checks.base import Judgement, finding
from gencheck.examination import Source, examine
from gencheck.judging.pipeline import conclude, list_findings
from gencheck.judging.tally import Tally
from gencheck.judging.verdict import COVERAGE, Doubt
from gencheck.records.coverage import SAVED_REPLIES, Coverage
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.reports.redaction import redacted
from gencheck.scorers.observations import Observations
from gencheck.watch.metrics import Counts
from gencheck.watch.settings import Watch

COMMAND = "watch"
MOST_ALARMS_KEPT = 8


class _TextAlone(Source):
    def __init__(self, run: Run, inputs: Observations, watch: Watch) -> None:
        super().__init__(run, checks_for(run.exchanges), watch.options.for_judging(), Listener())
        self._inputs = inputs

    def inputs(self) -> Observations:
        return self._inputs


def of_the_text_alone(inputs: Observations, watch: Watch) -> Run:
    run = watch.options.new_run(COMMAND)
    run.engine, run.exchanges = inputs.engine, list(inputs.exchanges)
    return examine(_TextAlone(run, inputs, watch))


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


def with_counts(latest: Run | None, watch: Watch, counts: Counts, alarms: Sequence[Run], *, has_died: bool) -> Run:
    """The summary of a relay some of whose traffic the last judging process did not get."""
    counts.outcomes["behind"] += counts.replies - counts.outcomes.total()
    run = latest or watch.options.new_run(COMMAND)
    doubts = [latest.reason] if latest and latest.reason and latest.coverage.judged else []
    if not latest:
        doubts.append("Judging had stopped when the watch ended.")
    elif has_died:
        doubts.append("Judging stopped during the watch, and what it had against the engine by then is lost.")
    if alarms and not latest:
        run.engine, run.reference = alarms[-1].engine, alarms[-1].reference
    return summary_of(run, watch, counts, alarms, [f for f in run.findings if f.severity == "warning"], doubts)


def _rare(name: str, count: int, replies: int) -> Finding:
    summary = "Some replies show it, and they raised no alarm."
    fix = "Run gencheck audit on the log, to see those replies and whether the model would write them too."
    found = finding(name, summary, [], severity="info", blame="unknown", out_of=replies, fix=fix)
    found.evidence.seen = count
    return found
