"""Words in a script that neither the prompt nor the reply's own sentences use."""

import re
from functools import cache
from typing import Any, NamedTuple

_SPACED = (
    "Cyrillic Greek Arabic Hebrew Devanagari Bengali Tamil Telugu Kannada Malayalam Gujarati Gurmukhi Sinhala Georgian "
    "Armenian Ethiopic Hangul"
)
_LETTERS = {name: rf"\p{{{name}}}" for name in f"{_SPACED} Thai Lao Khmer Myanmar Tibetan".split()}
_LETTERS["Han"] = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
_BEYOND_LATIN = re.compile("[\u0370-\u1dff\u3040-\ud7ff]")
_LONGEST_SYMBOL = 2
_MOST_STRAYS = 400


class Stray(NamedTuple):
    start: int
    script: str
    is_glued: bool
    """To a word in Latin letters."""


@cache
def _patterns(script: str) -> tuple[Any, Any]:
    """Of a word, and of a piece of a sentence."""
    import regex

    word = rf"[{_LETTERS[script]}][{_LETTERS[script]}\p{{M}}]*+"
    if script in _SPACED.split():
        return regex.compile(word), regex.compile(rf"(?<![A-Za-z])(?:{word},? ){{3}}{word}")
    return regex.compile(word), regex.compile(
        rf"[{_LETTERS[script]}\p{{M}}]{{16}}|[{_LETTERS[script]}]{{3}}[，。、：？！]"
    )


@cache
def _script_of(character: str) -> str | None:
    if not _BEYOND_LATIN.match(character):
        return None
    return next((script for script in _LETTERS if _patterns(script)[0].match(character)), None)


def _scripts_in(text: str) -> set[str]:
    return set() if text.isascii() or not _BEYOND_LATIN.search(text) else {*filter(None, map(_script_of, set(text)))}


def _is_set_apart(text: str, start: int, end: int) -> bool:
    """Quoted, bracketed or listed, as a writer does with a foreign word."""
    before, after = text[max(0, start - 2) : start], text[end : end + 2]
    opens, closes = (
        any(mark in before for mark in "([\"'“«「（*`:：,|-–—=/\n"),
        any(m in after for m in "()]\"'”»」）*`,|:/\n"),
    )
    is_enclosed = (opens or start == 0) and (closes or after.strip() in ("", "."))
    return is_enclosed or after.startswith((*")”»」）", " ("))


def strays_in(text: str, prompt: str) -> list[Stray]:
    strays = []
    foreign = [script for script in _scripts_in(text) if not _patterns(script)[1].search(text)]
    for script in set(foreign) - _scripts_in(prompt) if foreign else ():
        for _, word in zip(range(_MOST_STRAYS), _patterns(script)[0].finditer(text), strict=False):
            start, end = word.span()
            is_symbol = script == "Greek" and end - start <= _LONGEST_SYMBOL
            if not is_symbol and not _is_set_apart(text, start, end):
                edges = text[max(0, start - 1) : start] + text[end : end + 1]
                strays.append(Stray(start, script, any(each.isascii() and each.isalpha() for each in edges)))
    return sorted(strays)
