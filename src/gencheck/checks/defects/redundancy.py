"""Replies that stop saying anything new, though not in an exact repetition: they compress too well, or stutter."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from operator import eq
from typing import NamedTuple
from unicodedata import category

from gencheck.checks.defects.base import Defect, Sample
from gencheck.checks.defects.repetition import asks_for_repeats, is_rule_or_data, was_asked_for


class _Limits(NamedTuple):
    """Compressed bytes for each character of a stretch. Sound prose needs about 0.55, and code 0.3."""

    characters: int
    prose: float
    finished_prose: float
    other: float


_AT_THE_END = (
    _Limits(2400, 0.11, 0.08, 0.055),
    _Limits(600, 0.23, 0.17, 0.1),
    _Limits(300, 0.3, 0.21, 0.12),
    _Limits(150, 0.27, 0.17, 0.15),
)
_RECOVERED_FROM = _Limits(200, 0.14, 0.14, 0.06)
# A reply that has no words at all may be much shorter.
_SHORTEST_WHOLE, _FEWEST_IN_A_TEXT, _FEWEST_MARKS = 48, 16, 30
_OF_LAYOUT = "-=_─━═|0"
_PROSE_SHARE = 0.8
_PIECE, _PIECES_TRIED = 8, 6
_LONGEST_DRAWN_LINE, _MOST_DRAWN_LINES = 160, 60

# Indentation, and the padding and rules of a table.
_LAYOUT = re.compile(r"(?m)^[ \t]{2,80}+(?=\S)|(?<=\|)[ :=-]{3,}+(?=\|)|(?<=[^\s|]) {2,}+(?=\|)|(?<=\|) {2,}+(?=\S)")
_FINISHED = re.compile(r"""(?:[.!?。！？)\]}>"*|]|```)\s*\Z""")
_RUN = re.compile(r"(.)\1{5,}", re.S)
_NUMBERS = re.compile(r"[\d\s,.\[\]|&\\-]*")

_STUTTER_TAIL, _FEWEST_LETTERS, _FEWEST_STUTTERS, _STUTTER_SHARE = 160, 24, 4, 0.5
_SQUARE = re.compile(r"([^\W\d]{2,14}?)\1+")
_DOUBLED_WORD, _FEWEST_DOUBLED_WORDS = re.compile(r"(?<!\S)([a-z]{2,}) \1(?!\S)"), 3
_CJK_SQUARE = re.compile(r"([\u3040-\u9fff]{1,4}?)\1+")
_NO_LETTER = re.compile(r"[\W_]+")


def _size(text: str) -> int:
    """One byte stands for each character, so that the limits hold in any script."""
    return len(zlib.compress(text.encode("utf-16-le", "replace")[::2], 6, -12))


