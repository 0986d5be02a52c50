"""Reasoning: the prompt and its switch, the model's text and the parser, each judged apart."""

from collections.abc import Iterator

from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.chat import probes
from gencheck.checks.chat.asking import REASONING_CHECK, TOKENS_TO_THINK, Asker
from gencheck.checks.chat.findings import raw_text
from gencheck.checks.chat.forced import was_forced
from gencheck.checks.chat.forced_texts import REASONING_AND_ANSWER
from gencheck.checks.chat.reasoning import reasoning_problems, split_reasoning
from gencheck.checks.chat.rendering import engines_prompt, judge_prompts, models_prompt
from gencheck.checks.chat.replay import judge_tokens, level_of
from gencheck.checks.chat.stages import Asked
from gencheck.checks.main_probes import NAME as MAIN_PROBES
from gencheck.checks.prober import Prober
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, PromptDifference
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations

NAME = REASONING_CHECK


def ask(prober: Prober) -> None:
    # An engine that takes no tools leaves chats to gencheck or to a bare template, and parses nothing.
    if not prober.info.can("messages", "tools"):
        raise Skip("the engine does not parse reasoning")
    asker = Asker(prober, NAME)
    if asker.format and not asker.format.reasoning:
        raise Skip("the model's template has no reasoning")
    if not asker.format and not any(_reasons(exchange) for exchange in prober.sent(MAIN_PROBES)):
        raise Skip("no reply had reasoning")
    asker.send_history(probes.EARLIER_TURNS, probes.OLD_REASONING)
    asker.send_history(probes.TOOL_LOOP, probes.LOOP_REASONING)
    off = asker.send(probes.NO_THINKING) if asker.can_switch else None
    # Only where no text can be forced is the model left to think until it answers.
    asker.tokens_to_think = 0 if _force_texts(asker) or prober.plan.depth == "quick" else TOKENS_TO_THINK
    for exchange in (asker.send(probes.THINKING), off):
        if exchange and exchange.answered and (exchange is not off or not exchange.reply.text.strip()):
            asker.ask_for_raw_text(exchange)
            asker.send_streamed(exchange)


def _reasons(exchange: Exchange) -> bool:
    return bool(exchange.reply.reasoning) or exchange.reply.text.lstrip().startswith(ReasoningFormat().opening.strip())


def _force_texts(asker: Asker) -> bool:
    """The plainest comes first: if that is not parsed, the others would add nothing."""
    prober, marks = asker.prober, asker.format and asker.format.reasoning
    if not marks or not prober.info.can("prefill"):
        return False
    for name, probe in asker.probes.items():
        if probe.request.forced and probe.request.forced.reasoning and (exchange := asker.send(name)):
            if name == REASONING_AND_ANSWER and not (
                was_forced(exchange, prober.card, marks) and exchange.reply.reasoning
            ):
                return False
            if exchange.answered:
                asker.send_streamed(exchange)
    return REASONING_AND_ANSWER in asker.probes


def judge(inputs: Observations) -> Judgement:
    asked, level = Asked(inputs, NAME), level_of(inputs)
    if not asked.natural:
        return asked.judgement(["the engine answered none of its requests"], [], is_made=False)
    findings = list(_ignored_switch(asked))
    rendered = [e for e in asked.natural if e.token_limit == 1 or (not findings and e in asked.whole)]
    findings += judge_prompts(inputs, rendered, level)
    disagreement, replayed = judge_tokens(inputs, asked.whole, level)
    findings += disagreement
    findings += [made for exchange in asked.whole for made in reasoning_problems(inputs, exchange)]
    findings += asked.parser_problems("reasoning")
    written = sum(_has_reasoning(inputs, exchange) for exchange in asked.whole)
    texts = len({exchange.probe for exchange in asked.forced})
    parser = f"the parser on {written} of the model's replies and {texts} forced texts"
    if not (written or texts):
        parser = "not the parser, since the model did not reason and no text could be forced"
    has_switch = all(_switched(asked))
    notes = ["the prompt" + " and its switch" * has_switch if inputs.chat_format else "", replayed, parser]
    return asked.judgement(notes, findings, is_made=bool(written or texts))


def _has_reasoning(inputs: Observations, exchange: Exchange) -> bool:
    raw = raw_text(inputs, exchange)
    reasoning, _ = split_reasoning(inputs, exchange, raw or exchange.reply.text, was_parsed=raw is None)
    return bool(exchange.reply.reasoning or reasoning)


def _switched(asked: Asked) -> tuple[Exchange | None, Exchange | None]:
    """The replies with thinking on and off. The first may have been sent without the switch."""
    off = asked.named(probes.NO_THINKING)
    return asked.named(probes.THINKING), off if off and off.request.chat_template_kwargs else None


def _ignored_switch(asked: Asked) -> Iterator[Finding]:
    (on, off), inputs = _switched(asked), asked.inputs
    if not on or not off or "prompt" not in on.notes:
        return
    prompts = engines_prompt(inputs, on), engines_prompt(inputs, off)
    if all(prompts):
        is_ignored = prompts[0] == prompts[1]
    else:
        differs = inputs.engine.counts_are_exact and on.notes["prompt_tokens"] != off.notes["prompt_tokens"]
        is_ignored = bool(differs and on.reply.prompt_tokens and on.reply.prompt_tokens == off.reply.prompt_tokens)
    if is_ignored:
        (switch,) = off.request.chat_template_kwargs or {}
        made = finding(
            "parameter-ignored",
            f"The engine accepts the switch for thinking, {switch}, but renders the same prompt with it on and off.",
            [off, on],
            severity="warning" if inputs.engine.kind == "openai" else "error",  # It is no part of OpenAI's own API.
            fix=inputs.engine.remedies.get("chat-template", f"See that {switch} reaches the model's own template."),
            parameter=switch,
        )
        expected = next((text for e in (off, on) if (text := models_prompt(inputs, e)) != prompts[0]), None)
        if expected and prompts[0]:
            made.evidence.prompts = PromptDifference(expected=expected, seen=prompts[0])
        yield made


CHECK = Check(
    NAME,
    ("reasoning", "parameter-ignored:enable_thinking"),
    judge,
    ask,
    needs_reference=False,
    works_from_a_baseline=True,
    needs_training=True,
)
