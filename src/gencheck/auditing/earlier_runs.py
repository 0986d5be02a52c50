"""Judges a run file again. What cannot be judged again stands as that run found it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from gencheck.auditing.second_replay import replay_again
from gencheck.checks import own_requests
from gencheck.checks.base import Check, Judgement
from gencheck.checks.table import selected
from gencheck.followup.fixes import with_penalty_settled
from gencheck.followup.steps import follow_up
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import (
    Criteria,
    calibrate,
    conclude,
    judge,
    list_findings,
    tally_of_causes,
    with_images_calibrated,
)
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.options import Options
from gencheck.records.coverage import SAVED_REPLIES, Coverage
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import Run

SAVED_FINDINGS = "saved findings"
_FROM_THE_LEDGER = ("engine-error", "refused")


def audit_run(earlier: Run, options: Options, listener: Listener, rerun: Rerun | None = None) -> Run:
    """Every check whose requests the run holds judges them again."""
    model = options.model or (earlier.model if _awaits_its_model(earlier) else None)
    options = replace(options, model=model, precision=options.precision or earlier.precision)
    run, criteria = options.new_run("run" if model else "audit"), options.for_judging(rerun)
    run.engine, run.depth, run.seed, run.interrupted = earlier.engine, earlier.depth, earlier.seed, earlier.interrupted
    run.exchanges = [exchange.model_copy(update={"tokens": None}) for exchange in earlier.exchanges]
    asked = {exchange.check for exchange in run.exchanges}
    checks = [check for check in selected("deep", options.only) if check.depth == "quick" or check.name in asked]
    checks += [own_requests.CHECK] * any(map(own_requests.applies_to, run.exchanges))

    loader = ScorerLoader(options.for_scorer(), listener)
    loader.start(run.engine, datetime.fromisoformat(earlier.started).astimezone())
    tally = _judge_again(run, earlier, checks, loader, criteria)
    return conclude(run, replay_again(run, tally, loader, criteria), criteria)


def _judge_again(run: Run, earlier: Run, checks: Sequence[Check], loader: ScorerLoader, criteria: Criteria) -> Tally:
    listener = loader.listener
    diagnosis = with_penalty_settled(
        calibrate(loader.inputs(run.exchanges, run.engine), criteria, listener), run.exchanges
    )
    inputs = with_images_calibrated(diagnosis.inputs, criteria, listener)
    whole = {exchange.id for exchange in run.exchanges if not exchange.is_redacted}

    def is_judged_again(finding: Finding) -> bool:
        can_be = (
            loader.weights_judgements if finding.id == "weights" else inputs.scorer or finding.id in _FROM_THE_LEDGER
        )
        return bool(can_be) and whole.issuperset(finding.exchanges)

    tally = judge(inputs, checks, listener) + tally_of_causes(diagnosis, loader.weights_judgements)
    tally += tally_of_earlier_run(earlier, is_judged_again)
    run.reference = inputs.scorer.description if inputs.scorer else None
    list_findings(run, tally)
    follow_up(run.findings, inputs, criteria.deadline(), listener)
    return tally


def _awaits_its_model(earlier: Run) -> bool:
    """It was only collected, or ended before anything was judged."""
    had_a_baseline = earlier.baseline or any("path" in exchange.notes for exchange in earlier.exchanges)
    return not had_a_baseline and not (earlier.checks and earlier.coverage.judged)


def tally_of_earlier_run(earlier: Run, is_judged_again: Callable[[Finding], bool] = lambda _: False) -> Tally:
    """Its standing findings, and the requests that it counted but did not keep."""
    standing = [found for found in earlier.findings if found.severity != "info" and not is_judged_again(found)]
    counted = earlier.coverage.asked if earlier.command in ("run", "audit") else 0
    missing = Coverage.of_counts(Counter({(SAVED_REPLIES, "not-kept"): counted - len(earlier.exchanges)}))
    return Tally(missing, {SAVED_FINDINGS: Judgement("taken from the run file", standing)} if standing else {})
