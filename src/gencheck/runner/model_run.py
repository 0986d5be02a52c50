"""The main requests of a run with a model, or with none: the user's own prompts, then the built-in greedy probes."""

from collections.abc import Mapping, Sequence

from gencheck.checks import main_probes, own_requests, text
from gencheck.checks.base import Check, Judgement, Skip
from gencheck.checks.prober import Prober
from gencheck.checks.table import named
from gencheck.engines.transport import is_on_this_machine
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import NEEDS_MODEL, Criteria
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import OWN_CASE
from gencheck.runner.own_prompts import OwnPrompts
from gencheck.scorers.judge_input import JudgeInput

_BEFORE_STOPPING_EARLY, _WATCHED = 8, 16


class ModelRun:
    chat_probes = None

    def __init__(self, loader: ScorerLoader, own: OwnPrompts, criteria: Criteria, *, collect_only: bool) -> None:
        self.loader, self.own, self.criteria, self.collect_only = loader, own, criteria, collect_only
        self.model_name, self.card = loader.source.model, loader.card
        self._announced: set[str] = set()

    @property
    def own_checks(self) -> Sequence[Check]:
        return [own_requests.CHECK] * any(request.original or not request.is_plain for request in self.own.requests)

    @property
    def weights_judgements(self) -> Mapping[str, Judgement]:
        return self.loader.weights_judgements

    def start(self, engine: EngineInfo) -> None:
        if self.collect_only:
            return
        self.loader.start(engine, is_engine_here=is_on_this_machine(engine.target))

    def inputs(self, prober: Prober) -> JudgeInput:
        return self.loader.inputs(prober.exchanges, prober.info)

    def require_support(self, check: Check) -> None:
        if check.needs_reference and not (self.card or self.collect_only):
            raise Skip(NEEDS_MODEL)

    def ask(self, prober: Prober) -> None:
        prober.after_reply = lambda: self._watch(prober)
        try:
            self.own.ask(prober)
            if list(self.criteria.only) != [OWN_CASE]:
                self._ask_built_in(prober)
            prober.require_an_answer()
        finally:
            prober.after_reply = lambda: None

    def _ask_built_in(self, prober: Prober) -> None:
        probes, only = (
            main_probes.probes(self.card, prober.plan.seed, prober.info, deep=prober.deep),
            self.criteria.only,
        )
        if only and all(check.depth != "quick" for check in named(only)):  # They then serve only to calibrate.
            probes = probes[: len(probes) // 2 + 1]
        first = len(probes) if prober.info.slow_to_launch else _BEFORE_STOPPING_EARLY
        prober.send(main_probes.NAME, probes[:first], to_follow=len(probes[first:]))
        prober.require_an_answer()
        if not self._writes_one_token_for_ever(prober):
            prober.send(main_probes.NAME, probes[first:])

    def _writes_one_token_for_ever(self, prober: Prober) -> bool:
        """More requests would then add nothing, unless the model itself does the same."""
        if self.collect_only or "constant-token" not in self._announced:
            return False
        inputs = self.inputs(prober)
        findings = text.judge(inputs.calibrated(self.criteria.precision) if inputs.scorer else inputs).findings
        return any(finding.severity == "error" for finding in findings)

    def _watch(self, prober: Prober) -> None:
        self.loader.catch_up(prober.exchanges)
        # The latest replies are enough, and keep a long list of prompts from being read over and over.
        latest, ends = tuple(prober.exchanges[-_WATCHED:]), self.card.end_tokens if self.card else {}
        for finding in text.beyond_doubt(JudgeInput(latest, prober.info, end_tokens=ends)):
            if finding.id not in self._announced:
                self._announced.add(finding.id)
                prober.listener.found(finding)
