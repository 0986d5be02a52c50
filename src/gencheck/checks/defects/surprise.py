"""How much likelier the end of a text is as random tokens than as language or code, in bits.

A text is read as a row of shapes: marks, the commonest English words, and other words by their case and length.
shapes.json holds how often each follows each in sound replies. rig/count_shapes.py writes it.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from unicodedata import category

COUNTS = Path(__file__).with_name("shapes.json")
WINDOW, START = 320, "^start"

_LATIN, _OTHER_LETTERS = "A-Za-zÀ-ÖØ-öø-ɏḀ-ỿ", "\u0370-\u1dff\u3001-\ud7ff\uff00-\uffef"  # With their own marks.
_PIECE = re.compile(rf"( ?(?:[{_LATIN}]+|\d+|[{_OTHER_LETTERS}]+|(\S)\2*)|\s*\n\s*|\s+?(?= \S)|\s+)")
_IS_LATIN, _IS_OTHER = re.compile(f"[{_LATIN}]").match, re.compile(f"[{_OTHER_LETTERS}]").match
_COMMONEST = re.compile("the|an?|of|to|in|and|or|is|are|for|that|which|with|on|as|by|it|this|be|from|at|if|not|was")
_LENGTHS = (1, 3, 7, 15)
_SYMBOL, _MARK, _OTHER_SCRIPT = "symbol", "mark", "other script"

_FLATTENING = 0.35  # Random tokens have the shapes of sound text, with their frequencies raised to this power.
_SHARE_LEFT_SOUND, _WEIGHT_OF_THE_UNSEEN, _MOST_BITS = 0.2, 3, 13
_ALLOWANCE = 0.5  # Bits a piece. Formulas and drawings are a little odd for a long time.
BITS_FOR_THE_WHOLE = 5  # A fault far more often begins with the reply than at any one later place.


def pieces_of(text: str) -> list[str]:
    return [piece for piece, _ in _PIECE.findall(text)]


@lru_cache(2**16)
def shape_of(piece: str) -> str:
    space, word = " " * piece.startswith(" "), piece.strip()
    if not word:
        return "\n" if "\n" in piece else "\t"
    if word[0].isdigit():
        return space + "0"
    if _IS_OTHER(word):
        return _OTHER_SCRIPT
    if _COMMONEST.fullmatch(word):
        return space + word
    if _IS_LATIN(word):
        case = "w" if word.islower() else "Ww" if word[1:].islower() else "W" if word.isupper() else "wW"
        return f"{space}{case}{sum(len(word) > length for length in _LENGTHS)}" + "é" * (not word.isascii())
    if word.isascii():
        return space + word[:2]
    return space + (_MARK if category(word[0])[0] == "P" else _SYMBOL)


@cache
def _counts() -> tuple[dict[str, dict[str, int]], dict[str, float], dict[str, float]]:
    """What follows each shape, and each one's share in sound text and in random tokens."""
    following = json.loads(COUNTS.read_text("utf-8"))
    counts = sum(map(Counter, following.values()), Counter[str]())
    shares = {shape: count / counts.total() for shape, count in counts.items()}
    total = sum(share**_FLATTENING for share in shares.values())
    # Vocabularies have few symbols and accented words, which are common in some sound texts and absent from most.
    as_rare = (shape for shape in shares if shape.endswith((_SYMBOL, _MARK, "0é", "1é", "2é", "3é")))
    flattened = {shape: share**_FLATTENING / total for shape, share in shares.items()}
    return following, shares, flattened | {shape: shares[shape] for shape in as_rare}


@cache
def _bits(before: str, shape: str) -> float:
    following, shares, in_random_tokens = _counts()
    # Some scripts take Latin words with no space, and some texts do so all the time.
    if _OTHER_SCRIPT in (before, shape) or shape not in shares or not (seen := following.get(before)):
        return -_ALLOWANCE
    unseen = _WEIGHT_OF_THE_UNSEEN * len(seen)
    chance = (seen.get(shape, 0) + unseen * shares[shape]) / (sum(seen.values()) + unseen)
    ratio = min(in_random_tokens[shape] / chance, 2**_MOST_BITS)
    return math.log2(_SHARE_LEFT_SOUND + (1 - _SHARE_LEFT_SOUND) * ratio) - _ALLOWANCE


def surprise(text: str, prompt: str, least: float) -> tuple[float, int]:
    """Of the end for which it is highest, and where that begins. Below `least` it is only an upper bound."""
    is_whole, pieces = len(text) <= WINDOW, pieces_of(text[-WINDOW:])
    pairs = list(pairwise([START if is_whole else "", *map(shape_of, pieces)]))

    def highest(bits: Iterable[float]) -> tuple[float, int]:
        sums = [*accumulate(reversed([*bits]), initial=0.0)]
        sums[-1] += BITS_FOR_THE_WHOLE * is_whole
        return (most := max(sums)), len(text) - sum(map(len, pieces[len(pieces) - sums.index(most) :]))

    if (found := highest(bits := list(starmap(_bits, pairs))))[0] < least:
        return found
    # What the reply or its prompt has shown before is a habit or a quotation, and no surprise.
    texts = map("".join, pairwise(["", *pieces]))
    is_known = (
        pairs.index(pair) < place or both in prompt for place, (pair, both) in enumerate(zip(pairs, texts, strict=True))
    )
    return highest(min(each, -_ALLOWANCE) if known else each for each, known in zip(bits, is_known, strict=True))
