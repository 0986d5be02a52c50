"""The same requests alone, then in flight with others. Each reply is judged by replay, not by equality."""

from dataclasses import replace
from http import HTTPStatus
from itertools import cycle, groupby, islice

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, answered_by, finding, require_low_noise
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.checks.recall import Recall
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import Request
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.measuring import exceeds_noise
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import worst_spot
from gencheck.stats.budget import Level
from gencheck.stats.noise import overall_noise

NAME = "concurrency"

_TOKENS = 28
_FEWEST_TOKENS_TO_MATCH = 4
_ALONE, _TOGETHER = "alone", "together"
_IN_ONE_CALL = "in_one_call"


def probes(recipe: Recipe) -> list[Probe]:
    random = recipe.random
    shared = Recall(random, items=9)
    repeated = [shared.prompt(1), prompts.open_texts(random)["tale"]]

    def request(text: str, **settings: object) -> Request:
        return Request.raw(text, temperature=0, max_tokens=_TOKENS).but(**settings)

    made = [Probe(_ALONE, request(repeated[0], stream=True)), Probe(_ALONE, request(repeated[1]))]
    for turn in range(4 if recipe.deep else 2):
        texts = list(prompts.open_texts(random).values())
        # Streams go first, so that the others arrive while one is running.
        batch = [request(repeated[turn % 2], stream=True)]
        for place in range(1, recipe.plan.concurrency):
            neighbours = (
                request(shared.body(3) + " The next morning,", max_tokens=_TOKENS + 8, stream=True),
                request(Recall(random, items=9).prompt(turn), max_tokens=_TOKENS - 8),
                request(random.choice(texts), temperature=1.2, max_tokens=_TOKENS // 2),
            )
            batch.append(neighbours[(place + turn - 1) % len(neighbours)])
        made += [Probe(_TOGETHER, member, {"batch": turn}) for member in batch]
    return made


def ask(prober: Prober) -> None:
    info = prober.info
    if prober.plan.concurrency == 1 or not info.takes_concurrent_requests:
        raise Skip("--concurrency is 1" if prober.plan.concurrency == 1 else "the engine takes one request at a time")

    def as_taken(probe: Probe) -> Probe:
        request = probe.request if info.can("stream") else probe.request.but(stream=None)
        alike = Request.raw(request.text, temperature=0, max_tokens=_TOKENS)
        request = prober.with_neutral_settings(request if info.takes_mixed_settings else alike)
        return replace(probe, request=prober.to_compare(request))

    for batch, members in groupby(map(as_taken, prober.planned(NAME, probes)), lambda probe: probe.notes.get("batch")):
        if batch is None:
            prober.send(NAME, list(members), alone=True)
        else:
            for exchange in prober.send_together(NAME, list(islice(cycle(members), prober.plan.concurrency))):
                exchange.notes[_IN_ONE_CALL] = prober.engine.takes_batches


def judge(inputs: Observations) -> Judgement:
    exchanges = answered_by(inputs, NAME)
    alone = [exchange for exchange in exchanges if exchange.probe == _ALONE]
    together = [exchange for exchange in exchanges if exchange.probe == _TOGETHER]
    if not alone or not together:
        raise Skip("the engine refused requests under load")
    findings = _cut_off(inputs, alone, together)
    if not findings:
        require_low_noise(inputs)
        level = inputs.budget.level(NAME, tests=len(together) + 2)
        inputs.scored(exchanges)  # In one sweep.
        if exceeds_noise(inputs, alone, level):
            raise Inconclusive("the engine is wrong on its prompts even when they are sent alone")
        findings = _wrong_under_load(inputs, together, level)
    overlapping = sum(_overlaps(exchange, together) for exchange, _ in inputs.scored(together))
    is_timed = sum(bool(exchange.reply.streamed_between) for exchange in together) > 1
    if not (findings or inputs.scored(together)):
        raise Skip("none was cut off, but with no reference it takes logprobs to compare them")
    why = "the engine answered them one after another" if is_timed else "only streams show whether replies overlap"
    checked = f"{len(together)} requests in flight with others, of which {overlapping} were seen to overlap"
    return Judgement(checked, findings).unless_shown(overlapping, why)


def _overlaps(exchange: Exchange, together: list[Exchange]) -> bool:
    """For half of the shorter stream, since the client may read the end of one a little late."""
    if not (own := exchange.reply.streamed_between):
        return bool(exchange.notes.get(_IN_ONE_CALL))
    others = (other.reply.streamed_between for other in together if other is not exchange)
    return any(
        2 * (min(own[1], end) - max(own[0], start)) > min(own[1] - own[0], end - start) > 0
        for start, end in filter(None, others)
    )


def _cut_off(inputs: Observations, alone: list[Exchange], together: list[Exchange]) -> list[Finding]:
    if all(exchange.reply.finish_reason for exchange in alone):
        cut = [exchange for exchange in together if not exchange.reply.finish_reason]
        if cut:
            summary = "A second request cuts a running reply off: it ends with no finish reason."
            return [finding("batching", summary, cut, out_of=len(together), value=len(cut), kind="cut off")]
    # 429 and 503 only say that the engine is busy.
    failed = [
        e for e in inputs.exchanges if e.probe == _TOGETHER and e.reply.error_status == HTTPStatus.INTERNAL_SERVER_ERROR
    ]
    if failed:
        summary = f"The engine fails on requests only when others are in flight: {failed[0].reply.error}."
        return [finding("batching", summary, failed, severity="warning", value=len(failed), kind="errors")]
    return []


def _wrong_under_load(inputs: Observations, together: list[Exchange], level: Level) -> list[Finding]:
    greedy = [exchange for exchange in together if exchange.greedy]
    bad = [exchange for exchange in greedy if exceeds_noise(inputs, [exchange], level)]
    swapped = [(exchange, other) for exchange in greedy if (other := _true_owner(inputs, exchange, together))]
    if not bad and not exceeds_noise(inputs, greedy, level) and len(swapped) <= 1:
        return []
    involved = [exchange for exchange, _ in swapped] or bad or greedy
    summary = "The engine is right on a request alone, but wrong when others are in flight."
    if swapped:
        summary = (
            f"With several requests in flight, the reply to {swapped[0][0].id} fits the prompt of {swapped[0][1].id}."
        )
    scale = overall_noise(inputs.choices(involved))
    return [
        finding(
            "batching",
            summary,
            involved,
            spot=worst_spot(inputs, involved),
            measures=[Measure(name="noise beside others", value=scale, limit=inputs.calibration.tolerance)],
            out_of=len(together),
            value=round(scale, 3),
            kind="a neighbour's reply" if swapped else "wrong tokens",
        )
    ]


def _true_owner(inputs: Observations, exchange: Exchange, together: list[Exchange]) -> Exchange | None:
    own = inputs.choices([exchange]).margins
    if own.max(initial=0) < inputs.calibration.decisive_margin:
        return None
    for other in together:
        if other is not exchange and other.notes.get("batch") == exchange.notes.get("batch"):
            moved = other.model_copy(
                update={"request": other.request.but(settings=exchange.request.settings), "reply": exchange.reply}
            )
            theirs = inputs.choices([moved]).margins
            if (
                len(theirs) > _FEWEST_TOKENS_TO_MATCH
                and theirs.max() < inputs.calibration.decisive_margin
                and theirs.sum() < own.sum() / 3
            ):
                return other
    return None


CHECK = Check(NAME, ("batching",), judge, ask, probes=probes)
