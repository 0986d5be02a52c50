"""The search for causes: choose on some prompts, confirm on others, then search again on top."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gencheck.causes.search_round import Cause, Comparison, OutOfTime, SearchRound, compare
from gencheck.causes.table import CANDIDATES, Candidate
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, Finding, Measure
from gencheck.scorers.calibration import WORSE_THAN_ANY_PRECISION
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.scorers.judge_input import JudgeInput, distinct
from gencheck.stats import thresholds
from gencheck.stats.budget import Budget, Level
from gencheck.stats.noise import fit_noise, overall_noise

_SEARCHED = [candidate for candidate in CANDIDATES if candidate.propose]
# Each round may put each candidate to the test. An audit searches once, whatever its number of batches.
_NEEDED_NATS = Budget().level("cause", tests=thresholds.MOST_CAUSES * len(_SEARCHED)).nats
_MOST_TOKENS, _FEWEST_REPLIES = 2500, 4
_CONFIRMED_IN_A_ROUND = 2
_SHOWN_FROM_NATS = 0.5


@dataclass(frozen=True)
class Diagnosis:
    inputs: JudgeInput
    """Calibrated under the causes that were found."""
    findings: tuple[Finding, ...] = ()
    not_tried: tuple[str, ...] = ()


def diagnose(inputs: JudgeInput, deadline: float, listener: Listener) -> Diagnosis:
    search = _Search(inputs, deadline, listener)
    try:
        while search.is_promising and (found := search.next_cause()):
            search.accept(*found)
        search.untried = []
    except OutOfTime:
        pass
    search.deadline = float("inf")  # What remains was replayed already.
    return search.conclude(inputs)


def cause_on_long_prompts(
    inputs: JudgeInput, choosing: Exchange, confirming: Sequence[Exchange], sizes: Sequence[int], level: Level
) -> Cause | None:
    """For a fault that only long prompts show. It is chosen on one prompt, and has to make the others agree too."""
    card, scores = inputs.reference.card, inputs.scores(choosing)
    if not card or not scores or not confirming:
        return None
    length = len(scores.prompt) + scores.count
    causes = [cause for row in CANDIDATES if row.on_long_prompts for cause in row.on_long_prompts(card, length, sizes)]
    best = SearchRound(inputs, [choosing]).best_of(causes)
    fits = best and not inputs.exceeds_noise([choosing, *confirming], level, inputs.hypothesis + best[0].change)
    return best[0] if fits else None


def _hypothesis(causes: Sequence[Cause]) -> Hypothesis:
    return sum((cause.change for cause in causes), NO_FAULT)


def _worst_replies(inputs: JudgeInput) -> list[Exchange]:
    """Temperature and noise have the same form, so sampled replies serve when there are too few greedy ones."""
    has_greedy = len(inputs.choices(inputs.greedy)) >= thresholds.TOKENS_TO_SEARCH_ON_GREEDY
    exchanges = inputs.greedy if has_greedy else distinct(inputs.main_replies)
    scored = sorted(inputs.scored(exchanges), key=lambda pair: -np.minimum(pair[1].margins, 3).mean())
    totals = np.cumsum([scores.count for _, scores in scored])
    kept = {exchange.id for exchange, _ in scored[: max(_FEWEST_REPLIES, int(np.searchsorted(totals, _MOST_TOKENS)))]}
    return [exchange for exchange in exchanges if exchange.id in kept]


class _Search:
    def __init__(self, inputs: JudgeInput, deadline: float, listener: Listener) -> None:
        self.exchanges, self.deadline, self.listener = _worst_replies(inputs), deadline, listener
        self.inputs, self.limits = inputs.with_exchanges(self.exchanges), inputs.calibration
        self.is_greedy = all(exchange.greedy for exchange in self.exchanges)
        self.found: dict[Candidate, Cause] = {}
        self.untried: list[Candidate] = []

    @property
    def causes(self) -> list[Cause]:
        return list(self.found.values())

    def round_under(self, causes: Sequence[Cause]) -> SearchRound:
        return SearchRound(self.inputs.under(_hypothesis(causes)), self.exchanges, self.deadline)

    @property
    def is_promising(self) -> bool:
        """Against a large fault that is not in the table, one least bad guess would follow another."""
        has_guessed_twice = sum(not cause.is_reported for cause in self.causes) > 1
        if not self.exchanges or len(self.causes) >= thresholds.MOST_CAUSES:
            return False
        return not (has_guessed_twice and self.is_greedy and self._noise_left() > self.limits.four_bit_limit)

    def _noise_left(self) -> float:
        return self.round_under(self.causes).noise

    def next_cause(self) -> tuple[Candidate, Cause] | None:
        search = self.round_under(self.causes)
        most_to_gain = -fit_noise(search.inputs.choices(self.exchanges)).log_likelihood
        can_confirm = most_to_gain >= 1.5 * _NEEDED_NATS and search.split[1]
        self.untried = [row for row in _SEARCHED if row not in self.found and (can_confirm or not row.needs_confirming)]
        proposals: list[tuple[float, Candidate, Cause]] = []
        for candidate in list(self.untried):
            self.listener.stage(f"Looking for a cause: {candidate.name}")
            for cause in candidate.propose(search) if candidate.propose else ():
                (found,) = search.compare([search.current + cause.change], search.choosing)
                if cause.is_reported and found.gain > -_NEEDED_NATS:
                    return candidate, cause
                if self._is_clear(found) and self._is_confirmed(search, cause):
                    return candidate, cause
                proposals.append((found.gain, candidate, cause))
            self.untried.remove(candidate)
        ranked = sorted(proposals, key=lambda proposal: -proposal[0])[:_CONFIRMED_IN_A_ROUND]
        promising = [(row, cause) for gain, row, cause in ranked if gain > thresholds.WORTH_CONFIRMING_NATS]
        return next(((row, cause) for row, cause in promising if self._is_confirmed(search, cause)), None)

    def _is_clear(self, found: Comparison) -> bool:
        """So good that no later candidate needs to be waited for."""
        is_enough = found.after <= self.limits.warn_at or found.gain > thresholds.CLEAR_CAUSE_NATS
        return is_enough and found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before

    def _is_confirmed(self, search: SearchRound, cause: Cause) -> bool:
        confirming, assumed = search.split[1], search.current + cause.change
        (found,) = search.compare([assumed], confirming)
        needed = _NEEDED_NATS + (0 if self.is_greedy else thresholds.SAMPLED_NATS_TO_CONFIRM * found.tokens)
        rests_on_one_reply = len(confirming) >= _FEWEST_REPLIES and found.gain - found.by_reply.max() < needed / 3
        is_far_off = self.is_greedy and search.inputs.calibration.is_too_noisy
        most_left = thresholds.MOST_NOISE_LEFT_IF_FAR_OFF if is_far_off else thresholds.MOST_NOISE_LEFT
        if found.gain < needed or rests_on_one_reply or found.after > most_left * found.before:
            return False
        if found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before:
            return True
        return found.gain > needed + thresholds.ROUNDING_GAIN_FACTOR * self._gain_by_rounding(search, assumed)

    def _gain_by_rounding(self, search: SearchRound, assumed: Hypothesis) -> float:
        """Quantisation error is systematic, and may itself favour a candidate."""
        precision = self.limits.looks_like(search.noise)
        rounded = search.current + changed_model(rounding="3" if precision == WORSE_THAN_ANY_PRECISION else precision)
        if not search.can(rounded):
            return _NEEDED_NATS
        current, candidate, simulated = search.scores([search.current, assumed, rounded], search.split[1])
        picks = [scores.top_ids[:, 0] for scores in simulated]
        before, after = ([s.choosing(p) for s, p in zip(row, picks, strict=True)] for row in (current, candidate))
        return max(0.0, compare(before, after).gain)

    def accept(self, candidate: Candidate, cause: Cause) -> None:
        self.found[candidate] = cause
        for row, earlier in reversed(list(self.found.items())):
            if row.refit:
                self.found[row] = row.refit(self.round_under(self._others(earlier)), earlier)
        if self._holds(self.found[candidate]):
            self.listener.found(self._finding(self.found[candidate], self.causes))

    def _others(self, cause: Cause) -> list[Cause]:
        return [other for other in self.causes if other is not cause]

    def _holds(self, cause: Cause) -> bool:
        """Whether it is needed beside the others and explains the fault, rather than being the least bad guess."""
        if cause.is_reported:
            return True
        (found,) = self.round_under(self._others(cause)).compare([_hypothesis(self.causes)], self.exchanges)
        if found.gain < _NEEDED_NATS or found.after > thresholds.MOST_NOISE_LEFT * found.before:
            return False
        if not self.is_greedy:
            return found.gain > thresholds.SAMPLED_NATS_TO_NAME * found.tokens
        if found.after <= self.limits.warn_at:
            return True
        # What remains must be no worse than a quantised KV cache would leave.
        if cause.is_approximate:
            return found.after < min(
                thresholds.APPROXIMATE_CAUSE_NOISE_LEFT * found.before, 2 * self.limits.four_bit_limit
            )
        return found.after < min(thresholds.PARTIAL_CAUSE_NOISE_LEFT * found.before, self.limits.four_bit_limit)

    def conclude(self, inputs: JudgeInput) -> Diagnosis:
        while failing := next((row for row, cause in self.found.items() if not self._holds(cause)), None):
            del self.found[failing]
        causes, search = self.causes, self.round_under(self.causes)
        for row in CANDIDATES if self.exchanges else ():
            if row.by_symptom and row not in self.untried:
                causes += row.by_symptom(search, causes)
        findings = sorted((self._finding(cause, causes) for cause in causes), key=lambda made: -made.params["gain"])
        excluded = frozenset[str]().union(*(cause.excludes for cause in causes))
        is_approximate = any(cause.is_approximate for cause in causes)
        if is_approximate and overall_noise(search.inputs.choices(self.exchanges)) > self.limits.warn_at:
            excluded |= {exchange.id for exchange in self.exchanges}
        not_tried = [f"{row.name} (--time-budget ran out)" for row in self.untried] + self._impossible(search)
        return Diagnosis(inputs.under(_hypothesis(causes), excluded), tuple(findings), tuple(not_tried))

    def _impossible(self, search: SearchRound) -> list[str]:
        reference, notes = self.inputs.reference, []
        has_rope = reference.card is None or reference.card.rope
        if not reference.can(changed_model(window=8, rope_scale=2 if has_rope else None)):
            notes.append("RoPE values and attention windows need a local model that can be altered")
        if not reference.has_logits:
            notes.append("penalties need the reference's own logits")
        if self.exchanges and not search.split[1]:
            notes.append("a cause is named only if a second prompt confirms it")
        return notes

    def _finding(self, cause: Cause, causes: Sequence[Cause]) -> Finding:
        others = [other for other in causes if other is not cause]
        without, with_it = _hypothesis(others), _hypothesis(causes)
        involved = [e for e in self.exchanges if e.id in cause.excludes] or self.exchanges
        (found,) = replace(self.round_under(others), deadline=float("inf")).compare([with_it], involved)
        before, after = (self.inputs.choices(involved, hypothesis).agreement for hypothesis in (without, with_it))
        summary, measures = cause.summary, []
        if round(after - before, 3) > 0 and self.is_greedy:
            summary += f" Given the same fault, the reference picks {after:.1%} of the engine's tokens; "
            summary += f"without it, {before:.1%}."
        if not cause.excludes:
            limit = self.limits.warn_at if self.is_greedy else None
            measures = [
                Measure(name="noise", value=found.before),
                Measure(name="noise under this cause", value=found.after, limit=limit),
                Measure(name="log-likelihood gain", value=found.gain),
            ]
        order = np.argsort(-found.by_reply, kind="stable")
        shown = [involved[index] for index in order if found.by_reply[index] > _SHOWN_FROM_NATS] or involved
        spot = self.inputs.worst_spot(shown[:3], without)
        return Finding(
            id=cause.id,
            severity=cause.severity,
            blame=cause.blame,
            summary=summary,
            fix=cause.fix,
            params={**cause.params, "gain": round(found.gain, 1)},
            exchanges=[exchange.id for exchange in shown],
            evidence=Evidence(spot=spot, measures=measures, prompts=cause.prompts, fit=cause.curve),
        )
