"""Broken text, told without a model. Each rule reads the prompt before it objects, and starts with a cheap test."""

from gencheck.checks.defects.base import Defect, Sample
from gencheck.checks.defects.characters import broken_characters, broken_spacing, cut_off_json
from gencheck.checks.defects.markers import invented_turn, special_tokens
from gencheck.checks.defects.repetition import SHORTEST_LOOP, drifting_loop, exact_loop, growing_echo
from gencheck.checks.defects.salad import mixed_scripts, word_heap

_RULES = (
    special_tokens,
    broken_characters,
    exact_loop,
    invented_turn,
    mixed_scripts,
    growing_echo,
    drifting_loop,
    broken_spacing,
    word_heap,
    cut_off_json,
)


def find_defect(sample: Sample) -> Defect | None:
    if not sample.text or (sample.text.isspace() and len(sample.text) < SHORTEST_LOOP):
        return Defect("empty", 0, len(sample.text), "is empty")
    for rule in _RULES:
        if defect := rule(sample):
            return defect
    return None
