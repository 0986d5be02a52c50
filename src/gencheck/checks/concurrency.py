"""Canaries alone, then beside neighbours. Each reply is judged by replay, not by equality."""

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, Skip, answered_by, finding, require_sound_basics
from gencheck.checks.probing import Probe, Probing
from gencheck.checks.recall import Recall
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import Request
from gencheck.scorers.evidence import Evidence
from gencheck.stats.noise import overall_noise

NAME = "concurrency"

_TOKENS = 28
_ALONE, _TOGETHER = "alone", "together"


def ask(probing: Probing) -> None:
    info, random = probing.info, probing.random(NAME)
    if probing.concurrency < 2 or not info.takes_concurrent_requests:
        raise Skip("--concurrency is 1" if probing.concurrency < 2 else "the engine takes one request at a time")
    shared = Recall(random, items=9)
    canaries = [shared.prompt(1), prompts.open_texts(random)["tale"]]

    def request(text: str, **settings: object) -> Request:
        plain = Request.raw(text, temperature=0, max_tokens=_TOKENS)
        return probing.spelled_out(plain.but(**settings) if info.takes_mixed_settings else plain)

    streams = {"stream": True} if info.can("stream") else {}
    probing.send(NAME, [Probe(_ALONE, request(canaries[0], **streams)), Probe(_ALONE, request(canaries[1]))])
    for turn in range(4 if probing.deep else 2):
        texts = list(prompts.open_texts(random).values())
        # Streams go first, so that the others arrive while one is running.
        batch = [request(canaries[turn % 2], **streams)]
        for place in range(1, probing.concurrency):
            neighbours = (
                request(shared.body(3) + " The next morning,", max_tokens=_TOKENS + 8, **streams),
                request(Recall(random, items=9).prompt(turn), max_tokens=_TOKENS - 8),
                request(random.choice(texts), temperature=1.2, max_tokens=_TOKENS // 2),
            )
            batch.append(neighbours[(place + turn - 1) % len(neighbours)])
        probing.send_together(NAME, [Probe(_TOGETHER, member, {"batch": turn}) for member in batch])


def judge(evidence: Evidence) -> Judgement:
    exchanges = answered_by(evidence, NAME)
    alone = [exchange for exchange in exchanges if exchange.probe == _ALONE]
    together = [exchange for exchange in exchanges if exchange.probe == _TOGETHER]
    if not alone or not together:
        raise Skip("the engine refused requests under load")
    findings = _cut_off(evidence, alone, together)
    if not findings:
        require_sound_basics(evidence)
        if evidence.misfits(alone):
            raise Skip("the engine is wrong on the canaries even alone")
        findings = _misfit(evidence, together)
    return Judgement(f"{len(together)} requests in flight with others", findings)


def _cut_off(evidence: Evidence, alone: list[Exchange], together: list[Exchange]) -> list[Finding]:
    if all(exchange.reply.finish_reason for exchange in alone):
        cut = [exchange for exchange in together if not exchange.reply.finish_reason]
        if cut:
            summary = "A second request cuts a running reply off: it ends with no finish reason."
            return [finding("batching", summary, cut, out_of=len(together), value=len(cut), kind="cut off")]
    # 429 and 503 are an open "not now".
    failed = [e for e in evidence.exchanges if e.probe == _TOGETHER and e.reply.error_status == 500]
    if failed:
        summary = f"The engine fails on requests only when others are in flight: {failed[0].reply.error}."
        return [finding("batching", summary, failed, severity="warning", value=len(failed), kind="errors")]
    return []


def _misfit(evidence: Evidence, together: list[Exchange]) -> list[Finding]:
    greedy = [exchange for exchange in together if exchange.greedy]
    bad = [exchange for exchange in greedy if evidence.misfits([exchange])]
    swapped = [(exchange, other) for exchange in greedy if (other := _true_owner(evidence, exchange, together))]
    if not bad and not evidence.misfits(greedy) and len(swapped) < 2:
        return []
    involved = [exchange for exchange, _ in swapped] or bad or greedy
    summary = "The engine is right on a request alone, but wrong when others are in flight."
    if swapped:
        summary = (
            f"With several requests in flight, the reply to {swapped[0][0].id} fits the prompt of {swapped[0][1].id}."
        )
    scale = overall_noise(evidence.choices(involved))
    return [
        finding(
            "batching",
            summary,
            involved,
            spot=evidence.worst_spot(involved),
            measures=[Measure(name="noise beside others", value=scale, limit=evidence.tolerance)],
            out_of=len(together),
            value=round(scale, 3),
            kind="a neighbour's reply" if swapped else "wrong tokens",
        )
    ]


def _true_owner(evidence: Evidence, exchange: Exchange, together: list[Exchange]) -> Exchange | None:
    own = evidence.choices([exchange]).margins
    if own.max(initial=0) < evidence.firm:
        return None
    for other in together:
        if other is not exchange and other.notes == exchange.notes:
            moved = exchange.model_copy(update={"request": other.request.but(settings=exchange.request.settings)})
            theirs = evidence.choices([moved]).margins
            if len(theirs) > 4 and theirs.max() < evidence.firm and theirs.sum() < own.sum() / 3:
                return other
    return None


CHECK = Check(NAME, ("batching",), judge, ask)
