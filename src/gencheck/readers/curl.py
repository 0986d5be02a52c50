"""The URLs and bodies of pasted curl commands. They are read as text, and nothing in them is run or expanded."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from gencheck.readers.base import Unreadable
from gencheck.records.secrets import learn_keys

COMMAND = re.compile(r"""^[ \t]*(?:[$%>] )?curl(?:\.exe)?(?=[\s\\^`]+(?:-|['"]?(?:https?://|localhost|\d|\$)))""", re.M)

_WORD_PART = re.compile(
    r"""(?P<space>[ \t\xa0]++|[\\^`][ \t]*\n)|'(?P<single>[^']*+)'|\$'(?P<escaped>(?:[^'\\]|\\.)*+)'"""
    r"""|"(?P<double>(?:[^"\\]|\\.)*+)"|\\(?P<quoted>.)|(?P<bare>[^\s'"\\|;])""",
    re.S,
)
_HERE_DOCUMENT = re.compile(r"""<<-?\s*['"]?(\w+)['"]?[^\n]*\n(.*?)\n\s*\1\b""", re.S)
_BODY_FLAG = re.compile(r"(?:--data(?:-raw|-binary|-ascii)?|--json)(?:=|$)|-[sSLNkvi]*d")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class CurlCommand(NamedTuple):
    path: str
    body: str


def line_of(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def curl_commands(text: str) -> Iterator[tuple[int, CurlCommand | Unreadable]]:
    """Each with its line. What stands between them, such as their output, is left out."""
    end = 0
    while start := COMMAND.search(text, end):
        words, end = _words(text, start.end())
        try:
            yield line_of(text, start.start()), _command(words, text[start.end() :], text[end : end + 1])
        except Unreadable as problem:
            yield line_of(text, start.start()), problem


def _words(text: str, place: int) -> tuple[list[str], int]:
    """As a POSIX shell splits one command, and where that ends."""
    words: list[list[str]] = [[]]
    while part := _WORD_PART.match(text, place):
        kind, place = part.lastgroup or "", part.end()
        if kind == "space":
            words.append([])
        elif kind == "double":
            words[-1].append(re.sub(r'\\(?:(["\\$`])|\n)', lambda match: match[1] or "", part[kind]))
        elif kind == "escaped":
            words[-1].append(re.sub(r"\\(u[0-9a-fA-F]{4}|.)", _unescaped, part[kind], flags=re.S))
        else:
            words[-1].append(part[kind])
    return ["".join(word) for word in words if word], place


def _unescaped(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPES.get(match[1], match[1])


def _command(words: list[str], source: str, stopped_at: str) -> CurlCommand:
    bodies = [
        word[flag.end() :] or following
        for word, following in zip(words, [*words[1:], ""], strict=True)
        if (flag := _BODY_FLAG.match(word))
    ]
    others = [word for word in words if not any(body and body in word for body in bodies)]
    learn_keys(*others)
    if stopped_at in ("'", '"'):
        raise Unreadable("a quote in its curl command is not closed")
    if len(bodies) != 1:
        raise Unreadable("its curl command needs one JSON body, after -d")
    body = bodies[0]
    if body.startswith("@-") and (document := _HERE_DOCUMENT.search(source)):
        body = document[2]
    elif body.startswith("@"):
        raise Unreadable("its curl command takes the body from a file, which you can give to --prompts itself")
    url = next((word for word in others if re.match(r"https?://|[\w$.{}-]+(:\w+)?/(v1|api|chat|completion)", word)), "")
    try:
        return CurlCommand(urlsplit(url).path, body)
    except ValueError:
        return CurlCommand("", body)
