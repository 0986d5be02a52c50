"""The search for causes: choose on some prompts, confirm on others, then search again on top."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gencheck.diagnosis import penalty, position, prompt, recorded, rope, window
from gencheck.diagnosis.trial import Cause, Comparison, OutOfTime, Trial, compare
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence as Shown
from gencheck.records.finding import Finding, Measure
from gencheck.scorers.allowance import BEYOND_THE_LADDER
from gencheck.scorers.assumption import DECLARED, Assumption
from gencheck.scorers.evidence import Evidence, distinct
from gencheck.stats import budget
from gencheck.stats.noise import fit_noise, overall_noise

Candidate = Callable[[Trial], list[Cause]]

# Cheapest and likeliest first.
CANDIDATES: dict[str, Candidate] = {
    "the prompt as the engine reports it": prompt.reported,
    "a hidden penalty": penalty.propose,
    "a cause in the baseline": recorded.propose,
    "logits from the wrong position": position.propose,
    "the declared RoPE scaling": rope.declared_scaling,
    "BOS, template and tokenizer": prompt.replayed,
    "the RoPE base": rope.base,
    "the RoPE scale": rope.scale,
    "YaRN scaling": rope.yarn,
    "an attention window": window.propose,
}

_MOST_CAUSES = 4
# The noise under a cause, as a share of the noise without it.
_LEAST_FALL, _LEAST_FALL_IF_GROSS = 0.94, 0.85
_MOST_TOKENS = 2500
_ENOUGH_GREEDY_TOKENS = 100


@dataclass
class Diagnosis:
    evidence: Evidence
    """Under the causes that were found."""
    findings: list[Finding] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    impossible: list[str] = field(default_factory=list)


def diagnose(evidence: Evidence, deadline: float, listener: Listener) -> Diagnosis:
    search = _Search(evidence, deadline, listener)
    try:
        while search.is_promising and (cause := search.next_cause()):
            search.accept(cause)
        search.untried = []
    except OutOfTime:
        pass
    search.deadline = float("inf")  # What remains was replayed already.
    return search.conclude()


def _assumption(causes: Sequence[Cause]) -> Assumption:
    assumption = DECLARED
    for cause in causes:
        assumption = cause.assume(assumption)
    return assumption


class _Search:
    def __init__(self, evidence: Evidence, deadline: float, listener: Listener) -> None:
        self.evidence, self.deadline, self.listener = evidence, deadline, listener
        self.causes: list[Cause] = []
        self.untried: list[str] = []
        self._spent: set[str] = set()
        self._sources: dict[int, str] = {}
        self.is_greedy = len(evidence.choices(evidence.greedy)) >= _ENOUGH_GREEDY_TOKENS
        # Temperature and noise have the same form, so sampled replies serve when there are no greedy ones.
        self.exchanges = self._worst(evidence.greedy if self.is_greedy else distinct(evidence.ordinary))
        self.is_greedy = all(exchange.greedy for exchange in self.exchanges)

    def _worst(self, exchanges: list[Exchange]) -> list[Exchange]:
        scored = self.evidence.scored(exchanges)
        scored.sort(key=lambda pair: -np.minimum(pair[1].margins, 3).mean())
        totals = np.cumsum([scores.count for _, scores in scored])
        kept = {id(exchange) for exchange, _ in scored[: max(4, int(np.searchsorted(totals, _MOST_TOKENS)))]}
        return [exchange for exchange in exchanges if id(exchange) in kept]

    def trial(self, causes: Sequence[Cause]) -> Trial:
        return Trial(self.evidence.under(_assumption(causes)), self.exchanges, self.deadline)

    @property
    def is_promising(self) -> bool:
        """Against a gross fault that is not in the catalogue, one least bad guess would follow another."""
        guesses = sum(not cause.is_reported for cause in self.causes)
        return len(self.causes) < _MOST_CAUSES and (guesses < 2 or not self._remains_gross())

    def _remains_gross(self) -> bool:
        return self.is_greedy and self.trial(self.causes).noise > self.evidence.allowance.four_bit_limit

    def next_cause(self) -> Cause | None:
        trial = self.trial(self.causes)
        if not self.exchanges:
            return None
        choices = trial.evidence.choices(self.exchanges)
        nothing_to_gain = -fit_noise(choices).log_likelihood < 1.5 * budget.nats("cause")
        self.untried = [name for name in CANDIDATES if name not in self._spent]
        proposals: list[tuple[float, Cause]] = []
        for name in list(self.untried):
            if CANDIDATES[name] is not prompt.reported and (nothing_to_gain or not trial.split[1]):
                break
            self.listener.stage(f"Looking for a cause: {name}")
            for cause in CANDIDATES[name](trial):
                self._sources[id(cause)] = name
                (found,) = trial.compare([cause.assume(trial.current)], trial.choosing)
                if cause.is_reported and found.gain > -budget.nats("cause"):
                    return cause
                if self._settles_it(trial, found) and self._is_confirmed(trial, cause):
                    return cause
                proposals.append((found.gain, cause))
            self.untried.remove(name)
        ranked = sorted(proposals, key=lambda proposal: -proposal[0])[:2]
        return next((cause for gain, cause in ranked if gain > 2 and self._is_confirmed(trial, cause)), None)

    def _settles_it(self, trial: Trial, found: Comparison) -> bool:
        """So good that no later candidate needs to be waited for."""
        return found.after < 0.5 * found.before and (found.after <= trial.evidence.allowance.limit or found.gain > 100)

    def _is_confirmed(self, trial: Trial, cause: Cause) -> bool:
        confirming, assumed = trial.split[1], cause.assume(trial.current)
        (found,) = trial.compare([assumed], confirming)
        needed = budget.nats("cause") + (0 if self.is_greedy else 0.03 * found.tokens)
        rests_on_one_reply = len(confirming) > 3 and found.gain - found.by_reply.max() < needed / 3
        # Against a gross fault many candidates gain a little, by resembling it.
        least_fall = _LEAST_FALL_IF_GROSS if self.is_greedy and trial.evidence.is_erratic else _LEAST_FALL
        if found.gain < needed or rests_on_one_reply or found.after > least_fall * found.before:
            return False
        return found.after < 0.5 * found.before or found.gain > needed + 1.5 * self._gain_by_rounding(trial, assumed)

    def _gain_by_rounding(self, trial: Trial, assumed: Assumption) -> float:
        """Quantisation error is systematic, and may itself lean towards a candidate."""
        precision = trial.evidence.allowance.looks_like(trial.noise)
        rounded = trial.current.altering(rounding="3" if precision == BEYOND_THE_LADDER else precision)
        if not trial.can(rounded):
            return budget.nats("cause")
        current, candidate, simulated = trial.scores([trial.current, assumed, rounded], trial.split[1])
        picks = [scores.top_ids[:, 0] for scores in simulated]
        before, after = ([s.choosing(p) for s, p in zip(row, picks, strict=True)] for row in (current, candidate))
        return max(0.0, compare(before, after).gain)

    def accept(self, cause: Cause) -> None:
        self._spent.add(self._sources[id(cause)])
        self.causes.append(cause)
        for index, earlier in reversed(list(enumerate(self.causes))):
            if earlier.refit:
                self.causes[index] = earlier.refit(self.trial(self._others(earlier)))
        if self._holds(self.causes[-1]):
            self.listener.found(self._finding(self.causes[-1]))

    def _others(self, cause: Cause) -> list[Cause]:
        return [other for other in self.causes if other is not cause]

    def _holds(self, cause: Cause) -> bool:
        """Whether it is needed beside the others and explains the fault, rather than being the least bad guess."""
        if cause.is_reported:
            return True
        trial = self.trial(self._others(cause))
        (found,) = trial.compare([_assumption(self.causes)], self.exchanges)
        if found.gain < budget.nats("cause") or found.after > _LEAST_FALL * found.before:
            return False
        if not self.is_greedy:
            return found.gain > 0.05 * found.tokens
        allowance = self.evidence.allowance
        if found.after <= allowance.limit:
            return True
        # What remains must be no worse than a quantised cache would leave.
        room = allowance.four_bit_limit * (2 if cause.is_approximate else 1)
        return found.after < (0.35 if cause.is_approximate else 0.55) * found.before and found.after <= room

    def conclude(self) -> Diagnosis:
        while failing := next((cause for cause in self.causes if not self._holds(cause)), None):
            self.causes = self._others(failing)
        if self.exchanges and self.is_greedy and all(cause.id != "chat-template" for cause in self.causes):
            trial = self.trial(self.causes)
            self.causes += prompt.unknown_template(trial) + recorded.changed_chats(trial) + recorded.wrong_starts(trial)
        if self.exchanges and not self.causes and not self.untried:
            self.causes = position.by_first_tokens(self.trial([]))
        findings = sorted(map(self._finding, self.causes), key=lambda finding: -finding.params.get("gain", 0))
        evidence = self.evidence.under(_assumption(self.causes))
        evidence.set_aside = frozenset().union(*(cause.sets_aside for cause in self.causes))
        for cause in self.causes:
            if cause.is_approximate and overall_noise(evidence.choices(self.exchanges)) > evidence.allowance.limit:
                evidence.set_aside |= {exchange.id for exchange in self.exchanges}
        return Diagnosis(evidence, findings, self.untried, self._impossible())

    def _impossible(self) -> list[str]:
        reference, notes = self.evidence.reference, []
        has_rope = reference.card is None or reference.card.rope
        if not reference.can(DECLARED.altering(window=8, rope_scale=2 if has_rope else None)):
            notes.append("RoPE values and attention windows need a local model that can be altered")
        if not reference.has_logits:
            notes.append("penalties need the reference's own logits")
        if self.exchanges and not self.trial([]).split[1]:
            notes.append("a cause is named only if a second prompt confirms it")
        return notes

    def _finding(self, cause: Cause) -> Finding:
        without, with_it = _assumption(self._others(cause)), _assumption(self.causes)
        involved = [e for e in self.exchanges if e.id in cause.sets_aside] or self.exchanges
        (found,) = replace(self.trial(self._others(cause)), deadline=float("inf")).compare([with_it], involved)
        before, after = (self.evidence.choices(involved, assumption).agreement for assumption in (without, with_it))
        summary, measures = cause.summary, []
        if after > before + 0.002 and self.is_greedy:
            summary += f" Under that assumption {after:.1%} of its tokens are the reference's first choice, "
            summary += f"against {before:.1%}."
        if not cause.sets_aside:
            measures = [
                Measure(name="noise as declared", value=found.before),
                Measure(
                    name="noise under this cause",
                    value=found.after,
                    limit=self.evidence.allowance.limit if self.is_greedy else None,
                ),
                Measure(name="log-likelihood gain", value=found.gain),
            ]
        order = np.argsort(-found.by_reply, kind="stable")
        shown = [involved[index] for index in order if found.by_reply[index] > 0.5] or involved
        spot = self.evidence.worst_spot(shown[:3], without)
        return Finding(
            id=cause.id,
            severity=cause.severity,
            blame=cause.blame,
            summary=summary,
            params={**cause.params, "gain": round(found.gain, 1)},
            exchanges=[exchange.id for exchange in shown],
            evidence=Shown(spot=spot, measures=measures, prompts=cause.prompts, fit=cause.curve),
        )
