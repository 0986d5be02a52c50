"""Text that was damaged between tokens and characters."""

import re

from gencheck.checks.defects.base import Defect, Sample

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f]")
_ASCII_CONTROL = bytes([*range(9), *range(14, 27), *range(28, 32), 127])
_DAMAGE = (
    (re.compile("[\ufffd\ud800-\udfff]"), 1, "has bytes that make no character"),
    (re.compile(r"[▁Ġ][A-Za-z]|[.:!?]Ċ"), 3, "shows the tokenizer's marks for spaces"),
    (re.compile("[ÃÂÐÑ][\x80-\xbf]|â€|ðŸ|[äåæçèé][\x80-\xbf‚-›][\x80-\xbf‚-›]"), 2, "is UTF-8 read as Latin-1"),
)
_ANY_DAMAGE = re.compile("[\ufffd\ud800-\udfff▁ĠĊ\x80-\xbf€Ÿ]")
_ABOUT_ENCODING = re.compile(
    r"token|encod|unicode|utf|mojibake|garbled|\bbpe|sentencepiece|(?:replacement|control) char", re.I
)
_ABOUT_SPACING = re.compile(
    r"space|token|syllab|spell|letter|hashtag|camel|\burl|domain|longest|sequence|cipher|encod", re.I
)
_SPACED_STOP = re.compile(r"[a-z] [,.](?: |$)")
_GLUED_WORDS = re.compile(r"(?:[A-Za-zÀ-ɏЀ-ӿ,.'!?]|(?<=[a-z]{3})\d{1,4}(?=[a-z]{3})){30,}")
_SHORT_WORDS = frozenset(
    "a i an as at be by do go he if in is it me my no of on or so to up us we all and any are but can did for get had "  # noqa: SIM905
    "has her him his how its may new not now old one our out own say see she the too two use was way who "
    "why you".split()
)
_BYTES_OF_A_CUT_CHARACTER = 3
_FRAGMENT_LETTERS = 3
# Text whose tokens were joined with spaces: nearly every stop follows one, and many words are fragments.
_LEAST_SPACED_STOPS = 2
_SPACED_STOP_SHARE = 0.8
_FRAGMENT_SHARE = 0.3
_LEAST_WORDS = 7
# These tell glued words from code, base64, gene sequences and host names.
_GLUED_TAIL, _SHORTEST_GLUED, _GLUED_PER_SPACE, _GLUED_PER_STOP = 200, 70, 30, 16
_LOWER_CASE_SHARE, _FEWEST_LETTERS = 0.72, 12


def broken_characters(sample: Sample) -> Defect | None:
    text = sample.text
    raw = text.encode("utf-8", "replace")
    rules = [(_CONTROL, 2, "has control characters")] if len(raw.translate(None, _ASCII_CONTROL)) < len(raw) else []
    if not text.isascii() and _ANY_DAMAGE.search(text):
        rules += _DAMAGE
    # A limit can fall inside a character.
    whole = text.rstrip("\ufffd")
    judged = text if sample.ended_itself or len(text) - len(whole) > _BYTES_OF_A_CUT_CHARACTER else whole
    for pattern, least, what in rules:
        matches = list(pattern.finditer(judged))
        is_topic = pattern.search(sample.prompt) or _ABOUT_ENCODING.search(sample.prompt)
        if len(matches) >= least and not (is_topic and len(matches) < len(text) / 3):
            return Defect("broken-text", *matches[0].span(), what)
    return None


def broken_spacing(sample: Sample) -> Defect | None:
    text = sample.text
    if (" ." in text or " ," in text) and len(stops := _SPACED_STOP.findall(text)) >= _LEAST_SPACED_STOPS:
        words = [word for word in text.lower().split() if word.isalpha()]
        fragments = sum(len(word) <= _FRAGMENT_LETTERS and word not in _SHORT_WORDS for word in words)
        every_stop = len(stops) >= _SPACED_STOP_SHARE * (text.count(".") + text.count(","))
        is_in_fragments = len(words) >= _LEAST_WORDS and fragments > _FRAGMENT_SHARE * len(words)
        if every_stop and is_in_fragments and not _ABOUT_SPACING.search(sample.prompt):
            return Defect("broken-text", 0, len(text), "has a space between every two tokens")
    tail = text[-_GLUED_TAIL:]
    if tail.count(" ") < len(tail) / _GLUED_PER_SPACE and (run := _GLUED_WORDS.search(text, len(text) - len(tail))):
        glued, small = run[0], sum(map(str.islower, run[0]))
        is_language = small > _LOWER_CASE_SHARE * len(glued) and len(set(glued.lower())) >= _FEWEST_LETTERS
        is_long = len(glued) >= _SHORTEST_GLUED or (run.start() == 0 and " " not in text and _is_a_sentence(glued))
        is_a_path = glued.count(".") > len(glued) / _GLUED_PER_STOP or "abcdefg" in glued
        if is_language and is_long and not is_a_path and not _ABOUT_SPACING.search(sample.prompt):
            return Defect("broken-text", *run.span(), "has lost the spaces between its words")
    return None


def _is_a_sentence(glued: str) -> bool:
    """And not one long word, or an identifier."""
    return glued[0].isupper() and any(mark in glued for mark in ",.!?") and "." not in glued[:-1].rstrip(".")[-5:]


def cut_off_json(sample: Sample) -> Defect | None:
    text = sample.text.strip()
    is_open = (
        text.startswith(('{"', '[{"', "{\n", "[\n")) and text[-1] not in "}]`" and text.count("{") > text.count("}")
    )
    if is_open and sample.ended_itself and "json" in sample.prompt.lower():
        return Defect(
            "early-stop", max(0, len(sample.text) - 12), len(sample.text), "stops inside its JSON, as if complete"
        )
    return None
