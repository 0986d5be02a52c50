"""Is a temperature of 0 greedy? Sampling looks just like noise, except that it does not repeat."""

from typing import Any

from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.probing import Probe, Probing
from gencheck.records.finding import Measure
from gencheck.records.texts import shared_length
from gencheck.scorers.evidence import Evidence
from gencheck.stats import budget

NAME = "greedy"

_NOISE_THAT_COULD_BE_SAMPLING = 0.3
_HOTTEST = 2.5  # Beyond this it is random garbage, not a temperature that anyone set.
_REPEATS, _TOKENS = 10, 10
# A cache or a batch changes the rounding, and so forks a healthy engine at about one token in a hundred.
_HEALTHY_FORK_RATE = 0.025


def ask(probing: Probing) -> None:
    evidence = probing.evidence
    if evidence and evidence.scorer and evidence.noise > _NOISE_THAT_COULD_BE_SAMPLING:
        open_ended = [exchange for exchange in probing.sent("agreement") if not exchange.notes.get("closed")]
        probes = [Probe("again", e.request.but(max_tokens=_TOKENS), {"first": e.id}) for e in open_ended[:_REPEATS]]
        probing.send(NAME, probes)


def judge(evidence: Evidence) -> Judgement:
    if not evidence.of(NAME) and evidence.greedy and evidence.noise <= _NOISE_THAT_COULD_BE_SAMPLING:
        return Judgement("too little noise for hidden sampling")
    firsts = {exchange.id: exchange for exchange in evidence.exchanges}
    repeats, forked, at_risk = answered_by(evidence, NAME), [], 0.0
    for exchange in repeats:
        first, again = firsts[exchange.notes["first"]].reply.text, exchange.reply.text.rstrip("\ufffd")
        shared = shared_length(first, again)
        at_risk += 1 + (_TOKENS - 1) * shared / max(1, len(again))
        if shared < min(len(first), len(again)):
            forked.append(exchange)
    checked = f"{len(repeats)} requests repeated"
    if (
        budget.poisson_tail(len(forked), _HEALTHY_FORK_RATE * at_risk) >= budget.level("noise")
        or evidence.noise > _HOTTEST
    ):
        return Judgement(checked)
    summary = f"The engine samples, at a temperature of about {evidence.noise:.2f}, when it is asked for 0."
    measure = Measure(name="temperature", value=evidence.noise, limit=0)
    params: dict[str, Any] = {"value": round(evidence.noise, 2), "asked": 0}
    return Judgement(
        checked, [finding("temperature", summary, forked, measures=[measure], out_of=len(repeats), **params)]
    )


CHECK = Check(NAME, (), judge, ask, depth="quick")
