"""The search for causes: choose on some prompts, confirm on others, then search again on top."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gencheck.causes.confirming import (
    FEWEST_REPLIES,
    NEEDED_NATS,
    SEARCHED,
    Proposal,
    falls_enough,
    is_confirmed,
    is_marginal,
)
from gencheck.causes.rankings import Rankings
from gencheck.causes.search_round import Cause, Comparison, OutOfTime, SearchRound
from gencheck.causes.table import CANDIDATES, Candidate
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, Finding, Measure
from gencheck.scorers.calibration import Calibration
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.scorers.judge_input import JudgeInput, distinct
from gencheck.stats import thresholds
from gencheck.stats.budget import Level
from gencheck.stats.noise import fit_noise

_MOST_TOKENS = 2500
_CONFIRMED_IN_A_ROUND = 2
_SHOWN_FROM_NATS = 0.5


@dataclass(frozen=True)
class Diagnosis:
    inputs: JudgeInput
    """Calibrated under the causes that were found."""
    findings: tuple[Finding, ...] = ()
    not_tried: tuple[str, ...] = ()
    is_settled: bool = True
    """False if more tokens could change it."""
    certain: tuple[Proposal, ...] = ()
    """The causes that a search on more tokens can start from."""
    seconds_left: float = math.inf
    """Of --time-budget."""


def diagnose(
    inputs: JudgeInput, deadline: float, listener: Listener, earlier: Diagnosis | None = None, *, is_last_round: bool
) -> Diagnosis:
    """`earlier` is that of the first round of probes."""
    deadline = time.monotonic() + earlier.seconds_left if earlier else deadline
    search = _Search(inputs, deadline, listener, is_last_round=is_last_round)
    if earlier and search.has_logprobs and earlier.inputs.calibration.uses_logprobs:
        search.found = list(earlier.certain)
        search.has_judged_the_logprobs = earlier.is_settled and earlier.seconds_left > 0
    try:
        while search.is_promising and (found := search.next_cause()):
            search.accept(found)
        search.untried = []
    except OutOfTime:
        pass
    search.deadline = float("inf")  # What remains was replayed already.
    seconds_left = deadline - time.monotonic()
    return replace(search.conclude(inputs), seconds_left=seconds_left)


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
    exchanges = inputs.measured if has_greedy or inputs.calibration.uses_logprobs else distinct(inputs.main_replies)
    scored = sorted(inputs.scored(exchanges), key=lambda pair: -np.minimum(pair[1].margins, 3).mean())
    totals = np.cumsum([scores.count for _, scores in scored])
    kept = {exchange.id for exchange, _ in scored[: max(FEWEST_REPLIES, int(np.searchsorted(totals, _MOST_TOKENS)))]}
    return [exchange for exchange in exchanges if exchange.id in kept]


def _is_a_lead(search: SearchRound, found: Comparison) -> bool:
    """Far over the limit, every candidate gains a little, and only one that needs tokens gains from more."""
    if not found.by_logprobs:
        return found.gain > 2 * thresholds.WORTH_CONFIRMING_NATS
    return found.share > thresholds.LEAST_SHARE and not search.is_far_over_the_limit


def _best_confirmed(search: SearchRound, tried: Sequence[tuple[Comparison, Proposal]]) -> Proposal | None:
    ranked = sorted(tried, key=lambda pair: -pair[0].gain / max(1, pair[0].tokens))[:_CONFIRMED_IN_A_ROUND]
    promising = [proposal for found, proposal in ranked if found.gain > thresholds.WORTH_CONFIRMING_NATS]
    return next((proposal for proposal in promising if is_confirmed(search, proposal)), None)


class _Search:
    def __init__(self, inputs: JudgeInput, deadline: float, listener: Listener, *, is_last_round: bool) -> None:
        self.is_last_round = is_last_round
        self.exchanges, self.deadline, self.listener = _worst_replies(inputs), deadline, listener
        self.inputs, self.rankings = inputs.with_exchanges(self.exchanges), Rankings()
        self.has_logprobs = inputs.calibration.uses_logprobs
        self.found: list[Proposal] = []
        self.untried: list[Candidate] = []
        self._rounds: dict[tuple[Hypothesis, float], SearchRound] = {}
        self.has_judged_the_logprobs = False
        self.has_leads = False
        """Some candidate gained enough to be worth more tokens."""

    @property
    def causes(self) -> list[Cause]:
        return [cause for _, cause in self.found]

    @property
    def limits(self) -> Calibration:
        return self.round_under(self.causes).inputs.calibration

    def round_under(self, causes: Sequence[Cause]) -> SearchRound:
        if (key := (_hypothesis(causes), self.deadline)) not in self._rounds:
            self._rounds[key] = SearchRound(self.inputs.under(key[0]), self.exchanges, self.deadline, self.rankings)
        return self._rounds[key]

    @property
    def is_promising(self) -> bool:
        """Against a large fault that is not in the table, one least bad guess would follow another."""
        has_guessed_twice = sum(not cause.is_reported for cause in self.causes) > 1
        if not self.exchanges or len(self.causes) >= thresholds.MOST_CAUSES:
            return False
        search = self.round_under(self.causes)
        return not (has_guessed_twice and search.shows_noise and search.noise > self.limits.four_bit_limit)

    def _candidates(self, search: SearchRound) -> list[Candidate]:
        most_to_gain = -fit_noise(search.inputs.choices(self.exchanges)).log_likelihood
        can_confirm = (self.has_logprobs or most_to_gain >= 1.5 * NEEDED_NATS) and search.split[1]
        taken = [row for row, _ in self.found if not row.can_repeat]
        is_unstable = search.inputs.calibration.sensitivity > 1 and not search.is_over_the_limit
        is_done = search.is_quiet or self.has_judged_the_logprobs or (self.has_logprobs and is_unstable)
        return [
            row
            for row in SEARCHED
            if row not in taken and (can_confirm or not row.needs_confirming) and (row.cost == "none" or not is_done)
        ]

    def next_cause(self) -> Proposal | None:
        search = self.round_under(self.causes)
        self.untried, self.has_leads = self._candidates(search), False
        tried: list[tuple[Comparison, Proposal]] = []
        for candidate in list(self.untried):
            is_slow = candidate.cost == "many replays"
            follows_a_block = self.has_logprobs and tried and tried[-1][1].candidate.share_by_rounding
            best = _best_confirmed(search, tried) if is_slow or follows_a_block else None
            if best and self._settles(search, best):
                return best
            if is_slow and not (self._is_worth_a_slow_search(search) or (best and self._has_to_wait(best))):
                break
            self.listener.stage(f"Looking for a cause: {candidate.name}, with {len(self.untried) - 1} more to try")
            part = candidate.part_of(search)
            for cause in candidate.propose(part) if candidate.propose else ():
                (found,) = part.compare([search.current + cause.change], part.choosing)
                proposal = Proposal(candidate, cause)
                if cause.is_reported and found.gain > -NEEDED_NATS:
                    return proposal
                tried.append((found, proposal))
            self.untried.remove(candidate)
            is_clear = any(self._is_clear(found) for found, each in tried if each.candidate is candidate)
            if is_clear and (best := _best_confirmed(search, tried)) and not self._has_to_wait(best):
                return best
        best = _best_confirmed(search, tried)
        self.has_leads = not best and any(_is_a_lead(search, found) for found, _ in tried)
        return best

    def _is_worth_a_slow_search(self, search: SearchRound) -> bool:
        if not self.has_logprobs and any(row.cost == "many replays" for row, _ in self.found):
            return False
        return search.is_over_the_limit or (self.has_logprobs and self.is_last_round and search.is_far_off)

    def _has_to_wait(self, proposal: Proposal) -> bool:
        return any(proposal.candidate.resembles in row.ids for row in self.untried)

    def _settles(self, search: SearchRound, proposal: Proposal) -> bool:
        """It explains so much, or leaves so little, that no slow candidate could explain it better."""
        if self._has_to_wait(proposal):
            return False
        part, after = proposal.candidate.part_of(search), self.round_under([*self.causes, proposal.cause])
        (found,) = part.compare([search.current + proposal.cause.change], part.split[1])
        if found.after < thresholds.SETTLING_NOISE_LEFT * found.before:
            return True
        if not found.by_logprobs or after.is_over_the_limit:
            return not after.is_over_the_limit
        if after.inputs.calibration.sensitivity > 1 and proposal.candidate.cost != "many replays":
            return found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before
        return not is_marginal(part, found) or after.lead < found.share / 3

    def _is_clear(self, found: Comparison) -> bool:
        """So good that no later candidate needs to be waited for."""
        if found.by_logprobs:
            limit = min(self.limits.warn_at, thresholds.USUAL_HEADROOM * self.limits.expected["8"])
            is_enough = found.after <= limit or found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT**2 * found.before
        else:
            is_enough = found.after <= self.limits.warn_at or found.gain > thresholds.CLEAR_CAUSE_NATS
        return is_enough and found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before

    def accept(self, proposal: Proposal) -> None:
        self.found.append(proposal)
        for place, (row, earlier) in reversed(list(enumerate(self.found))):
            if row.refit:
                refitted = row.refit(row.part_of(self.round_under(self._others(earlier))), earlier)
                self.found[place] = Proposal(row, refitted)
        if self._is_needed(self.found[-1]) and not self._is_marginal(self.found[-1]):
            self.listener.found(self._finding(self.found[-1].cause, self.causes))

    def _others(self, cause: Cause) -> list[Cause]:
        return [other for other in self.causes if other is not cause]

    def _beside_the_others(self, proposal: Proposal) -> tuple[SearchRound, Comparison]:
        search = proposal.candidate.part_of(self.round_under(self._others(proposal.cause)))
        exchanges = [exchange for half in search.split for exchange in half] if self.has_logprobs else self.exchanges
        return search, search.compare([_hypothesis(self.causes)], exchanges)[0]

    def _is_marginal(self, proposal: Proposal) -> bool:
        return not proposal.cause.is_reported and is_marginal(*self._beside_the_others(proposal))

    def _holds(self, proposal: Proposal) -> bool:
        """A small gain counts only if it stands out from what other blocks would still gain."""
        if not (is_needed := self._is_needed(proposal)) or not self._is_marginal(proposal):
            return is_needed
        _, found = self._beside_the_others(proposal)
        return self.round_under(self.causes).lead < max(thresholds.LEAD_SHARE, found.share / 2)

    def _is_needed(self, proposal: Proposal) -> bool:
        """Whether it is needed beside the others and explains the fault, rather than being the least bad guess."""
        if (cause := proposal.cause).is_reported:
            return True
        search, found = self._beside_the_others(proposal)
        if found.gain < NEEDED_NATS or not falls_enough(search, found, proposal.candidate):
            return False
        if not search.shows_noise:
            usual = math.hypot(self.limits.four_bit_limit, search.noise_of_sampling)
            leaves_little = found.after < max(usual, thresholds.PARTIAL_CAUSE_NOISE_LEFT * found.before)
            return leaves_little and found.gain > thresholds.SAMPLED_NATS_TO_NAME * found.tokens
        if found.after <= self.limits.warn_at:
            return True
        # What remains must be no worse than a quantised KV cache would leave.
        if cause.is_approximate:
            return found.after < min(
                thresholds.APPROXIMATE_CAUSE_NOISE_LEFT * found.before, 2 * self.limits.four_bit_limit
            )
        left = found.after
        if not self.has_logprobs and left < thresholds.CAUSE_OF_GARBAGE_NOISE_LEFT * found.before:
            left = fit_noise(self.inputs.choices(self.exchanges, _hypothesis(self.causes))).scale
        return left < min(thresholds.PARTIAL_CAUSE_NOISE_LEFT * found.before, self.limits.four_bit_limit)

    def _is_settled(self, *, has_dropped_a_cause: bool) -> bool:
        """Whether more tokens would add nothing."""
        search = self.round_under(self.causes)
        if self.has_leads or any(map(self._is_marginal, self.found)):
            return False
        if self.found and search.inputs.calibration.sensitivity > 1:  # Its rounding then gives leads of its own.
            return not search.is_over_the_limit
        return bool(self.untried) or search.is_far_over_the_limit or not (has_dropped_a_cause or search.is_far_off)

    def conclude(self, inputs: JudgeInput) -> Diagnosis:
        accepted = len(self.found)
        while failing := next((proposal for proposal in self.found if not self._holds(proposal)), None):
            self.found.remove(failing)
        is_settled = (
            self.is_last_round or not self.exchanges or self._is_settled(has_dropped_a_cause=len(self.found) < accepted)
        )
        causes, search = self.causes, self.round_under(self.causes)
        for row in CANDIDATES if self.exchanges else ():
            if row.by_symptom and row not in self.untried:
                causes += row.by_symptom(search, causes)
        findings = sorted((self._finding(cause, causes) for cause in causes), key=lambda made: -made.params["gain"])
        excluded = frozenset[str]().union(*(cause.excludes for cause in causes))
        is_approximate = any(cause.is_approximate for cause in causes)
        if is_approximate and search.is_over_the_limit:
            excluded |= {exchange.id for exchange in self.exchanges}
        untried = ", ".join(row.name for row in self.untried)
        not_tried = [f"--time-budget ran out before {untried}"] * bool(untried) + self._impossible(search)
        if self.has_logprobs and self.rankings.latest:
            inputs = inputs.knowing(smallest_gain=self.rankings.latest.smallest_gain)
        # What costs no replay is found again, from all the replies.
        certain = tuple(each for each in self.found if each.candidate.cost != "none" and not self._is_marginal(each))
        calibrated = inputs.under(_hypothesis(causes), excluded)
        return Diagnosis(calibrated, tuple(findings), tuple(not_tried), is_settled, certain)

    def _impossible(self, search: SearchRound) -> list[str]:
        reference, notes = self.inputs.reference, []
        has_rope = reference.card is None or reference.card.rope
        if not reference.can(changed_model(window=8, rope_scale=2 if has_rope else None)):
            notes.append(
                "RoPE values, attention windows, layers and config fields need a local model that can be altered"
            )
        if self.rankings.has_failed and reference.block_changes:
            notes.append(
                "the blocks could not be ranked by a backward pass, so only a large fault in one would be named"
            )
        if not reference.has_logits:
            notes.append("penalties need the reference's own logits")
        if self.exchanges and not search.split[1]:
            notes.append("a cause is named only if a second prompt confirms it")
        return notes

    def _finding(self, cause: Cause, causes: Sequence[Cause]) -> Finding:
        others = [other for other in causes if other is not cause]
        without, with_it = _hypothesis(others), _hypothesis(causes)
        search = replace(self.round_under(others), deadline=float("inf"))
        involved = [e for e in self.exchanges if e.id in cause.excludes] or self.exchanges
        (found,) = search.compare([with_it], involved)
        before, after = (self.inputs.choices(involved, hypothesis).agreement for hypothesis in (without, with_it))
        summary, measures = cause.summary, []
        if round(after - before, 3) > 0 and all(exchange.greedy for exchange in involved):
            summary += f" Given the same fault, the reference picks {after:.1%} of the engine's tokens; "
            summary += f"without it, {before:.1%}."
        noise, left = found.before, found.after
        if found.by_logprobs:  # The comparison's figure can be that of the few replies without any.
            noise, left = (self.inputs.noise_of(involved, hypothesis) for hypothesis in (without, with_it))
        if cause.change.cache_noise:
            measures = [Measure(name="noise", value=noise, limit=self.limits.warn_at)]
        elif not cause.excludes:
            limit = self.limits.warn_at if search.shows_noise else None
            measures = [
                Measure(name="noise", value=noise),
                Measure(name="noise under this cause", value=left, limit=limit),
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
            evidence=Evidence(
                spot=spot,
                measures=measures,
                prompts=cause.prompts,
                fit=cause.curve,
                by_layer=cause.by_layer,
                notes=list(cause.notes),
            ),
        )
