"""Bugs that were added to a baseline. Each fails the run for as long as it shows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from gencheck.checks import own_requests, text
from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.chat.asking import ask_for_raw_text
from gencheck.checks.prober import Probe, Prober
from gencheck.records.baseline import Regression
from gencheck.records.exchange import OWN_CASE, Exchange
from gencheck.records.finding import Finding, Reproduction
from gencheck.records.skips import Inconclusive, Skip
from gencheck.records.texts import shared_length
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import text_spot

NAME = "regressions"
_NUMBER, _TRIES_IF_SAMPLED = "regression", 4


def is_the_same_bug(regression: Regression, found: Finding) -> bool:
    return found.id == regression.finding and regression.params.items() <= found.params.items()


def _ask(regressions: Sequence[Regression], prober: Prober) -> None:
    for number, regression in enumerate(regressions):
        if not (request := regression.request):
            continue
        as_it_is = prober.engine.as_it_is(request) if request.original else None
        request = as_it_is[0] if as_it_is else request.but(original=None)
        request = request if request.route in prober.info.offers else request.but(route=None)
        probe = Probe(regression.finding, request, regression.notes | {_NUMBER: number})
        for exchange in prober.send(NAME, [probe] * (1 if request.settings.greedy else _TRIES_IF_SAMPLED)):
            if regression.expected is None:
                ask_for_raw_text(prober, NAME, exchange)


def _judge(regressions: Sequence[Regression], inputs: Observations) -> Judgement:
    findings, unclear = list[Finding](), list[str]()
    for number, regression in enumerate(regressions):
        if not (request := regression.request):
            continue
        sent = [e for e in inputs.exchanges if e.check == NAME and e.notes.get(_NUMBER) == number]
        # A raw prompt that had to go as a chat is another prompt.
        sent = [exchange for exchange in sent if bool(exchange.request.messages) == bool(request.messages)]
        if found := next(_still_there(inputs, regression, sent), None):
            found.evidence.notes.append(f"It is regression {number + 1} of the baseline: {regression.summary}")
            findings.append(found.model_copy(update={"severity": "error"}))
        elif not any(exchange.answered for exchange in sent):
            unclear.append(str(number + 1))
    if unclear and not findings:
        raise Inconclusive(f"the engine did not take the request of regression {', '.join(unclear)}")
    return Judgement(f"{len(regressions)} that were added to the baseline", findings)


def _still_there(inputs: Observations, regression: Regression, sent: Sequence[Exchange]) -> Iterator[Finding]:
    answered, expected = [exchange for exchange in sent if exchange.answered], regression.expected
    if regression.finding in ("engine-error", "refused"):
        failed = [exchange for exchange in sent if not exchange.answered]
        yield from (finding(regression.finding, f"The engine answers {e.reply.error}.", [e]) for e in failed)
    elif expected is not None:
        for exchange in (exchange for exchange in answered if exchange.reply.text.strip() != expected.strip()):
            reply, fork = exchange.reply, shared_length(exchange.reply.text, expected)
            summary = "The engine does not give the reply that any healthy engine gives to this request."
            spot = text_spot(exchange, fork, len(reply.text), expected[fork:] or "the end")
            found = finding(regression.finding, summary, [exchange], spot=spot, **regression.params)
            shown = {"request": exchange.request, "call": reply.call, "seen": reply.text}
            found.reproduction = Reproduction(**shown, expected=expected, is_exact=True)  # type: ignore[arg-type]
            yield found
    else:
        without_a_path = [e.model_copy(update={"check": OWN_CASE, "notes": regression.notes}) for e in answered]
        for check in (own_requests.CHECK, text.CHECK):
            with suppress(Skip):
                made = check.judge(inputs.with_exchanges(without_a_path)).findings if check.judge else ()
                yield from (found for found in made if is_the_same_bug(regression, found))


def check_of(regressions: Sequence[Regression]) -> Check:
    return Check(NAME, (), partial(_judge, regressions), partial(_ask, regressions), "quick", needs_reference=False)
