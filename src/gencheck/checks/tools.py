"""Tool calls: the prompt, the model's text and the parser, each judged apart."""

import re
from collections.abc import Iterator

from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.chat import probes
from gencheck.checks.chat.asking import TOKENS_TO_THINK, TOOLS_CHECK, Asker
from gencheck.checks.chat.calls import CallJudge, format_written
from gencheck.checks.chat.forced import was_forced
from gencheck.checks.chat.forced_texts import CUT_CALL, ONE_CALL, forced_like
from gencheck.checks.chat.rendering import growth, judge_prompts, rendering_of
from gencheck.checks.chat.replay import judge_tokens, level_of
from gencheck.checks.chat.stages import Asked
from gencheck.checks.chat.structure import broken_rules, cut_reported_as_complete, ignored_choice, was_cut
from gencheck.checks.main_probes import NAME as MAIN_PROBES
from gencheck.checks.prober import Prober
from gencheck.model.calls import json_values_in
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.exchange import TRANSIENT_STATUSES, Exchange
from gencheck.records.finding import Finding
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations

NAME = TOOLS_CHECK

_NAMES_A_FLAG = re.compile(r"--\w|support")
_CUT_SHARE = 0.6


def ask(prober: Prober) -> None:
    if not prober.info.can("messages", "tools"):
        raise Skip("the engine takes no tools")
    asker = Asker(prober, NAME)
    if asker.format and not asker.format.takes_tools:
        raise Skip("the model's template takes no tools")
    asker.send_history(probes.HISTORY, probes.TOOLS, probes.CALLS, probes.RESULTS)
    is_forced = _force_texts(asker)
    if not (call := _ask_for_a_call(asker)):
        return
    if call.reply.calls and not is_forced and asker.format and not asker.format.calls:
        is_forced = _force_texts_like(asker, call)
    asker.send(probes.NAMED)
    asker.send(probes.RESULT)
    if call.reply.calls:
        asker.send_streamed(call)
        asker.send(probes.NONE)
    if call.reply.calls and call.reply.completion_tokens:
        asker.send(CUT_CALL, like=probes.CALL, max_tokens=max(2, int(_CUT_SHARE * call.reply.completion_tokens)))
    asker.send(probes.REQUIRED)
    if call.reply.calls:
        _ask_for_harder_calls(asker, is_forced=is_forced)


def _ask_for_a_call(asker: Asker) -> Exchange | None:
    call = asker.send(probes.CALL)
    if call and call.answered and _is_still_reasoning(asker, call):
        asker.tokens_to_think = TOKENS_TO_THINK
        call = asker.send(probes.CALL)
    if not call or not call.answered or _is_still_reasoning(asker, call):
        return None
    asker.ask_for_raw_text(call)
    return call


def _is_still_reasoning(asker: Asker, exchange: Exchange) -> bool:
    reply, marks = exchange.reply, (asker.format and asker.format.reasoning) or ReasoningFormat()
    prompt = reply.rendered_prompt or exchange.notes.get("prompt", "")
    has_begun = reply.reasoning is not None or marks.is_open_after(prompt) or marks.opening.strip() in reply.text
    return was_cut(exchange) and has_begun and not (reply.calls or marks.closing.strip() in reply.text)


def _force_texts(asker: Asker) -> bool:
    """The plainest comes first: if that is not parsed, the others would add nothing."""
    prober, marks = asker.prober, (asker.format and asker.format.reasoning) or ReasoningFormat()
    is_free = prober.info.can("prefill")
    if not prober.info.can("forced") or not (is_free or (prober.card and prober.plan.depth != "quick")):
        return False
    for name, probe in asker.probes.items():
        forced = probe.request.forced
        if forced and not forced.reasoning and (is_free or not forced.is_cut) and (exchange := asker.send(name)):
            if name == ONE_CALL and not (was_forced(exchange, prober.card, marks) and exchange.reply.calls):
                return False
            if exchange.answered:
                asker.send_streamed(exchange)
    return ONE_CALL in asker.probes


def _force_texts_like(asker: Asker, call: Exchange) -> bool:
    """The template renders no call, so the format is that of the call which the model has just written."""
    reply, card = call.reply, asker.prober.card
    text = reply.raw_text or ""
    if card and reply.token_ids:
        text = card.vocabulary.decode(token for token in reply.token_ids if token not in card.end_tokens)
    if not (format := format_written(text, call)):
        return False
    *_, example = list(json_values_in(text))[-1]
    asker.probes |= forced_like(format, example, call.request.chat_template_kwargs)
    return _force_texts(asker)


def _ask_for_harder_calls(asker: Asker, *, is_forced: bool) -> None:
    if (two := asker.send(probes.TWO_CALLS)) and two.answered:
        asker.ask_for_raw_text(two)
        if len(two.reply.calls or ()) > 1:
            asker.send(probes.ONE_AT_A_TIME)
            asker.send_streamed(two)
    if not is_forced and (hard := asker.send(probes.HARD_CALL)) and hard.answered:
        asker.ask_for_raw_text(hard)
        asker.send_streamed(hard)


