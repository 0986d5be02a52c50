"""Words with nothing to hold them together, which have the shapes of ordinary ones."""

import re
from collections.abc import Iterator
from math import log2

from gencheck.checks.defects.base import Sample
from gencheck.checks.defects.surprise import BITS_FOR_THE_WHOLE

SEAM = re.compile(r"[a-z][A-Z]|[a-z][$@][a-z]|[a-z]_[A-Za-z]|[A-Z]{3}[a-z]{2}")
"""Where pieces of identifiers meet."""

_FUNCTION_WORDS = frozenset(
    "the a an of to in and or is are for that which with on as by it this be from at if not was i you he she we they "  # noqa: SIM905
    "his her my your their its have has had will would can but so der die das den dem des ein eine einer einen und "
    "oder ist sind zu zur von mit für auf im über nicht ich sie es sich dass als de la le les et du un une que".split()
)
_WORD = re.compile(r"\S+\s*")
_RUNS_ON = re.compile(r"(?=.*[A-Za-z])[^#\"-][^=/\s]*(?<![,.;:!?]) *")  # No tag, flag, path or end of a clause.

_GLUE, _PLAIN, _OTHER_CASE, _SEAMED = range(4)
_IN_RANDOM_TOKENS = (0.08, 0.42, 0.35, 0.15)
_IN_SOUND_TEXT = (
    (0.4, 0.27, 0.31, 0.02),  # A language that gives its nouns capitals.
    (0.1, 0.83, 0.06, 0.01),  # A run-on sentence, or a list of names.
    (0.1, 0.3, 0.05, 0.55),  # A list of identifiers.
)
_BITS = [[log2(_IN_RANDOM_TOKENS[kind] / shares[kind]) for shares in _IN_SOUND_TEXT] for kind in range(4)]
_WINDOW = 400
_ENOUGH_BITS, _FEWEST_WORDS, _MOST_GLUE, _ENDLESS = 10, 7, 0.2, 32
# A headline has no glue either, and its names and brands have the shares of random tokens.
_WORDS_IN_A_HEADLINE, _BRANDS_IN_A_HEADLINE = 9, 2


def heap_in(sample: Sample) -> int | None:
    """Where it starts. One window in two finds it."""
    last = max(0, len(sample.text) - _WINDOW)
    return next((start for start in range(last % (2 * _WINDOW), last + 1, 2 * _WINDOW) if _is_one(sample, start)), None)


def _is_one(sample: Sample, start: int) -> bool:
    """Some stretch is far likelier as random tokens than as any kind of sound text, or the end has no glue at all."""
    words = (text := sample.text[start : start + _WINDOW]).split()
    glue = sum(map(_FUNCTION_WORDS.__contains__, words)) + text.count(", ") + text.count("\n")
    if len(words) < _FEWEST_WORDS or glue > _MOST_GLUE * len(words):
        return False
    kinds, bits = list(_kinds(text, sample.prompt)), [0.0] * len(_IN_SOUND_TEXT)
    for kind in kinds:
        bits = [so_far + own for so_far, own in zip(bits, _BITS[kind], strict=True)] if bits[0] >= 0 else _BITS[kind]
        if min(bits) >= _ENOUGH_BITS:
            return True
    is_more_than_a_headline = len(kinds) > _WORDS_IN_A_HEADLINE and kinds.count(_SEAMED) > _BRANDS_IN_A_HEADLINE
    is_all_of_it = text == sample.text and _GLUE not in kinds
    if is_more_than_a_headline and is_all_of_it and min(bits) + BITS_FOR_THE_WHOLE >= _ENOUGH_BITS:
        return True
    return not sample.ended_itself and len(kinds) >= _ENDLESS and _GLUE not in kinds[-_ENDLESS:]


def _kinds(text: str, prompt: str) -> Iterator[int]:
    """Every language repeats its function words, so a word that came before is glue too."""
    known, was_upper = {*_FUNCTION_WORDS, *prompt[-2000:].lower().split()}, False
    for word in _WORD.findall(text):
        bare, is_upper = word.lower().strip(" \n.,;:!?\"'()*"), word[0].isupper()
        if bare in known or not _RUNS_ON.fullmatch(word):
            yield _GLUE
        else:
            yield _SEAMED if SEAM.search(word) else _PLAIN if is_upper == was_upper else _OTHER_CASE
        known.add(bare)
        was_upper = is_upper
