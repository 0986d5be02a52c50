"""Puts a parsed reply back into the text that the model wrote, and tells which of its tokens are then a guess."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.model.turns import reply as turn_of
from gencheck.model.vocabulary import Vocabulary
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.exchange import Exchange
from gencheck.records.scores import Scores
from gencheck.scorers.alignment import AlignedReply
from gencheck.stats.thresholds import OTHER_MARKUP_MARGIN

_NEAR_AN_EDGE = 2  # Tokens. The white space around the reasoning is a guess.


def has_markup(exchange: Exchange, card: ModelCard) -> bool:
    """Whether the engine took something out of the text."""
    reply, opening = exchange.reply, exchange.request.messages and card.chat_format.answer_opening
    return bool(reply.calls or reply.reasoning or (opening and reply.text and opening not in reply.text))


def written_text(exchange: Exchange, card: ModelCard, prompt: str) -> str | None:
    """None if it cannot be put back."""
    reply = exchange.reply
    if reply.raw_text is not None:
        return reply.raw_text
    if not has_markup(exchange, card):
        return None if reply.reasoning == "" else _without_the_prompts_tags(exchange, card, prompt)
    if not card.template or (reply.calls and not card.chat_format.calls):
        return None
    writer = card.turn_writer(exchange.request.template_arguments)
    if reply.reasoning and not writer.reasoning:
        if card.vocabulary.id_of("<think>") is None:
            return None
        writer = replace(writer, reasoning=ReasoningFormat())
    with suppress(TemplateRefuses):
        text = writer.written(turn_of(reply.text, *reply.calls or (), reasoning=reply.reasoning), prompt)
        # Most parsers pass the arguments on as they were written, and some write them anew. The count tells which.
        as_sent = text
        for call in reply.calls or ():
            as_sent = as_sent.replace(json.dumps(call.values or call.arguments, ensure_ascii=False), call.arguments, 1)
        count = (reply.completion_tokens or 0) - (reply.finish_reason != "length")
        texts = [text, as_sent] if count > 0 else [text]
        best = min(texts, key=lambda each: abs(len(card.vocabulary.encode_continuation(each)) - count))
        return best if all(call.name in best for call in reply.calls or ()) else None
    return None


def _without_the_prompts_tags(exchange: Exchange, card: ModelCard, prompt: str) -> str:
    """With no reasoning parser, a server may start the content with the tags that ended the prompt."""
    text, marks = exchange.reply.text, exchange.request.messages and card.chat_format.reasoning
    if not marks or not (marks.is_open_after(prompt) or marks.is_closed_after(prompt)):
        return text
    return text.removeprefix(prompt[max(0, prompt.rfind(marks.opening.strip())) :])


def leave_out_guesses(reading: AlignedReply, scores: Scores, exchange: Exchange, vocabulary: Vocabulary) -> None:
    """Markup that was put back may not be what the model wrote, and an engine may mask tokens inside a call.

    So only the reasoning, the content, the names and the string values can count against the engine.
    """
    reply, pieces = exchange.reply, [vocabulary.piece(token) for token in scores.output]
    ends = np.cumsum([len(piece) for piece in pieces])
    starts, text = ends - [len(piece) for piece in pieces], b"".join(pieces)
    is_exact = bool(reply.token_ids) or reply.raw_text is not None
    is_known, near_edges, place = np.zeros(len(pieces), bool), set[int](), 0
    for prose in filter(None, (_bytes(reply.reasoning or "").strip(), _bytes(reply.text).strip())):
        if (start := text.find(prose, place)) >= 0:
            place = start + len(prose)
            is_known |= (starts >= (0 if is_exact else start)) & (ends <= place)
            for edge in (
                () if is_exact else np.searchsorted(ends, [start, place], side="right")[: 1 + (place < len(text))]
            ):
                near_edges |= set(range(max(0, edge - _NEAR_AN_EDGE), edge + _NEAR_AN_EDGE + 1))
    for value in (value for call in reply.calls or () for value in _strings([call.name, call.values])):
        if (start := text.find(_bytes(value), place)) >= 0:
            is_known |= (starts >= start) & (ends <= start + len(_bytes(value)))
    for row in map(int, np.flatnonzero(scores.margins[: len(pieces)] > 0)):
        if is_known[row] and row not in near_edges:
            continue
        reading.doubtful.add(row)
        wanted, put = vocabulary.piece(int(scores.top_ids[row, 0])).strip(), pieces[row].strip()
        is_other_markup = not (is_exact or is_known[row]) and (row not in near_edges or not reply.reasoning)
        if is_other_markup and wanted and put and scores.margins[row] > OTHER_MARKUP_MARGIN:
            reading.known_until = min(row, len(pieces) if reading.known_until is None else reading.known_until)
            reading.why_partial = "tool-call" if reply.calls else "reasoning-withheld"
            return


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