def judge(inputs: Observations) -> Judgement:
    asked, level = Asked(inputs, NAME), level_of(inputs)
    if not asked.natural:
        return _nothing_answered(asked)
    if not inputs.chat_format and not _has_tools_in_its_prompt(asked):
        raise Skip("the prompt holds no tools, and only --model tells whether the model takes any")
    # The others have the same tools, and may have a switch for thinking that the engine ignores.
    rendered = [
        e for e in asked.natural if e.probe.startswith(probes.HISTORY) or e.probe in (probes.CALL, probes.RESULT)
    ]
    findings = [*_history_fails(asked), *judge_prompts(inputs, rendered, level)]
    if any(made.params.get("part") == probes.TOOLS for made in findings):
        return asked.judgement(["the prompt alone, since it lacks the tools"], findings)
    disagreement, replayed = judge_tokens(inputs, [e for e in asked.whole if e.probe != CUT_CALL], level)
    calls = CallJudge(inputs)
    findings += [*disagreement, *_parser_problems(asked, calls)]
    written = sum(bool(exchange.reply.calls or calls.read(exchange)) for exchange in asked.whole)
    texts = len({exchange.probe for exchange in asked.forced})
    parser = f"the parser on {written} of the model's replies and {texts} forced texts"
    if not (written or texts):
        parser = "not the parser, since the model wrote no call and none could be forced"
    return asked.judgement(["the prompt", replayed, parser], findings, is_made=bool(written or texts))


def _nothing_answered(asked: Asked) -> Judgement:
    first = asked.exchanges[0]
    error, is_busy = first.reply.error or "", first.reply.error_status in TRANSIENT_STATUSES
    if not any(exchange.request.messages for exchange in asked.inputs.of(MAIN_PROBES)):
        return asked.judgement(["the engine answers no chat, with or without tools"], [], is_made=False)
    if not asked.inputs.chat_format or is_busy:
        return asked.judgement([f"the engine takes no tools ({error})"], [], is_made=False)
    made = finding(
        "tool-call", f"The engine fails on every request with tools: {error}.", asked.exchanges, kind="failed"
    )
    if first.reply.refused or _NAMES_A_FLAG.search(error):
        made.severity, made.blame = "warning", "settings"
        made.summary = f"The model takes tools, but the engine is not set up for them: {error}."
        made.fix = asked.inputs.engine.remedies.get("tool-parser", "")
    return asked.judgement(["the engine refuses tools"], [made], is_made=False)


def _has_tools_in_its_prompt(asked: Asked) -> bool:
    by_id = {exchange.id: exchange for exchange in asked.natural}
    for exchange in asked.natural:
        if exchange.notes.get("part") == probes.TOOLS and exchange.notes["shorter"] in by_id:
            return growth(by_id[exchange.notes["shorter"]], exchange)
        if rendering := rendering_of(asked.inputs, exchange):
            return probes.TOOLS not in rendering.dropped
    return any(
        name in exchange.reply.message.in_words for exchange in asked.natural for name in exchange.request.functions
    )


def _history_fails(asked: Asked) -> Iterator[Finding]:
    failed = [e for e in asked.exchanges if e.probe == probes.HISTORY and not e.answered]
    is_only_there = not any(e.probe == probes.RESULT for e in asked.natural) and any(
        e.probe == probes.RESULT for e in asked.exchanges
    )
    # If the engine shows the prompt, it is the parser that failed.
    failed = [e for e in failed if not e.reply.rendered_prompt and e.reply.error_status not in TRANSIENT_STATUSES]
    if failed and is_only_there:
        summary = f"The engine fails on a chat with an earlier call and its result: {failed[0].reply.error}."
        yield finding(
            "chat-template",
            summary,
            failed,
            severity="error" if asked.inputs.chat_format else "warning",
            part="history",
        )


def _parser_problems(asked: Asked, calls: CallJudge) -> Iterator[Finding]:
    inputs = asked.inputs
    for exchange in asked.whole:
        yield from (
            cut_reported_as_complete(inputs, exchange) if exchange.probe == CUT_CALL else calls.problems(exchange)
        )
        yield from ignored_choice(inputs, exchange)
    for exchange in asked.natural:
        yield from () if exchange.probe == CUT_CALL or exchange.token_limit == 1 else broken_rules(inputs, exchange)
    # If the plainest forced call fails while the model's own is parsed, the forcing is what does not work.
    is_parsed = any(exchange.reply.calls and not exchange.request.constrained for exchange in asked.whole)
    plainest = [
        exchange.id
        for exchange in asked.forced
        if exchange.probe == ONE_CALL and not exchange.request.settings.stream and not exchange.reply.calls
    ]
    yield from (made for made in asked.parser_problems("tool-call") if not (is_parsed and made.example in plainest))


CHECK = Check(
    NAME,
    ("tool-call", "parameter-ignored:tool_choice", "parameter-ignored:parallel_tool_calls"),
    judge,
    ask,
    needs_reference=False,
    works_from_a_baseline=True,
    needs_training=True,
)
