"""Text as a sequence of tags, words and single characters, so that a comparison never cuts a tag in two."""

import re
from itertools import takewhile

TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z][A-Z_]{2,40}\]")

_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.S)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrtbf\\])")
_DATE_WORD = re.compile(r"[\d\s,./:-]+|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*|\b[A-Z][a-z]+day\b")


def pieces(text: str) -> list[str]:
    return _PIECE.findall(text)


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(pieces(first), pieces(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_shared(pieces(first)[::-1], pieces(second)[::-1])[::-1])


def between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def without_space(text: str) -> str:
    return "".join(text.split())


def without_date(text: str, filler: str = "") -> str:
    return _DATE_WORD.sub(filler, text)


def words(text: str) -> list[str]:
    """Without punctuation, letter case and JSON's escapes, in which two renderings of one value may differ."""
    plain = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    return re.findall(r"[^\W_]+", plain.lower())
