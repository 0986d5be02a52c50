"""Text that is neither language nor code. Each oddity counts, and only many of them close together are a fault."""

import re
from collections.abc import Sequence
from itertools import pairwise

from gencheck.checks.defects.base import Defect, Sample
from gencheck.checks.defects.scripts import Stray, strays_in

_ABOUT_LANGUAGES = re.compile(
    r"languages|translat|multiling|scripts|alphabets|unicode|kaomoji|emoticon|etymolog|loan ?word|around the world|"
    r"countries|native|i18n|locali[sz]|Chinese|Japanese|Korean|Russian|Arabic|Greek|Hindi|Hebrew|Thai\b|kanji|"
    r"翻译|语言|翻訳|言語|язык|перев",
    re.I,
)
_ASKS_FOR_NONSENSE = re.compile(
    r"gibberish|nonsense|random|glitch|zalgo|password|symbols|special char|cipher|obfusc", re.I
)
_ASKS_FOR_WORDS = re.compile(r"list|words|keyword|tags|synonym|names|without punct|lorem|stream of", re.I)

# Pairs of words that English never has, and pairs of marks that neither prose nor code has.
_IMPOSSIBLE = re.compile(
    r" the(?:[.,;] | (?:the|of|and|that|which|a|to|in) )| (?:a (?:the|a|of)|of (?:of|and|to|in)|in (?:of|in)) "
)
_SOUP = re.compile(r"[,;](?:[,%!?]|\.(?![.\w/]))(?![,\w])|[a-z ]\( ?[.,;] ?[a-z ]|[a-z],[a-z]+ [a-z]+ |\ufffd+")
# Where pieces of identifiers meet.
_SEAM = re.compile(r"[a-z][A-Z]|[a-z][$@][a-z]|[a-z]_[A-Za-z]|[A-Z]{3}[a-z]{2}")
_BRACKET = re.compile(r"[()\[\]{}]")
_OPENING = {")": "(", "]": "[", "}": "{"}
_HARMLESS_CLOSING = re.compile(r"(?:(?:^|\s)(?:\w{1,2}|[ivx]{3,4})|[:;=]-?|\d|^[\s)\]};,]*)\Z", re.M)
_SEPARATOR = re.compile(r"[.,;:!?] |\n\s*| [-|–] ")
_SHORT_WORD = re.compile(r" [a-zà-ž]{1,3}(?= )")
_SEAMED_WORD = re.compile(rf"\b(?=\w*[a-z]{{3}})\w*(?:{_SEAM.pattern})\w*")
_CODE_OR_TAGS = re.compile(r"://| = | #\w+ +#|</\w+>|\bSELECT |\w=[\"']| --\w")

_NOISE = re.compile(r"(?:[!-`{-~]|[ a-z\n](?![ a-z\n])){24,}")
_RARE_MARKS, _FEWEST_RARE_MARKS = "!\"#$%&'@;?", 5
_NOTATION = re.compile(r"#\$%&'|@#\$%|\(\?[:=!<]|\[\^|\w-\w\]|\\[dws]|\A=[A-Z]+\(")

_WINDOW = 280
_ENOUGH, _ENOUGH_UNINVITED = 6.5, 4
# In prose, about a third of the words are short.
_FEWEST_WORDS, _MOST_SHORT_WORDS, _WORDS_TO_A_SEPARATOR = 7, 0.28, 9
_LATIN_SHARE, _DISTINCT_SHARE, _SHORTEST_MEAN_WORD = 0.68, 0.7, 6.3


def unlike_language(sample: Sample) -> Defect | None:
    text, strays = sample.text, strays_in(sample.text, sample.prompt)
    for start in _windows(text, strays):
        window, near = text[start : start + _WINDOW], [s for s in strays if start <= s.start < start + _WINDOW]
        what = _oddities(sample, start, near) or _heap(sample, window) or _noise(sample, window)
        if what and not _ASKS_FOR_NONSENSE.search(sample.prompt):
            start = near[0].start if near else start
            return Defect("salad", start, len(text), what, start + 60)
    return None


