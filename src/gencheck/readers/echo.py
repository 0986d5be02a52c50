"""Output that begins with its own prompt, decoded again from token ids."""

import re

from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.records.texts import shared_length

_SPECIAL = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]")
_PIECE = re.compile(rf"{_SPECIAL.pattern}|\S")
_SPACE = re.compile(r"\s*")
_BOS = re.compile(r"\A(?:<s> ?|<bos>|<\|(?:begin_of_text|startoftext)\|>|<｜begin▁of▁sentence｜>)")
_TEMPLATED = re.compile(
    rf"\s*(?:{_SPECIAL.pattern}) ?(?:{_SPECIAL.pattern}|\s)*+(?!assistant|model).{{1,100000}}?"
    r"(?:\[/INST\]|<[|｜][Aa]ssistant[|｜]>\n?|>(?:assistant|model)(?:<[^<>\s]+>)?\n\n?)",
    re.S,
)


def echo_length(prompt: str, text: str) -> int | None:
    """How much of `text` is the prompt, whatever became of its special tokens and spacing. None if it is not there."""
    if text.startswith(prompt):
        return len(prompt)
    in_prompt = in_text = 0
    for piece in _PIECE.finditer(prompt):
        if (end := _after(piece[0], text, in_text)) is not None:
            in_prompt, in_text = piece.end(), end
        elif len(piece[0]) == 1:
            return None
    last_spaces = _SPECIAL.sub("", prompt[in_prompt:])
    return in_text + shared_length(last_spaces, text[in_text:])


def _after(piece: str, text: str, place: int) -> int | None:
    while True:
        place = _SPACE.match(text, place).end()  # type: ignore[union-attr]
        if text.startswith(piece, place):
            return place + len(piece)
        if len(piece) > 1 or not (added := _SPECIAL.match(text, place)):
            return None
        place = added.end()


def without_echo(prompt: str, text: str) -> str:
    """The text unchanged if it does not begin with the prompt."""
    return text[echo_length(prompt, text) or 0 :]


def without_bos(prompt: str) -> str:
    """A prompt that an engine printed from its ids would get a second BOS when it is tokenised again."""
    return _BOS.sub("", prompt)


def echoed_exchange(label: str, prompt: str | None, text: str, **notes: bool) -> Exchange:
    """For output that is known to hold its prompt. A note says so where the prompt could not be taken off."""
    length = None if prompt is None else echo_length(prompt, text)
    if length is None:
        notes["echoes_prompt"] = True
    return Exchange(id=label, notes=notes, request=Request(prompt=prompt), reply=Reply(text=text[length or 0 :]))


def templated_prompt_in(text: str) -> str:
    """The start of a whole decoded sequence, up to where the assistant's turn begins. Empty for any other text."""
    found = _TEMPLATED.match(text)
    return found[0] if found else ""
