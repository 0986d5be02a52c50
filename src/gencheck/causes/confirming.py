"""Whether a candidate's gain holds on other prompts, and is more than rounding would give it."""

from dataclasses import replace
from typing import NamedTuple

from gencheck.causes.search_round import Cause, Comparison, SearchRound, compare
from gencheck.causes.table import CANDIDATES, Candidate
from gencheck.scorers.calibration import WORSE_THAN_ANY_PRECISION
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats import thresholds
from gencheck.stats.budget import ROUNDS_OF_PROBES, Budget

SEARCHED = [candidate for candidate in CANDIDATES if candidate.propose]
# Each round may put each candidate to the test. An audit searches once, whatever its number of batches.
NEEDED_NATS = Budget().level("cause", tests=ROUNDS_OF_PROBES * thresholds.MOST_CAUSES * len(SEARCHED)).nats
FEWEST_REPLIES = 4


class Proposal(NamedTuple):
    candidate: Candidate
    cause: Cause


def is_marginal(search: SearchRound, found: Comparison) -> bool:
    """A small part of a noise that rounding might have made."""
    is_small = found.by_logprobs and found.after > thresholds.NOISE_LEFT_TO_STOP * found.before
    return is_small and not search.is_far_over_the_limit


def falls_enough(search: SearchRound, found: Comparison, candidate: Candidate, *, is_far_off: bool = False) -> bool:
    """Whether the noise falls by more than a healthy engine's would."""
    # K-quants round activations in blocks of 256, which is not simulated. With its own weights, that is what is left.
    may_be_rounding = search.inputs.calibration.basis == "weights" and not search.inputs.calibration.is_too_noisy
    if may_be_rounding and is_marginal(search, found):
        return False
    has_many_forms = bool(candidate.share_by_rounding)
    if has_many_forms and not found.by_logprobs and (may_be_rounding or not search.is_over_the_limit):
        # Rounding can fall mostly on one block, and tokens alone do not tell that from a fault.
        return found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before
    if is_far_off or not found.by_logprobs:
        is_strict = is_far_off or has_many_forms
        return found.after <= found.before * (
            thresholds.MOST_NOISE_LEFT_IF_FAR_OFF if is_strict else thresholds.MOST_NOISE_LEFT
        )
    least = thresholds.LEAST_SHARE
    if has_many_forms:
        least = thresholds.LEAST_SHARE_ON_CHATS if search.has_chats else thresholds.LEAST_SHARE_OF_A_BLOCK
    return found.share >= least and found.before**2 - found.after**2 >= thresholds.LEAST_EFFECT**2


def is_confirmed(search: SearchRound, proposal: Proposal) -> bool:
    search = proposal.candidate.part_of(search)
    confirming, assumed = search.split[1], search.current + proposal.cause.change
    (found,) = search.compare([assumed], confirming)
    needed = NEEDED_NATS + (0 if search.shows_noise else thresholds.SAMPLED_NATS_TO_CONFIRM * found.tokens)
    rests_on_one_reply = len(confirming) >= FEWEST_REPLIES and found.gain - found.by_reply.max() < needed / 3
    is_far_off = search.shows_noise and search.inputs.calibration.is_too_noisy
    is_far_off |= found.by_logprobs and search.is_far_over_the_limit
    if found.gain < needed or rests_on_one_reply:
        return False
    if is_far_off and proposal.candidate.is_unstable and found.by_logprobs:
        under_it = search.inputs.under(assumed).calibration
        is_far_off = under_it.noise > under_it.warn_at  # Otherwise rounding explains all that is left.
    if not falls_enough(search, found, proposal.candidate, is_far_off=is_far_off):
        return False
    if found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before or (
        found.by_logprobs and not is_marginal(search, found)
    ):
        return True
    if not (rounded := _rounded(search)):
        return not found.by_logprobs and found.gain > needed + thresholds.ROUNDING_GAIN_FACTOR * NEEDED_NATS
    if found.by_logprobs and (by_rounding := proposal.candidate.share_by_rounding):
        return found.share > thresholds.ROUNDING_GAIN_FACTOR * search.once(by_rounding, rounded)
    by_chance = _gain_by_rounding(search, assumed, rounded, by_logprobs=found.by_logprobs)
    return found.gain > needed + thresholds.ROUNDING_GAIN_FACTOR * by_chance


def _rounded(search: SearchRound) -> Hypothesis | None:
    """A healthy engine with as much noise. Quantisation error is systematic, and may itself favour a candidate."""
    precision = search.inputs.calibration.looks_like(search.noise)
    change = replace(search.current.cache, rounding="3" if precision == WORSE_THAN_ANY_PRECISION else precision)
    return rounded if search.can(rounded := search.current + Hypothesis(change)) else None


def _gain_by_rounding(search: SearchRound, assumed: Hypothesis, rounded: Hypothesis, *, by_logprobs: bool) -> float:
    *rows, simulated = search.scores([search.current, assumed, rounded], search.split[1])
    before, after = ([s.as_answered_by(other) for s, other in zip(row, simulated, strict=True)] for row in rows)
    return max(0.0, (search.between if by_logprobs else compare)(before, after).gain)
