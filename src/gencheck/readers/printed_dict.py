"""A reply that a script or a notebook printed, as a Python dict or as JSON, perhaps among log lines."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from gencheck.readers.base import BadLine, Reader, Unreadable, as_printed, whole_text
from gencheck.readers.field_names import names_an_exchange
from gencheck.readers.fields import holds_reply, read_record
from gencheck.readers.literals import parse_literal
from gencheck.records.exchange import Exchange

_START = re.compile(r"""\{\s*+(['"])[\w .-]{1,60}\1\s*:|\b(?:RequestOutput|ChatCompletion|Completion)\(\w+=""")
_ENGINE_FIELD = re.compile(
    r"""choices['"]?\s?[:=]\s*+\[\s*+(?:\{|\w+\()|['"](?:generated_text|text_output)['"]\s?:\s*+['"\[]"""
    r"|outputs=\[CompletionOutput\("
)
_TOKEN = re.compile(
    r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|(?P<open>[{\[(])|(?P<close>[}\])])"""
    r"""|(?P<cut>['"].*|(?<![\[,])\n(?=\{['"]))"""
)


def _values(text: str) -> Iterator[tuple[int, str]]:
    """Where each printed value starts, and its text up to the bracket that closes it or the place where it is cut."""
    place = 0
    while start := _START.search(text, place):
        depth, place = 0, len(text)
        for token in _TOKEN.finditer(text, start.start()):
            depth += (token.lastgroup == "open") - (token.lastgroup == "close")
            if depth == 0 or token.lastgroup == "cut":
                place = token.end()
                break
        yield start.start(), text[start.start() : place]


def _recognises(head: str) -> bool:
    """A reply may hold code with a dict in it, so a dict counts only by an engine's fields or by its place."""
    for start, value in _values(head):
        if _ENGINE_FIELD.search(value) and "```" not in head[max(0, start - 20) : start]:
            return True
        if start < 100 and not head[:start].strip("[ \n") and names_an_exchange(value):
            return True
        if head[start - 1 : start] == "\n" and len(head) - start - len(value) < 3:
            with contextlib.suppress(Unreadable):
                return holds_reply(parse_literal(value))
    return False


def _read(lines: Iterable[str]) -> Iterator[Exchange | BadLine]:
    text, line, counted = as_printed(whole_text(lines)), 1, 0
    for start, value in _values(text):
        line, counted = line + text.count("\n", counted, start), start
        # Logs print other dicts too, such as a model's metadata.
        if names_an_exchange(value) or _ENGINE_FIELD.search(value):
            try:
                yield from read_record(parse_literal(value), line)
            except Unreadable as problem:
                yield BadLine(line, str(problem))


PRINTED_DICT = Reader("printed dict", _recognises, _read)
