"""Is a temperature of 0 greedy? Sampling looks just like noise, except that it does not repeat."""

from typing import Any

from gencheck.checks import own_choice
from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.prober import Probe, Prober
from gencheck.records.finding import Measure
from gencheck.records.texts import shared_length
from gencheck.scorers.honesty import share_chosen
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.observations import Observations
from gencheck.stats import budget, thresholds
from gencheck.stats.mismatch import mismatch_of

NAME = "greedy"

_REPEATS, _TOKENS = 10, 10


def _why_it_is_greedy(inputs: Observations) -> str | None:
    if inputs.calibration.noise <= thresholds.NOISE_THAT_COULD_BE_SAMPLING:
        return "too little noise for hidden sampling"
    if len(mismatch_of(inputs.noise_rows(inputs.greedy))) and share_chosen(inputs.noise_rows(inputs.greedy)) == 1:
        return "every token is the first of its own logprobs"
    return None


def ask(prober: Prober) -> None:
    inputs = prober.calibrated
    if inputs and inputs.knows_the_model and not _why_it_is_greedy(inputs):
        open_ended = [exchange for exchange in prober.sent("agreement") if not exchange.notes.get("closed")]
        open_ended = [exchange for exchange in open_ended if (exchange.token_limit or _TOKENS) >= _TOKENS]
        probes = [Probe("again", e.request.but(max_tokens=_TOKENS), {"first": e.id}) for e in open_ended[:_REPEATS]]
        prober.send(NAME, probes)


def judge(inputs: Observations) -> Judgement:
    if not inputs.knows_the_model:
        judgement = Judgement("each token against the engine's own logprobs", own_choice.findings(inputs))
        return judgement.unless_shown(any(map(has_rivals, inputs.greedy)), "the engine gives no logprobs")
    if not inputs.of(NAME) and inputs.greedy and (why := _why_it_is_greedy(inputs)):
        return Judgement(why)
    firsts = {exchange.id: exchange for exchange in inputs.exchanges}
    repeats, forked, at_risk = answered_by(inputs, NAME), [], 0.0
    for exchange in repeats:
        first, again = firsts[exchange.notes["first"]].reply.text, exchange.reply.text.rstrip("\ufffd")
        shared = shared_length(first, again)
        at_risk += 1 + (_TOKENS - 1) * shared / max(1, len(again))
        if shared < min(len(first), len(again)):
            forked.append(exchange)
    checked = f"{len(repeats)} requests repeated"
    if (
        budget.poisson_tail(len(forked), thresholds.HEALTHY_FORK_RATE * at_risk)
        >= inputs.budget.level(NAME, tests=1).p_value
        or inputs.calibration.noise > thresholds.HOTTEST_HIDDEN_SAMPLING
    ):
        return Judgement(checked)
    summary = f"The engine samples, at a temperature of about {inputs.calibration.noise:.2f}, when it is asked for 0."
    measure = Measure(name="temperature", value=inputs.calibration.noise, limit=0)
    params: dict[str, Any] = {"value": round(inputs.calibration.noise, 2), "asked": 0}
    return Judgement(
        checked, [finding("temperature", summary, forked, measures=[measure], out_of=len(repeats), **params)]
    )


CHECK = Check(NAME, (), judge, ask, depth="quick")
