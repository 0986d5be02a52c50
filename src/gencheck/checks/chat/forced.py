"""Stage 3, for texts that were forced through the parser: the right parse is known, whatever the model can do."""

from collections.abc import Iterator, Sequence

from gencheck.checks.chat.calls import CallJudge, same_values
from gencheck.checks.chat.findings import about_parsing
from gencheck.checks.chat.forced_texts import CALL_IN_REASONING
from gencheck.checks.chat.reasoning import marks_of, unparsed_reasoning
from gencheck.checks.chat.structure import broken_rules, cut_reported_as_complete
from gencheck.model.card import ModelCard
from gencheck.model.markup import without_space
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.message import Message
from gencheck.scorers.observations import Observations


def _bare(text: str, marks: ReasoningFormat) -> str:
    """An engine may put an empty block of reasoning before a text."""
    return without_space(text).removeprefix(without_space(marks.opening)).removeprefix(without_space(marks.closing))


def was_forced(exchange: Exchange, card: ModelCard | None, marks: ReasoningFormat) -> bool:
    """Whether the parser really got this text, as the model would have written it. Nothing else is judged."""
    forced, reply = exchange.request.forced, exchange.reply
    if not forced:
        return False
    if reply.raw_text is not None:
        has_ended = forced.is_cut or not exchange.answered or reply.finish_reason != "length"
        return has_ended and _bare(reply.raw_text, marks) == _bare(forced.whole, marks)
    if not card or not reply.token_ids:
        return False
    # Under a grammar a model may spell a marker token out, which a parser need not know.
    ids, wanted = (
        [t for t in reply.token_ids if t not in card.end_tokens],
        card.vocabulary.encode_continuation(forced.whole),
    )
    markers = [[token for token in each if token in card.vocabulary.added] for each in (ids, wanted)]
    return card.vocabulary.decode(ids) == forced.whole and markers[0] == markers[1]


def difference(expected: Message, got: Message, marks: ReasoningFormat) -> tuple[str, str, str] | None:
    """The finding's id, its kind, and what the engine does."""
    ours, theirs = expected.tool_calls or [], got.tool_calls or []
    content = got.content
    if not expected.reasoning and not _bare(content.partition(marks.closing.strip())[0], marks):
        content = content.partition(marks.closing.strip())[2]
    if len(theirs) < len(ours):
        is_in_content = not theirs and ours[0].name in content
        return "tool-call", "unparsed" if is_in_content else "lost", "loses a call that the model wrote"
    if len(theirs) > len(ours):
        return "tool-call", "invented", "sends a call that the model did not make"
    if not all(a.name == b.name and same_values(a.values, b.values) for a, b in zip(ours, theirs, strict=True)):
        return "tool-call", "changed", "changes the name or the arguments of a call"
    if (expected.reasoning or "").strip() != (got.reasoning or "").strip():
        is_in_content = not got.reasoning and (expected.reasoning or "") in content
        return "reasoning", "unparsed" if is_in_content else "changed", "loses or changes the model's reasoning"
    if expected.content.strip() != content.strip():
        return "tool-call" if ours else "reasoning", "text", "loses or changes the content"
    return None


def forced_problems(inputs: Observations, exchanges: Sequence[Exchange]) -> Iterator[Finding]:
    """Of exchanges that `was_forced`. A stream is held to the same parse as the whole reply."""
    failing = set()
    for exchange in sorted(exchanges, key=lambda exchange: bool(exchange.request.settings.stream)):
        if exchange.probe not in failing:
            for made in _problems(inputs, exchange):
                failing.add(exchange.probe)
                # Some parsers end the reasoning at a call, on purpose.
                yield made.model_copy(update={"severity": "warning"}) if exchange.probe == CALL_IN_REASONING else made


def _problems(inputs: Observations, exchange: Exchange) -> Iterator[Finding]:
    expected, forced = Message.model_validate(exchange.notes["expected"]), exchange.request.forced
    opening = "In a stream, the engine" if exchange.request.settings.stream else "The engine"
    if not exchange.answered:
        topic = "tool-call" if exchange.request.tools else "reasoning"
        # A prefill bypasses the grammar with which the engine may keep the model from writing this very text.
        severity = "warning" if inputs.engine.can("prefill") else "error"
        summary = f"{opening} fails on a text that the model's template writes."
        yield about_parsing(inputs, exchange, topic, summary, "failed", severity=severity)
    elif forced and forced.is_cut:
        yield from cut_reported_as_complete(inputs, exchange)
    elif not (found := difference(expected, exchange.reply.message, marks_of(inputs))):
        yield from broken_rules(inputs, exchange)
    elif found[1] == "unparsed" and not exchange.request.settings.stream:
        yield CallJudge(inputs).unparsed(exchange) if found[0] == "tool-call" else unparsed_reasoning(inputs, exchange)
    else:
        kind = "stream" if exchange.request.settings.stream else found[1]
        what = "leaves markup unparsed in the content" if found[1] == "unparsed" else found[2]
        yield about_parsing(inputs, exchange, found[0], f"{opening} {what}.", kind)
