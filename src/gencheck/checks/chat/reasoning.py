"""Stage 3, for the reasoning that the model wrote of itself: is it in its field, and the answer in the content?"""

from collections import Counter
from collections.abc import Iterator

from gencheck.checks.chat.findings import about_parsing, raw_text
from gencheck.checks.chat.rendering import engines_prompt, models_prompt
from gencheck.checks.chat.structure import was_cut
from gencheck.model.markup import TAG, words
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.scorers.observations import Observations


def marks_of(inputs: Observations) -> ReasoningFormat:
    return (inputs.chat_format and inputs.chat_format.reasoning) or ReasoningFormat()


def _prompt(inputs: Observations, exchange: Exchange) -> str:
    return engines_prompt(inputs, exchange) or models_prompt(inputs, exchange) or ""


def split_reasoning(inputs: Observations, exchange: Exchange, text: str, *, was_parsed: bool) -> tuple[str | None, str]:
    """The reasoning in a text, or None if it has none, and what follows it."""
    marks = marks_of(inputs)
    opening, closing, start = marks.opening.strip(), marks.closing.strip(), text.lstrip()
    # After a parser, a text without the closing tag is the answer.
    is_open = marks.is_open_after(_prompt(inputs, exchange)) and not (
        was_parsed and exchange.reply.reasoning is not None
    )
    if not start.startswith(opening) and not (is_open and (closing in text or not was_parsed)):
        return None, text
    reasoning, _, answer = start.removeprefix(opening).partition(closing)
    return reasoning, answer


def unparsed_reasoning(inputs: Observations, exchange: Exchange) -> Finding:
    summary = "The engine leaves the model's reasoning in the content."
    if any(other.reply.reasoning for other in inputs.exchanges):
        return about_parsing(inputs, exchange, "reasoning", summary, "unparsed")
    summary += " It parses none at all, so its reasoning parser is off or is another model's."
    fix = inputs.engine.remedies.get("reasoning-parser", "")
    return about_parsing(
        inputs, exchange, "reasoning", summary, "unparsed", severity="warning", blame="settings", fix=fix
    )


def reasoning_problems(inputs: Observations, exchange: Exchange) -> Iterator[Finding]:
    reply, marks, raw = exchange.reply, marks_of(inputs), raw_text(inputs, exchange)
    closing, wrote = (
        marks.closing.strip(),
        None if raw is None else split_reasoning(inputs, exchange, raw, was_parsed=False),
    )
    if not (reply.reasoning or "").strip():
        in_content, _ = split_reasoning(inputs, exchange, reply.text, was_parsed=True)
        if (in_content or "").strip() or (wrote and wrote[0] and wrote[0].strip() and wrote[0].strip() in reply.text):
            yield unparsed_reasoning(inputs, exchange)
            return
    has_no_answer = bool((reply.reasoning or "").strip()) and not (reply.text.strip() or reply.calls)
    if has_no_answer and _was_an_answer(inputs, exchange, wrote):
        summary = "The engine files the model's answer as reasoning, and leaves the content empty."
        yield about_parsing(inputs, exchange, "reasoning", summary, "answer")
    elif reply.reasoning and closing in reply.text and (raw or "").count(closing) == 1:
        yield about_parsing(inputs, exchange, "reasoning", f"The engine leaves {closing} in the content.", "markup")
    elif wrote and _lost_words(inputs, exchange, *wrote):
        yield about_parsing(
            inputs, exchange, "reasoning", "The engine loses text of the reasoning or the answer.", "lost"
        )


def _was_an_answer(inputs: Observations, exchange: Exchange, wrote: tuple[str | None, str] | None) -> bool:
    """Special tokens may be missing from a raw text, so only ids or a closed block show that there was no reasoning."""
    is_closed = marks_of(inputs).is_closed_after(_prompt(inputs, exchange))
    if wrote is None:
        return is_closed and not was_cut(exchange)
    if wrote[0] is None:
        return is_closed or bool(exchange.reply.token_ids)
    answer = TAG.sub("", wrote[1]).strip()
    return bool(answer) and answer in (exchange.reply.reasoning or "")


def _lost_words(inputs: Observations, exchange: Exchange, reasoning: str | None, answer: str) -> bool:
    """A server may withhold all of the reasoning, and may hold back the last word of a reply that is cut off."""
    reply, format = exchange.reply, inputs.chat_format
    if reasoning is None or (exchange.request.tools and (reply.calls or was_cut(exchange))):
        answer = ""
    wrote = words(TAG.sub(" ", f"{reasoning if reply.reasoning and reasoning else ''} {answer}"))[
        : -1 if was_cut(exchange) else None
    ]
    lost = Counter(wrote) - Counter(words(f"{reply.reasoning or ''} {reply.text}"))
    return not exchange.request.settings.stop and bool(set(lost) - set(words(format.answer_opening if format else "")))
