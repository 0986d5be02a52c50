"""Broken text, told without a model. Each rule reads the prompt before it objects, and starts with a cheap test."""

import re

from gencheck.checks.defects.base import Defect, Sample
from gencheck.checks.defects.characters import broken_characters, broken_spacing, cut_off_json
from gencheck.checks.defects.markers import bare_channel, invented_turn, special_tokens
from gencheck.checks.defects.redundancy import compresses_too_well, hardly_a_word, stutter
from gencheck.checks.defects.repetition import SHORTEST_LOOP, exact_loop, growing_echo, long_run
from gencheck.checks.defects.salad import unlike_language

_RULES = (
    special_tokens,
    broken_characters,
    exact_loop,
    long_run,
    bare_channel,
    invented_turn,
    growing_echo,
    hardly_a_word,
    unlike_language,
    compresses_too_well,
    stutter,
    broken_spacing,
    cut_off_json,
)
_SAME_PLACE = 8
_IN_BACKTICKS = re.compile(r"((`+)[^`]+?)\n?\2\s*")


def find_defect(sample: Sample) -> Defect | None:
    if not sample.prompt and sample.text.startswith("`") and (pasted := _IN_BACKTICKS.fullmatch(sample.text)):
        sample = sample._replace(text=pasted[1])  # Its start stays, so that offsets hold.
    if not sample.text or (sample.text.isspace() and len(sample.text) < SHORTEST_LOOP):
        return Defect("empty", 0, len(sample.text), "is empty")
    for rule in _RULES:
        if defect := rule(sample):
            return _behind(defect, sample) if rule in (special_tokens, broken_characters) else defect
    return None


def _behind(defect: Defect, sample: Sample) -> Defect:
    """Damaged logits pick special tokens and single bytes too, and then the decoding is not to blame."""
    is_of_bytes = defect.id == "broken-text"
    if is_of_bytes and (loop := exact_loop(sample)) and loop.start <= defect.start:
        return loop
    salad = unlike_language(sample)
    return salad if salad and (is_of_bytes or salad.start <= defect.start + _SAME_PLACE) else defect
