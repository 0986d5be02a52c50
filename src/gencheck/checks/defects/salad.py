"""Words that make no language."""

import re
from functools import cache
from typing import Any

from gencheck.checks.defects.base import Defect, Sample

_SCRIPTS = (
    "Cyrillic Greek Arabic Hebrew Devanagari Bengali Tamil Telugu Kannada Malayalam Gujarati Thai Lao Khmer Myanmar "
    "Georgian Armenian Ethiopic Hangul"
)
_ABOUT_LANGUAGES = re.compile(
    r"languages|translat|multiling|scripts|alphabets|unicode|kaomoji|emoticon|etymolog|loan ?word|around the world|"
    r"countries|native|gibberish|nonsense|random|glitch|zalgo|i18n|locali[sz]|翻译|语言|翻訳|言語|язык|перев",
    re.I,
)
_ABOUT_LISTS = re.compile(
    r"list|words|keyword|tags|synonym|names|nonsense|gibberish|random|without punct|lorem|stream of", re.I
)
_CODE_DEBRIS = re.compile(r"\w[$@]\w|\)\]?\);|\*/|/>|[a-z]\.[a-z]+[A-Z]|(?<![A-Za-z])_[A-Za-z]{2}|[a-z][A-Z]{3}")
_SMALL_WORDS = frozenset(
    "the a an of to in and or is are was for with on that it as by at be this from not you i we he she they de la el "  # noqa: SIM905
    "le les et en que der die das und il di che y un una het van og och na se".split()
)
# Mixed scripts are counted in a window of characters. One of anything is a name or a quotation; two begin a pattern.
_WINDOW = 240
_SEVERAL = 2
_MANY_SCRIPTS = 3
_MANY_RUNS = 4
_MUCH_DEBRIS = 5
_LONGEST_GREEK_SYMBOL = 2
_OTHER_LANGUAGE_SHARE = 0.6
# A heap of words is told from the reply's last characters. In prose, about a third of the words are small ones.
_HEAP_TAIL = 360
_LEAST_HEAP_WORDS = 21
_DISTINCT_SHARE = 0.8
_SMALL_WORD_SHARE = 0.04


@cache
def _script_runs() -> Any:
    import regex

    named = [rf"(?P<{name}>\p{{{name}}}[\p{{{name}}}\p{{M}}]*)" for name in _SCRIPTS.split()]
    return regex.compile("|".join([r"(?P<Han>[\p{Han}\p{Hiragana}\p{Katakana}]+)", *named]))


def _foreign_runs(sample: Sample) -> list[Any]:
    """Runs in a script that the prompt does not use. Lone Greek letters are mathematics."""
    own = set() if sample.prompt.isascii() else {run.lastgroup for run in _script_runs().finditer(sample.prompt)}
    runs = _script_runs().finditer(sample.text)
    words = (run for run in runs if run.lastgroup != "Greek" or len(run[0]) > _LONGEST_GREEK_SYMBOL)
    return [run for run in words if run.lastgroup not in own]


def _is_set_apart(text: str, start: int, end: int) -> bool:
    """Quoted, bracketed or listed, as a writer does with a foreign word."""
    before, after = text[max(0, start - 3) : start], text[end : end + 3]
    return (
        start == 0
        or any(mark in before for mark in "([\"'“«「*`:,|-–—=\n")
        or any(m in after for m in "()]\"'”»」*`,|:")
    )


def mixed_scripts(sample: Sample) -> Defect | None:
    text = sample.text
    if text.isascii() or max(text) < "\u0370" or len(runs := _foreign_runs(sample)) < _SEVERAL:
        return None
    is_mostly_foreign = sum(len(run[0]) for run in runs) > _OTHER_LANGUAGE_SHARE * len(text)
    if is_mostly_foreign and len({run.lastgroup for run in runs}) < _MANY_SCRIPTS:
        return None  # The reply is simply in another language.
    stray = [run for run in runs if not _is_set_apart(text, *run.span())]
    invited = bool(_ABOUT_LANGUAGES.search(sample.prompt))
    for index, first in enumerate(stray[:200]):
        near = [run for run in stray[index : index + 40] if run.start() < first.start() + _WINDOW]
        scripts = len({run.lastgroup for run in near})
        debris = len(_CODE_DEBRIS.findall(text, max(0, first.start() - 40), first.start() + _WINDOW))
        glued = sum(text[run.start() - 1].isascii() and text[run.start() - 1].isalpha() for run in near)
        by_scripts = (
            scripts >= _MANY_SCRIPTS and len(near) >= _MANY_RUNS and (max(glued, debris) >= _SEVERAL or not invited)
        )
        least_debris = 1 if scripts >= _SEVERAL else _MUCH_DEBRIS
        by_debris = not invited and len(near) >= _SEVERAL and debris >= least_debris and "```" not in text
        if by_scripts or by_debris:
            return Defect(
                "salad", first.start(), len(text), "mixes unrelated scripts and scraps of code", first.end() + 60
            )
    return None


def word_heap(sample: Sample) -> Defect | None:
    """A long stretch with no punctuation and none of the small words that hold a sentence together."""
    tail = sample.text[-_HEAP_TAIL:]
    if sample.ended_itself or len(tail) < _HEAP_TAIL or any(mark in tail for mark in ".,\n") or not tail.isascii():
        return None
    words = tail.lower().split()
    is_heap = (
        len(words) >= _LEAST_HEAP_WORDS
        and all(word.replace("-", "").isalpha() for word in words)
        and len(set(words)) > _DISTINCT_SHARE * len(words)
    )
    lacks_small_words = sum(word in _SMALL_WORDS for word in words) < _SMALL_WORD_SHARE * len(words)
    if is_heap and lacks_small_words and not _ABOUT_LISTS.search(sample.prompt):
        start = len(sample.text) - len(tail)
        return Defect("salad", start, len(sample.text), "heaps up words and never repeats one", start + 60)
    return None
