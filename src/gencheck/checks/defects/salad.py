"""Text that is neither language nor code: it ends like random tokens, mixes scripts, or heaps up words."""

import re

from gencheck.checks.defects.base import Defect, Sample
from gencheck.checks.defects.heaps import SEAM, heap_in
from gencheck.checks.defects.scripts import strays_in
from gencheck.checks.defects.surprise import WINDOW, surprise

_ABOUT_LANGUAGES = re.compile(
    r"languages|translat|multiling|scripts|alphabets|unicode|kaomoji|emoticon|etymolog|loan ?word|around the world|"
    r"countries|native|i18n|locali[sz]|Chinese|Japanese|Korean|Russian|Arabic|Greek|Hindi|Hebrew|Thai\b|kanji|"
    r"翻译|语言|翻訳|言語|язык|перев",
    re.I,
)
_ASKS_FOR_NONSENSE = re.compile(
    r"gibberish|nonsense|random|glitch|zalgo|password|symbols|special char|cipher|obfusc", re.I
)
_ASKS_FOR_A_NOTATION = re.compile(r"reg(?:ex|ular ex)|command|formula|one-liner|ascii|draw|emoticon|notation", re.I)
_IN_BRACKETS = re.compile(r"\([^][(){}]*\)|\[[^][(){}]*\]|\{[^][(){}]*\}")
_QUOTED = re.compile(r"""\s*(["'`]).*\1\s*""")
_ASKS_FOR_WORDS = re.compile(r"list|words|keyword|tags|synonym|names|without punct|lorem|stream of", re.I)

_WINDOW = 280
_ENOUGH_BITS, _ENOUGH_BITS_IN_A_NOTATION, _BITS_FOR_A_STRAY_BRACKET = 20, 120, 3
_DEEPEST_NESTING = 12


def unlike_language(sample: Sample) -> Defect | None:
    found = _mixed_scripts(sample) or _random_tokens(sample) or _heaped_words(sample)
    if not found or _ASKS_FOR_NONSENSE.search(sample.prompt):
        return None
    return Defect("salad", found[0], len(sample.text), found[1], found[0] + 60)


def _random_tokens(sample: Sample) -> tuple[int, str] | None:
    """A reply that has derailed stays so, and its end shows it."""
    text, stray = sample.text, _BITS_FOR_A_STRAY_BRACKET * _stray_brackets(sample.text)
    bits, start = surprise(text, sample.prompt, _ENOUGH_BITS - stray)
    if bits + stray < _ENOUGH_BITS or (bits + stray < _ENOUGH_BITS_IN_A_NOTATION and _may_be_a_notation(sample, start)):
        return None
    start = start if bits >= _ENOUGH_BITS else max(0, len(text) - WINDOW)
    while start and (earlier := surprise(text[:start], sample.prompt, _ENOUGH_BITS))[0] >= _ENOUGH_BITS:
        start = earlier[1]
    return start, "strings words and marks together at random"


def _without_pairs(text: str) -> str:
    """Each bracket that has its partner is blanked, with what lies between them."""
    for _ in range(_DEEPEST_NESTING):
        text, pairs = _IN_BRACKETS.subn(lambda pair: "_" * len(pair[0]), text)
        if not pairs:
            break
    return text


def _stray_brackets(text: str) -> int:
    """Those near its end that close nothing, where they are of several kinds. Numbers of a list and smiles are not."""
    end = text[-WINDOW:]
    if sum(end.count(closing) > end.count(opening) for opening, closing in ("()", "[]", "{}")) < 2:
        return 0
    lines = _without_pairs(text[-8 * WINDOW :])[-WINDOW:].splitlines()
    strays = [mark for line in lines for mark in line.lstrip(" \t)]};,") if mark in ")]}"]  # A block may end there.
    return len(strays) * (len(set(strays)) > 1)


def _may_be_a_notation(sample: Sample, start: int) -> bool:
    """A regular expression or a drawing is as odd as noise. But it is asked for or set apart, or keeps to rules."""
    line = sample.text[sample.text.rfind("\n", 0, start + 1) + 1 :][-2 * WINDOW :]
    is_paired = (rest := _without_pairs(line)) != line and not set(rest) & set("()[]{}")
    is_drawn = not line.strip(" \n.-_/\\|")
    is_set_apart = "```" in sample.text or bool(_QUOTED.fullmatch(line))
    return is_paired or is_drawn or is_set_apart or bool(_ASKS_FOR_A_NOTATION.search(sample.prompt))


def _mixed_scripts(sample: Sample) -> tuple[int, str] | None:
    """A few stray tokens may lie in a fluent reply."""
    strays = strays_in(sample.text, sample.prompt)
    for first in strays[:100]:
        near = [stray for stray in strays if 0 <= stray.start - first.start < _WINDOW]
        scripts, signs = len({stray.script for stray in near}), sum(1 + stray.is_glued for stray in near)
        around = sample.text[max(0, first.start - 40) :][:_WINDOW]
        is_invited = _ABOUT_LANGUAGES.search(sample.prompt) or _ABOUT_LANGUAGES.search(around)
        if scripts > 1 and signs + bool(sample.prompt) * (1 + bool(SEAM.search(around))) > 3 and not is_invited:
            return first.start, "mixes unrelated scripts and scraps of code"
    return None


def _heaped_words(sample: Sample) -> tuple[int, str] | None:
    if (start := heap_in(sample)) is None or _ASKS_FOR_WORDS.search(sample.prompt):
        return None
    return start, "heaps up words that make no sentence"
