"""Judges a run file again. What cannot be judged again stands as that run found it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks import own_requests
from gencheck.checks.base import Check, Judgement
from gencheck.checks.table import selected
from gencheck.examination import Source, examine
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import (
    Criteria,
)
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.options import Options
from gencheck.records.coverage import SAVED_REPLIES, Coverage
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.scorers.observations import Observations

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
    return examine(_SavedRun(run, checks, criteria, loader, earlier))


class _SavedRun(Source):
    def __init__(
        self, run: Run, checks: Sequence[Check], criteria: Criteria, loader: ScorerLoader, earlier: Run
    ) -> None:
        super().__init__(run, checks, criteria, loader.listener)
        self._loader, self._earlier = loader, earlier

    def inputs(self) -> Observations:
        return self._loader.inputs(self.run.exchanges, self.run.engine)

    @property
    def weights(self) -> Mapping[str, Judgement]:
        return self._loader.weights_judgements

    def judged(self, diagnosis: Diagnosis, of_causes: Tally) -> tuple[Observations, Tally]:
        inputs, tally = super().judged(diagnosis, of_causes)
        whole = {exchange.id for exchange in self.run.exchanges if not exchange.is_redacted}

        def is_judged_again(finding: Finding) -> bool:
            can_be = self.weights if finding.id == "weights" else inputs.scorer or finding.id in _FROM_THE_LEDGER
            return bool(can_be) and whole.issuperset(finding.exchanges)

        return inputs, tally + tally_of_earlier_run(self._earlier, is_judged_again)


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
