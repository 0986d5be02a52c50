"""Calibrate, judge, conclude: the steps of an examination. lint shares the last."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gencheck.causes.diagnosis import Diagnosis, diagnose
from gencheck.checks import agreement, drift, end_token, errors, images, sampler, text
from gencheck.checks.base import Check, Judgement, require_training_for
from gencheck.checks.table import CHECKS
from gencheck.judging import ledger
from gencheck.judging.clock import Clock
from gencheck.judging.doubts import doubts_of, next_command
from gencheck.judging.findings import for_the_report
from gencheck.judging.not_checked import not_checked
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.judging.verdict import COVERAGE, Doubt, Remedy, decide
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.precision import Precision
from gencheck.records.run import CaseResult, CheckResult, Run
from gencheck.records.skips import Skip
from gencheck.scorers.measuring import calibrated
from gencheck.scorers.observations import Observations

NEEDS_MODEL = "it needs --model"
CAUSES = "causes"


@dataclass(frozen=True)
class Criteria:
    """What the user has said about the judging."""

    precision: Precision | None = None
    only: Sequence[str] = ()
    clock: Clock = field(default_factory=Clock)
    rerun: Rerun = field(default_factory=Rerun)


def calibrate(
    inputs: Observations,
    criteria: Criteria,
    listener: Listener,
    earlier: Diagnosis | None = None,
    *,
    is_last_round: bool = True,
) -> Diagnosis:
    """Measures the noise and looks for its causes. Every judge then reads the result."""
    if not inputs.scorer:
        return Diagnosis(inputs)
    if not inputs.knows_the_model:
        return Diagnosis(calibrated(inputs, criteria.precision))
    listener.stage("Replaying the replies through the reference")
    inputs.scored(inputs.main_replies)
    stuck = text.stuck_replies(inputs := calibrated(inputs, criteria.precision))
    if stuck and text.writes_one_token(inputs):
        return Diagnosis(
            inputs, not_tried=("none is looked for, since the engine writes one token whatever the prompt",)
        )
    with criteria.clock.running() as deadline:
        return diagnose(inputs, deadline, listener, earlier, is_last_round=is_last_round, stuck=stuck)


def with_images_calibrated(inputs: Observations, criteria: Criteria, listener: Listener) -> Observations:
    """The same for replies to prompts with images, on top of the causes that the others showed."""
    if not inputs.knows_the_model or not inputs.on_images.scored(inputs.on_images.main_replies):
        return replace(inputs, images=None)
    from gencheck.causes.images.diagnosis import diagnose_images

    certain, inputs = inputs.images.certain if inputs.images else (), replace(inputs, images=None)
    with criteria.clock.running() as deadline:
        return replace(inputs, images=diagnose_images(inputs, certain, criteria.precision, deadline, listener))


def judge(
    inputs: Observations, checks: Sequence[Check], listener: Listener, not_asked: Mapping[str, Skip] = {}
) -> Tally:
    """Replies to prompts with images are judged whichever checks were asked for."""
    checks = [*checks, *[images.CHECK] * bool(checks and inputs.images and images.CHECK not in checks)]
    tally = Tally(judgements=_judged(inputs, checks, listener, not_asked))
    if inputs.knows_the_model and any(exchange.request.images for exchange in inputs.exchanges):
        of_any_reply = (end_token.CHECK, text.CHECK, sampler.CHECK) if inputs.images else (text.CHECK,)
        tally += Tally(judgements=_judged(inputs.on_images, [c for c in checks if c in of_any_reply], listener, {}))
    judgements = tally.judgements
    made = {name for name, judgement in judgements.items() if judgement.outcome == "made"}
    outcomes = {name: outcome for judgement in judgements.values() for name, outcome in judgement.outcomes.items()}
    return Tally.of(ledger.entries(inputs.exchanges, inputs.scorer, made, outcomes), judgements)


def _judged(
    inputs: Observations, checks: Sequence[Check], listener: Listener, not_asked: Mapping[str, Skip]
) -> dict[str, Judgement]:
    judgements = {}
    for number, check in enumerate(checks, 1):
        if check.judge:
            listener.stage(f"Judging: {check.name}, check {number} of {len(checks)}")
            try:
                if check.name in not_asked:
                    raise not_asked[check.name]
                require_training_for(check, inputs.card)
                if (check.needs_reference and not inputs.scorer) or (
                    check.needs_the_model and not inputs.knows_the_model
                ):
                    raise Skip(NEEDS_MODEL)
                judgements[check.name] = check.judge(inputs)
            except Skip as skip:
                judgements[check.name] = Judgement.of_skip(skip)
    return judgements


def tally_of_causes(diagnosis: Diagnosis, weights: Mapping[str, Judgement]) -> Tally:
    """The search and the comparison of the weights are made once, however many batches are judged."""
    if not diagnosis.inputs.knows_the_model:
        return Tally(judgements={CAUSES: Judgement.of_skip(Skip(NEEDS_MODEL)), **weights})
    tried = "those that could be tried" if diagnosis.not_tried else "prompt, positions, penalties, layers and config"
    judgements = {CAUSES: Judgement(tried, diagnosis.findings, sensitivity=diagnosis.sensitivity), **weights}
    if diagnosis.not_tried:
        judgements["other causes"] = Judgement.of_skip(Skip("; ".join(diagnosis.not_tried)))
    return Tally(judgements=judgements)


def _judgements(tally: Tally) -> dict[str, Judgement]:
    """In the order of the table of checks, in whatever order they were made."""
    judgements, order = dict(tally.judgements), [check.name for check in CHECKS]
    if tally.troubled or agreement.NAME in judgements:
        with suppress(Skip):
            judgements[errors.NAME] = errors.judge(tally.coverage, tally.troubled)
    return dict(sorted(judgements.items(), key=lambda item: order.index(item[0]) if item[0] in order else len(order)))


def list_findings(run: Run, tally: Tally) -> None:
    """Before the follow-up, which adds to them."""
    judgements = _judgements(tally).values()
    run.noise = next((judgement.noise for judgement in judgements if judgement.noise), None)
    run.sensitivity = next((dict(each.sensitivity) for each in judgements if each.sensitivity), {})
    run.rollouts = next((each.rollouts for each in judgements if each.rollouts), None)
    run.sampling = [reading for judgement in judgements for reading in judgement.sampling]
    run.findings = for_the_report((found for judgement in judgements for found in judgement.findings), run, run.noise)


def conclude(run: Run, tally: Tally, criteria: Criteria, doubts: Sequence[Doubt] = ()) -> Run:
    """Writes the verdict, and everything that has to agree with it. Nothing changes them afterwards."""
    judgements = _judgements(tally)
    run.command_line = str(criteria.rerun) if criteria.rerun.words else None
    if run.miniature:
        for finding in (finding for finding in run.findings if finding.id != drift.NAME):  # That takes two set-ups.
            finding.commands = [run.miniature.recipe.command(run.model or "DIR"), *filter(None, [run.command_line])]
    run.coverage, run.replies = tally.coverage, tally.coverage.judged
    by_id = {exchange.id: exchange for exchange in run.exchanges}
    run.cases = [_with_findings(case, by_id, run.findings) for case in tally.cases]
    run.checks = [CheckResult(name=COVERAGE, status="pass", note=run.coverage.in_words("judged"))]
    run.checks += [_result(run, name, judgement, judgements.get(CAUSES)) for name, judgement in judgements.items()]
    doubts = [*doubts, *doubts_of(run, tally.judgements, criteria.only)]
    run.verdict, doubts = decide(run.findings, run.coverage, doubts, strict=run.strict)
    for check in run.checks:
        if check.status != "fail" and any(doubt.check == check.name for doubt in doubts):
            check.status, check.inconclusive = "skipped", True
    if run.verdict == "inconclusive":
        run.reason, run.next_command = doubts[0].reason, next_command(run, doubts[0].remedy, criteria.rerun)
    elif run.verdict == "pass":
        run.not_checked = list(not_checked(run))
        if run.command == "audit" and not run.reference:
            run.next_command = next_command(run, _to_judge_the_tokens(run), criteria.rerun.but(model="MODEL"))
    # torch's is a class of its own, which would import torch wherever the run is unpickled.
    run.versions |= {
        name: str(sys.modules[name].__version__) for name in ("torch", "transformers") if name in sys.modules
    }
    return run


def _to_judge_the_tokens(run: Run) -> Remedy:
    if any(exchange.request.has_prompt for exchange in run.exchanges):
        return "model"
    return "prompt" if run.replies == 1 else "live"


def _result(run: Run, name: str, judgement: Judgement, causes: Judgement | None) -> CheckResult:
    findings: list[Finding] = list(judgement.findings)
    if name == agreement.NAME and causes:  # It is judged under the causes, but they are why the engine disagrees.
        findings += causes.findings
    # The report may have lowered a finding's severity, or merged it into its first.
    shown = [(found, run.finding(found.id) or run.findings[0]) for found in findings if run.fails_on(found)]
    if failing := dict.fromkeys(found.id for found, reported in shown if run.fails_on(reported)):
        return CheckResult(name=name, status="fail", note=", ".join(failing))
    if judgement.outcome != "made":
        return CheckResult(name=name, status="skipped", note=judgement.note)
    reported = filter(None, (run.finding(found.id) for found in findings if found.severity == "warning"))
    warnings = ", ".join(dict.fromkeys(found.id for found in reported if found.severity == "warning"))
    return CheckResult(name=name, status="pass", note=judgement.note + f" (warning: {warnings})" * bool(warnings))


def _with_findings(case: CaseResult, by_id: Mapping[str, Exchange], findings: Sequence[Finding]) -> CaseResult:
    """Identical replies are judged once, and count as often as they came."""
    replies = {
        name: (by_id[name].reply.message.in_words, by_id[name].reply.error) for name in case.exchanges if name in by_id
    }
    shown = {found.id: {replies[name] for name in replies if name in found.exchanges} for found in findings}
    seen = {name: sum(reply in texts for reply in replies.values()) for name, texts in shown.items() if texts}
    return case.model_copy(update={"seen": seen})
