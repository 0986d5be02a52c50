"""What runs with a model and with none share: the user's own prompts, then the built-in probes."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from gencheck.checks import length, text, weights
from gencheck.checks.base import Check, Judgement
from gencheck.checks.prober import Prober
from gencheck.engines.transport import is_on_this_machine
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import Criteria
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import OWN_CASE
from gencheck.runner.kind_of_run import KindOfRun
from gencheck.runner.own_prompts import OwnPrompts
from gencheck.scorers.observations import Observations

_WATCHED = 16  # The latest replies are enough, and keep a long list of prompts from being read over and over.


class ProbingRun(KindOfRun):
    def __init__(self, loader: ScorerLoader, own: OwnPrompts, criteria: Criteria) -> None:
        self.loader, self.own, self.criteria = loader, own, criteria
        self.model_name, self.card = loader.source.model, loader.card
        self.end_tokens = self.card.end_tokens if self.card else {}
        self._announced: set[str] = set()
        self._local_engine: EngineInfo | None = None

    @property
    def own_checks(self) -> Sequence[Check]:
        is_a_miniature = bool(self.card and self.card.miniature and not self.criteria.only)
        return [*self.own.checks, *[length.CHECK] * is_a_miniature]

    @property
    def weights_judgements(self) -> Mapping[str, Judgement]:
        if self.loader.weights_judgements or not self._local_engine or self._has_seen_a_constant_token:
            return self.loader.weights_judgements
        return weights.look_for_nan(self._local_engine)

    @property
    def _has_seen_a_constant_token(self) -> bool:
        return "constant-token" in self._announced

    def start(self, engine: EngineInfo) -> None:
        self._local_engine = engine if is_on_this_machine(engine.target) else None

    def ask(self, prober: Prober) -> None:
        prober.after_reply = lambda: self._watch(prober)
        try:
            self.own.ask(prober)
            if list(self.criteria.only) != [OWN_CASE]:
                self._ask_built_in(prober)
            prober.require_an_answer()
        finally:
            prober.after_reply = lambda: None

    @abstractmethod
    def _ask_built_in(self, prober: Prober) -> None: ...

    def _watch(self, prober: Prober) -> None:
        """Says at once what is plain from the text."""
        self.loader.catch_up(prober.exchanges)
        latest = Observations(tuple(prober.exchanges[-_WATCHED:]), prober.info, end_tokens=self.end_tokens)
        for finding in text.beyond_doubt(latest):
            if finding.id not in self._announced:
                self._announced.add(finding.id)
                prober.listener.found(finding)
