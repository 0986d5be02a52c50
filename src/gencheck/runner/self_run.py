"""A run with no reference: the same checks, with the engine's own controls in the place of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gencheck.checks import cache, drift, main_probes, paths, reported_prompts, text
from gencheck.checks.base import Check, Judgement, finding, require_training_for
from gencheck.checks.prober import Probe, Prober
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import NEEDS_MODEL, Criteria
from gencheck.records.baseline import STORED_TOP
from gencheck.records.exchange import CONTROL, Exchange
from gencheck.records.request import NEUTRAL, Request, Settings
from gencheck.records.run import Run
from gencheck.records.skips import Skip
from gencheck.runner import main_rounds
from gencheck.runner.own_prompts import OwnPrompts
from gencheck.runner.probing_run import ProbingRun
from gencheck.scorers.controls import OF_CHECK, ControlScorer
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.observations import Observations, prompt_key

_COMPARED_TOKENS = 16
_OPENINGS, _OPENINGS_OF_CHATS = (12, 8), (32, 4)  # Prompts, and tokens for each.
_NEED_LOGPROBS = (cache.NAME, paths.PREFILL)


class SelfRun(ProbingRun):
    def __init__(self, loader: ScorerLoader, own: OwnPrompts, criteria: Criteria, other: Run | None) -> None:
        """`other` is a run of another set-up, which the main replies are then compared with."""
        super().__init__(loader, own, criteria)
        self._scorer = ControlScorer(self.card, other)
        self._of_the_template: dict[str, Judgement] = {}

    @property
    def own_checks(self) -> Sequence[Check]:
        checks = [*super().own_checks, *[reported_prompts.CHECK] * bool(self.card)]
        if earlier := self._scorer.earlier:
            checks.append(drift.check_of(earlier, drift.OF_ANOTHER_SETUP, self.criteria.precision))
        return checks

    @property
    def weights_judgements(self) -> Mapping[str, Judgement]:
        return {**super().weights_judgements, **self._of_the_template}

    def inputs(self, prober: Prober) -> Observations:
        self._scorer.learn(prober.exchanges)
        return Observations(tuple(prober.exchanges), prober.info, self._scorer, self.end_tokens)

    def require_support(self, check: Check, prober: Prober) -> None:
        require_training_for(check, self.card)
        if check.needs_the_model or (check.needs_reference and prober.info.slow_to_launch):
            raise Skip(NEEDS_MODEL)
        if check.name in _NEED_LOGPROBS and not prober.compares_logprobs:
            raise Skip("with no reference it needs logprobs, which the engine does not give")

    def ask(self, prober: Prober) -> None:
        prober.has_no_reference = True
        super().ask(prober)

    def _ask_built_in(self, prober: Prober) -> None:
        if not self.card and prober.engine.has_a_foreign_template():
            self._leave_chats_out(prober, "The engine's chat template has markers that are no tokens of its model.")
        probes = main_probes.probes(self.card, prober.plan.seed, prober.info, deep=prober.deep)
        if not prober.info.slow_to_launch:
            probes.remove(first := main_rounds.longest_open(probes))
            exchange = main_rounds.send_asking_for_logprobs(prober, first, len(probes))
            if exchange.request.messages and exchange.reply.lacks_a_template and prober.info.can("prompt"):
                prober.exchanges.remove(exchange)
                self._leave_chats_out(prober, "The engine has no chat template.")
                return self._ask_built_in(prober)
            prober.compares_logprobs = has_rivals(exchange)
        if prober.compares_logprobs:
            probes += main_rounds.openings(prober, 0, _OPENINGS if prober.info.can("prompt") else _OPENINGS_OF_CHATS)
            probes = [replace(p, request=prober.afresh(p.request)) for p in map(main_rounds.with_logprobs, probes)]
        main_rounds.send_until(prober, probes, lambda: self._writes_one_token_for_ever(prober))
        if not self._writes_one_token_for_ever(prober):
            self._send_controls(prober, main_probes.NAME)

    def _leave_chats_out(self, prober: Prober, why: str) -> None:
        prober.leave_chats_out()
        summary = f"{why} So no chat was sent. That is no fault if it serves a base model."
        found = finding("chat-template", summary, [], severity="warning", blame="unknown")
        self._of_the_template = {"template": Judgement("its markers", [found])}

    def _writes_one_token_for_ever(self, prober: Prober) -> bool:
        return self._has_seen_a_constant_token and text.writes_one_token(self.inputs(prober))

    def after_asking(self, check: Check, prober: Prober) -> None:
        if check.probes:
            self._send_controls(prober, check.name)

    def _send_controls(self, prober: Prober, check: str) -> None:
        """One for each prompt that has none, as long as the longest reply to it."""
        self._scorer.learn(prober.exchanges)
        asked = [e for e in prober.exchanges if e.check == check and e.answered and not self._scorer.has_a_control(e)]
        asked = [exchange for exchange in asked if "mark" not in exchange.notes]
        longest = {prompt_key(e): e for e in sorted(asked, key=lambda exchange: exchange.token_limit or 0)}
        probes = [Probe(e.probe, _control_of(e, prober), {OF_CHECK: check}, e.id) for e in longest.values()]
        prober.send(CONTROL, probes if prober.compares_logprobs else [], alone=True)
        self._scorer.learn(prober.exchanges)


def _control_of(exchange: Exchange, prober: Prober) -> Request:
    """One token longer, to show whether the reply would have gone on."""
    request, tokens = exchange.request, (exchange.token_limit or _COMPARED_TOKENS) + 1
    if exchange.check == main_probes.NAME and not exchange.notes.get("closed"):
        tokens = min(tokens, _COMPARED_TOKENS)
    neutral = {name: value for name, value in NEUTRAL.items() if getattr(request.settings, name) is not None}
    settings = Settings(temperature=0, max_tokens=tokens, logprobs=True, top_logprobs=STORED_TOP, **neutral)  # type: ignore[arg-type]
    return prober.afresh(request.but(settings=settings, abort_after=None, extra={}))