def _windows(text: str, strays: Sequence[Stray]) -> Sequence[int]:
    """A reply that has derailed stays so, and one window in three finds it."""
    last = max(0, len(text) - _WINDOW)
    starts = range(last % (3 * _WINDOW), last + 1, 3 * _WINDOW)
    return sorted({*starts, *(min(last, max(0, s.start - 40) // 40 * 40) for s in strays[:100])}) if strays else starts


def _oddities(sample: Sample, start: int, strays: Sequence[Stray]) -> str | None:
    window = sample.text[start : start + _WINDOW]
    of_words = 1.7 * len(_IMPOSSIBLE.findall(window))
    unpaired = _unpaired(sample.text, start)
    if not (strays or of_words or unpaired > 1):
        return None
    scripts, of_marks = len({stray.script for stray in strays}), min(4, unpaired) + len(_SOUP.findall(window))
    is_invited = bool(strays and (_ABOUT_LANGUAGES.search(sample.prompt) or _ABOUT_LANGUAGES.search(window)))
    of_scripts: float = sum(stray.is_glued for stray in strays)
    if strays and not is_invited:
        of_scripts = min(of_scripts + len(strays), 2.5 * scripts + 1) + 1.5 * (scripts - 1)
    certain = of_words + of_marks + of_scripts
    total = certain + min(certain, 0.5 * len(_SEAM.findall(window)))
    if total < (_ENOUGH_UNINVITED if scripts > 1 and sample.prompt and not is_invited else _ENOUGH):
        return None
    if not (strays or of_words) and sum(map(str.isalpha, window)) < len(window) / 2:
        return None  # A drawing.
    return "mixes unrelated scripts and scraps of code" if strays else "strings words and marks together at random"


def _unpaired(text: str, start: int) -> int:
    """Closing brackets in the window that close nothing, or the wrong thing."""
    end = start + _WINDOW
    window = text[start:end]
    if not [
        mark for mark, opening in _OPENING.items() if mark in window and window.count(mark) > window.count(opening)
    ]:
        return 0
    opened: list[str] = []
    count = 0
    for bracket in _BRACKET.finditer(text, max(0, start - 8 * _WINDOW), end):
        place = bracket.start()
        if bracket[0] not in _OPENING:
            opened.append(bracket[0])
        elif opened and opened[-1] == _OPENING[bracket[0]]:
            opened.pop()
        elif place >= start and not _HARMLESS_CLOSING.search(text, max(0, place - 40), place):
            count += 1
    return count


def _heap(sample: Sample, window: str) -> str | None:
    """Words with little to hold them together: hardly any punctuation, and few of the short words of any language."""
    if not _FEWEST_WORDS <= window.count(" ") < len(window) / _SHORTEST_MEAN_WORD:
        return None
    words = window.split()
    if len(words) < _FEWEST_WORDS or window.count(", ") + window.count(". ") > len(words) / _WORDS_TO_A_SEPARATOR:
        return None
    short = len(_SHORT_WORD.findall(window)) / len(words)
    if short > _MOST_SHORT_WORDS or len(_SEPARATOR.findall(window)) > len(words) / _WORDS_TO_A_SEPARATOR:
        return None
    is_latin = sum(each.isascii() and each.isalpha() for each in window) > _LATIN_SHARE * len(window)
    if not is_latin or len(set(words)) < _DISTINCT_SHARE * len(words) or _CODE_OR_TAGS.search(window):
        return None
    seams = len(set(_SEAMED_WORD.findall(window))) / len(words)
    capitals = sum(word[0].isupper() for word in words[1:]) / len(words)
    is_jumbled = seams * len(words) >= (2 if len(words) >= 10 else 4) and 0.05 < capitals < 0.7 and short < 0.08 + seams
    is_endless = (
        len(window) == _WINDOW and short < 0.08 and not (sample.ended_itself or _SEPARATOR.search(window.strip()))
    )
    if (is_jumbled or is_endless) and not _ASKS_FOR_WORDS.search(sample.prompt):
        return "heaps up words that make no sentence"
    return None


def _noise(sample: Sample, window: str) -> str | None:
    """Punctuation, digits and capitals are the first tokens of most vocabularies, so damaged logits pick them."""
    if sum(map(window.__contains__, _RARE_MARKS)) < _FEWEST_RARE_MARKS:
        return None
    for run in _NOISE.findall(window):
        is_varied = sum(mark in run for mark in _RARE_MARKS) >= _FEWEST_RARE_MARKS
        is_random = len(set(pairwise(run))) > _DISTINCT_SHARE * min(len(run), _WINDOW / 2)
        is_notation = len(run) < _WINDOW / 4 and _NOTATION.search(run)
        if is_varied and is_random and len(run) > min(len(sample.text), _WINDOW) / 2 and not is_notation:
            return "is random punctuation"
    return None