def _recurs(text: str, start: int, end: int) -> bool:
    """Whether some pieces of a stretch come again and again in it, which is far quicker to see than its size."""
    places = range(start + _PIECE, end - _PIECE, (end - start) // _PIECES_TRIED)
    may_be_rare = len(places) - _PIECES_TRIED // 2
    for place in places:
        may_be_rare -= text.count(text[place : place + _PIECE], start, end) <= 2
        if may_be_rare < 0:
            return False
    return True


def _stretches(text: str) -> Iterator[tuple[int, int, _Limits]]:
    end, length = len(text), _RECOVERED_FROM.characters
    for limits in _AT_THE_END:
        if end >= limits.characters and _recurs(text, end - limits.characters, end):
            yield end - limits.characters, end, limits
    for start in range(0, end - length, length // 2):
        if text.count(text[start + _PIECE : start + 2 * _PIECE], start, start + length) > _PIECES_TRIED:
            yield start, start + length, _RECOVERED_FROM


def _is_finished(sample: Sample) -> bool:
    """By its last character, where the finish reason is unknown."""
    return sample.ended_itself if sample.finish_reason else bool(_FINISHED.search(sample.text[-8:]))


def _is_drawn(text: str) -> bool:
    """As a picture, a matrix or a table is: in several short lines that differ."""
    lines = text.strip("\n").split("\n")
    is_compact = len(lines) <= _MOST_DRAWN_LINES and "\n\n\n\n" not in text.strip("\n")
    is_compact &= sum(len(line.rstrip()) < 2 for line in lines) <= len(lines) / 4
    return is_compact and len(set(lines)) >= 3 and max(map(len, lines)) <= _LONGEST_DRAWN_LINE


def compresses_too_well(sample: Sample) -> Defect | None:
    text = sample.text
    for start, end, limits in _stretches(text):
        if _size(text[start:end]) >= limits.prose * limits.characters:
            continue
        is_finished = _is_finished(sample)
        stretch = _without_layout(text, start, end)
        is_prose = sum(category(each)[0] in "LM" for each in stretch) > _PROSE_SHARE * len("".join(stretch.split()))
        limit = (limits.finished_prose if is_finished else limits.prose) if is_prose else limits.other
        if len(stretch) < limits.characters / 2 or _size(stretch) >= limit * len(stretch):
            continue
        is_data = _is_drawn(stretch) or (_NUMBERS.fullmatch(stretch) and is_finished and _RUN.sub("", stretch).strip())
        if (
            (is_prose or not is_data)
            and not is_rule_or_data(stretch, text, start)
            and not _is_invited(stretch, sample, is_finished=is_finished)
        ):
            return _stuck(stretch, start, end)
    return None


def hardly_a_word(sample: Sample) -> Defect | None:
    """A short reply that is nearly all runs, or one mark among white space."""
    text = sample.text.lstrip("`")
    is_short = _SHORTEST_WHOLE <= len(text) < _AT_THE_END[1].characters
    if not is_short or sample.ended_itself or len(set(text[:_SHORTEST_WHOLE])) >= _FEWEST_IN_A_TEXT:
        return None
    rest, (mark, count) = _RUN.sub(" ", text), Counter("".join(text.split()) or text).most_common(1)[0]
    is_runs = len(_RUN.sub("", text)) < len(text) / 5 and not re.search(r"\w{3}|\|", rest)
    is_one_mark = (
        mark not in _OF_LAYOUT and count >= _FEWEST_MARKS and len("".join(text.split())) - count < len(text) / 6
    )
    if (is_runs or is_one_mark) and not _is_drawn(text) and not asks_for_repeats(sample.prompt):
        what = f"is little but {mark!r}, {count} times"
        return Defect("constant-token", 0, len(sample.text), what, len(text) // 3, mark)
    return None


def _without_layout(text: str, start: int, end: int) -> str:
    """Whole lines tell whether a run of spaces or dashes is a table's."""
    line_start, line_end = text.rfind("\n", 0, start) + 1, text.find("\n", end) % (len(text) + 1)
    if text.startswith("|", line_start) and text[start:line_end].rstrip().endswith("|"):
        start, end = line_start, line_end
    return _LAYOUT.sub(" ", text[start:end])


def _is_invited(stretch: str, sample: Sample, *, is_finished: bool) -> bool:
    if is_finished and asks_for_repeats(sample.prompt):
        return True
    unit, _ = Counter(stretch.split() or [stretch]).most_common(1)[0]
    return was_asked_for(unit if len(unit) < len(stretch) / 4 else stretch[:8], sample)


def _stuck(stretch: str, start: int, end: int) -> Defect:
    onset_end = start + (end - start) // 3
    if len(_RUN.sub("", stretch)) < len(stretch) / 5:
        longest = max(_RUN.finditer(stretch), key=lambda run: len(run[0]))
        what = f"has long runs of one character, such as {longest[1]!r} {len(longest[0])} times"
        return Defect("constant-token", start, end, what, onset_end, longest[1])
    return Defect("loop", start, end, "goes round the same few phrases", onset_end)


def stutter(sample: Sample) -> Defect | None:
    """Most of its last words come twice or more in a row, or several different ones do."""
    doubled = set(_DOUBLED_WORD.findall(sample.text[-2 * _STUTTER_TAIL :]))
    if (len(doubled) >= _FEWEST_DOUBLED_WORDS or _is_mostly_doubled(sample)) and not asks_for_repeats(sample.prompt):
        start = max(0, len(sample.text) - _STUTTER_TAIL)
        return Defect("loop", start, len(sample.text), "stutters, with one word after another said twice", start + 40)
    return None


def _is_mostly_doubled(sample: Sample) -> bool:
    tail = sample.text[-_STUTTER_TAIL:].lower()
    words = tail.split()
    is_unspaced = len(words) < len(tail) / 20 and not tail.isascii()
    if not is_unspaced and sum(map(eq, words, words[1:])) < 2:
        return False
    letters = _NO_LETTER.sub("", tail)
    squares = [square[0] for square in (_CJK_SQUARE if is_unspaced else _SQUARE).finditer(letters)]
    is_most = sum(map(len, squares)) > _STUTTER_SHARE * max(len(letters), _FEWEST_LETTERS, len(tail) / 2)
    fewest = _FEWEST_STUTTERS if _is_finished(sample) else _FEWEST_STUTTERS / 2
    return is_most and len(set(squares)) >= fewest and not _is_drawn(tail)
