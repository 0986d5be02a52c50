"""From exchanges to findings. A live run and an audit share it."""

import platform
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version

from gencheck.checks import stopping, text
from gencheck.checks.base import Check, Skip
from gencheck.checks.probing import Probing
from gencheck.diagnosis.search import Diagnosis, diagnose
from gencheck.records.events import Listener
from gencheck.records.exchange import OWN_CASE
from gencheck.records.finding import Finding
from gencheck.records.run import CheckResult, Run
from gencheck.records.secrets import printable_command
from gencheck.runner import annotation, derailing, fixes, verdict
from gencheck.runner.model_side import ModelSide
from gencheck.runner.options import Options
from gencheck.scorers.evidence import Evidence
from gencheck.scorers.replaying import ReplayScorer


def new_run(command: str, options: Options) -> Run:
    return Run(
        command=command,
        model=options.model or options.weights,
        weights=options.weights,
        launch=printable_command(options.launch) if options.launch and command == "run" else None,
        precision=options.precision,
        depth=options.depth if command == "run" else None,
        seed=options.seed if command == "run" else None,
        strict=options.strict,
        versions={"gencheck": version("gencheck"), "python": platform.python_version(), "system": platform.platform()},
    )


class Examination:
    def __init__(self, run: Run, checks: Sequence[Check], side: ModelSide, listener: Listener) -> None:
        self.run, self.checks, self.side, self.listener = run, checks, side, listener
        self.evidence = Evidence(run.exchanges, run.engine)
        self._diagnosis = Diagnosis(self.evidence)
        self._not_asked: dict[str, str] = {}

    def _deadline(self) -> float:
        budget = self.side.options.time_budget
        return time.monotonic() + (float("inf") if budget is None else budget)

    def diagnose(self, collected: str | None = None) -> Evidence:
        """`collected` is when the replies were made, if not today: a chat template may hold the date."""
        run, scorer, card = self.run, self.side.scorer(), self.side.card
        ends = scorer.end_tokens if scorer else card.end_tokens if card else {}
        evidence = Evidence(run.exchanges, run.engine, scorer, run.precision, end_tokens=ends)
        self._diagnosis = Diagnosis(evidence)
        if collected and isinstance(scorer, ReplayScorer):
            scorer.card = scorer.card.on(datetime.fromisoformat(collected).astimezone())
        if scorer:
            run.reference = scorer.description
            evidence.scored(evidence.ordinary)
            self._diagnosis = diagnose(evidence, self._deadline(), self.listener)
        self.evidence = self._diagnosis.evidence
        return self.evidence

    def continue_from(self, earlier: Evidence) -> Evidence:
        """Further replies of the same engine, under the causes that were found already."""
        self.evidence = earlier.under(earlier.assumption)
        self.evidence.exchanges = self.run.exchanges
        return self.evidence

    def first_findings(self) -> list[Finding]:
        """Those for which a request may hold the cure."""
        try:
            return [
                *self._diagnosis.findings,
                *(stopping.judge(self.evidence).findings if self.evidence.scorer else []),
            ]
        except Skip:
            return self._diagnosis.findings

    def weigh_fixes(self) -> Evidence:
        self.evidence = fixes.weigh_penalty_fix(self.evidence, self._diagnosis.findings)
        return self.evidence

    def ask(self, probing: Probing) -> None:
        is_garbage = bool(text.beyond_doubt(self.evidence)) and self.evidence.scorer and self.evidence.is_erratic
        for check in self.checks:
            try:
                if check.ask and self.side.options.baseline:
                    raise Skip("it needs --model, not a baseline")
                if check.ask and is_garbage:
                    raise Skip("the engine writes garbage on ordinary prompts")
                if check.ask and check.needs_reference and not (self.evidence.scorer or self.side.options.collect_only):
                    raise Skip("it needs --model")
                if check.ask and not (self.run.interrupted or list(self.side.options.only) == [OWN_CASE]):
                    check.ask(probing)
            except Skip as reason:
                self._not_asked[check.name] = str(reason)

    def judge(self) -> None:
        run, evidence, options = self.run, self.evidence, self.side.options
        findings = [*self.side.weight_findings, *self._diagnosis.findings]
        if not options.collect_only:
            for check in self.checks:
                findings += self._judge(check)
            run.checks += self._diagnosis_result()
            fixes.attach_trials(evidence, findings)
            derailing.study(evidence, findings, self._deadline(), self.listener)
        run.replies = run.replies or sum(exchange.answered for exchange in run.exchanges)
        run.versions |= {
            name: sys.modules[name].__version__ for name in ("torch", "transformers") if name in sys.modules
        }
        verdict.conclude(run, findings, options, has_reference=evidence.scorer is not None)
        annotation.annotate(run, evidence)

    def _judge(self, check: Check) -> list[Finding]:
        self.listener.stage(f"Judging: {check.name}")
        try:
            if check.name in self._not_asked:
                raise Skip(self._not_asked[check.name])
            if check.needs_reference and not self.evidence.scorer:
                raise Skip("it needs --model")
            judgement = check.judge(self.evidence)
        except Skip as reason:
            self.run.checks.append(CheckResult(name=check.name, status="skipped", note=str(reason)))
            return []
        failed = any(map(self.run.fails_on, judgement.findings))
        self.run.checks.append(
            CheckResult(name=check.name, status="fail" if failed else "pass", note=judgement.checked)
        )
        self.run.noise = judgement.noise or self.run.noise
        self.run.sampling += judgement.sampling
        return judgement.findings

    def _diagnosis_result(self) -> list[CheckResult]:
        diagnosis, scorer, results = self._diagnosis, self.evidence.scorer, []
        if not scorer:
            return [CheckResult(name="causes", status="skipped", note="it needs --model")]
        for name, findings, note in (
            ("causes", diagnosis.findings, "prompt, positions and penalties"),
            ("weights", self.side.weight_findings, "each tensor against the source model"),
        ):
            if name == "causes" or (self.run.weights and self.run.weights != self.run.model):
                failed = any(map(self.run.fails_on, findings))
                results.append(CheckResult(name=name, status="fail" if failed else "pass", note=note))
        untried = [f"{name} (--time-budget ran out)" for name in diagnosis.untried] + diagnosis.impossible
        return results + (
            [CheckResult(name="other causes", status="skipped", note="; ".join(untried))] if untried else []
        )
