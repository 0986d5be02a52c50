"""The main requests of a run with a model: the user's own prompts, then the built-in greedy probes."""

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks import main_probes, text
from gencheck.checks.base import Check, require_training_for
from gencheck.checks.prober import Probe, Prober
from gencheck.checks.table import named
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import NEEDS_MODEL, Criteria
from gencheck.records.engine_info import EngineInfo
from gencheck.records.skips import Skip
from gencheck.runner import main_rounds
from gencheck.runner.own_prompts import OwnPrompts
from gencheck.runner.probing_run import ProbingRun
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.measuring import calibrated
from gencheck.scorers.observations import Observations


class ModelRun(ProbingRun):
    def __init__(self, loader: ScorerLoader, own: OwnPrompts, criteria: Criteria, *, collect_only: bool) -> None:
        super().__init__(loader, own, criteria)
        self.collect_only, self._rounds, self._were_cut = collect_only, 1, False

    def start(self, engine: EngineInfo) -> None:
        if self.collect_only:
            return
        super().start(engine)
        self.loader.start(engine, is_engine_here=bool(self._local_engine), is_brief=True)

    def inputs(self, prober: Prober) -> Observations:
        return self.loader.inputs(prober.exchanges, prober.info)

    def require_support(self, check: Check, prober: Prober) -> None:
        require_training_for(check, self.card)
        if check.needs_reference and not (self.collect_only or self.loader.scorer()):
            raise Skip(NEEDS_MODEL)

    def _ask_built_in(self, prober: Prober) -> None:
        probes = main_probes.probes(self.card, prober.plan.seed, prober.info, deep=prober.deep)
        if prober.info.slow_to_launch:
            self._send_all(prober, probes)
            return
        first = main_rounds.longest_open(probes)
        others = [probe for probe in probes if probe is not first]
        has_logprobs = has_rivals(main_rounds.send_asking_for_logprobs(prober, first, len(others)))
        self.can_ask_for_more = bool(prober.plan.stops_early and self.card) and not self._looks_constant(prober)
        if has_logprobs and self.can_ask_for_more:
            self._were_cut = True
            main_rounds.send_first_round(prober, others, only_to_calibrate=self._serve_only_to_calibrate)
        else:
            others += main_rounds.openings(prober, 0) if has_logprobs else []
            self._send_all(prober, list(map(main_rounds.with_logprobs, others)) if has_logprobs else others)

    @property
    def _serve_only_to_calibrate(self) -> bool:
        return bool(only := self.criteria.only) and all(check.depth != "quick" for check in named(only))

    def _send_all(self, prober: Prober, probes: list[Probe]) -> None:
        if self._serve_only_to_calibrate:
            probes = probes[: len(probes) // 2 + 1]
        main_rounds.send_until(prober, probes, lambda: self._writes_one_token_for_ever(prober))

    def ask_more(self, prober: Prober, diagnosis: Diagnosis) -> None:
        main_rounds.send_another_round(prober, diagnosis, self._rounds, were_cut=self._were_cut and self._rounds == 1)
        self._rounds += 1

    def _looks_constant(self, prober: Prober) -> bool:
        defect = text.defect_in(prober.exchanges[-1])
        return bool(defect and defect.id == "constant-token")

    def _writes_one_token_for_ever(self, prober: Prober) -> bool:
        """More requests would then add nothing, unless the model itself does the same."""
        if self.collect_only or not self._has_seen_a_constant_token:
            return False
        inputs = self.inputs(prober)
        return text.writes_one_token(calibrated(inputs, self.criteria.precision) if inputs.scorer else inputs)
