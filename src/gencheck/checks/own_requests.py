"""The user's own requests, live or saved, that hold more than text: their prompt, their calls and their reasoning."""

from collections.abc import Iterator

from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.chat.asking import ask_for_raw_text
from gencheck.checks.chat.calls import CallJudge
from gencheck.checks.chat.findings import grouped
from gencheck.checks.chat.parts import lacking, parts_of
from gencheck.checks.chat.probes import OLD_REASONING, TOOLS
from gencheck.checks.chat.reasoning import marks_of, reasoning_problems
from gencheck.checks.chat.rendering import judge_prompts, models_prompt, rendering_of
from gencheck.checks.chat.replay import level_of
from gencheck.checks.chat.structure import broken_rules, ignored_choice
from gencheck.checks.prober import Prober
from gencheck.records.exchange import OWN_CASE, Exchange
from gencheck.records.finding import Finding
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations, distinct

NAME = "own requests"


def applies_to(exchange: Exchange) -> bool:
    has_parts = not exchange.request.is_plain or exchange.reply.calls or (exchange.check and exchange.request.original)
    return bool(exchange.is_own and has_parts)


def ask_for_raw_texts(prober: Prober) -> None:
    for exchange in distinct([exchange for exchange in prober.sent(OWN_CASE) if applies_to(exchange)]):
        ask_for_raw_text(prober, NAME, exchange)


def judge(inputs: Observations) -> Judgement:
    if not (exchanges := [e for side in inputs.sides for e in side.of(OWN_CASE, "") if applies_to(e)]):
        raise Skip("none with tools or reasoning was answered")
    calls = CallJudge(inputs)
    findings = judge_prompts(
        inputs,
        [e for e in exchanges if not (e.request.is_plain or e.request.omitted or e.request.images)],
        level_of(inputs),
    )
    for exchange in exchanges:
        findings += [
            *_dropped_by_the_model(inputs, exchange),
            *broken_rules(inputs, exchange),
            *calls.problems(exchange),
        ]
        rendering = rendering_of(inputs, exchange)
        if (rendering and TOOLS not in rendering.dropped and _takes_tools(inputs)) or exchange.reply.calls:
            findings += ignored_choice(inputs, exchange)
        if exchange.check and exchange.request.messages:
            findings += reasoning_problems(inputs, exchange)
    return Judgement(
        "the prompt, the calls and the reasoning of {} replies", grouped(findings, ()), counts=(len(exchanges),)
    )


def _takes_tools(inputs: Observations) -> bool:
    return bool(inputs.chat_format and inputs.chat_format.takes_tools)


def _dropped_by_the_model(inputs: Observations, exchange: Exchange) -> Iterator[Finding]:
    """To drop old reasoning is what most templates mean to do."""
    prompt = None if exchange.request.is_plain else models_prompt(inputs, exchange)
    kinds = lacking(parts_of(exchange.request, marks_of(inputs)), None, prompt) if prompt else []
    if kinds := [kind for kind in kinds if kind != OLD_REASONING]:
        yield finding(
            "chat-template",
            f"The model's own template leaves these out of the prompt: {', '.join(kinds)}.",
            [exchange],
            severity="info",
            blame="model",
            fix="This is no fault of the engine. Use a model whose template renders them.",
            part="unsupported",
        )


CHECK = Check(NAME, ("tool-call", "reasoning", "chat-template"), judge, depth="quick", needs_reference=False)
