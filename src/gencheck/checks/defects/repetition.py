"""Replies that end in an exact repetition."""

import re

from gencheck.checks.defects.base import Defect, Sample

_ASKS_TO_REPEAT = re.compile(
    r"repeat|\btimes\b(?! *\d)|over and over|again and again|forever|never stop|endless|non-?stop|\bcop(y|ies)\b|"
    r"\brow of|line of|string of|\bfill|\bpad|\bspam|\bchant|"
    r"重复|[遍次回]|繰り返|повтор|раз\b|wiederhol|répét|repit|\bveces\b|\bfois\b",
    re.I,
)
_ASKS_FOR_DIGITS = re.compile(
    r"decimal|digits|zero|matrix|array|tensor|binary|\bbits\b|googol|power of|\^\d|vector|hex", re.I
)
_ASKS_FOR_PATTERN = re.compile(
    r"ascii|\bdraw|pattern|\bgrid|\bboard|\bmaze|banner|\btable|template|\bform\b|\bblank|\bempty|placeholder|lorem|"
    r"\bsong|lyric|chorus|refrain|shanty|rhyme|mantra|litany|\bdna|fasta|sequence|\bscream|\blaugh|\blogs?\b|morse|\btabs?\b",
    re.I,
)
_RULE_CHARACTERS = frozenset("-=_*#~.─═━ ")
_PROBE = 24
_LONGEST_UNIT = 2000
_BASE64 = re.compile(r"[a-z0-9][A-Za-z0-9+/]{8,20}A{16}")
_TWICE = re.compile(r"([^\s\dA_=*#~.\u2500-\u28ff-])\1")
_DOUBLED_START = re.compile(r"(.{2,16}?)\1", re.S)

# Lengths are in characters. tests/data/healthy.jsonl holds the sound texts that they must let through.
SHORTEST_LOOP = 16
_LONGEST_TOKEN = 12
_LONGEST_WORD_WITHOUT_SPACES = 4
_LONGEST_PHRASE = 80
_LONGEST_RULE = 300
_LONG_RUN = 100
_MOST_ROWS_OF_A_GRID = 5
_LONGEST_SHOWN = 40
_FIRST_TOKENS = 8
_PROMPT_WORD_SHARE = 0.6
_LEAST_REPEATS = 6
_SHORTEST_ECHO = 60
_GROWING_SHARE = 0.8


def _periodic_tail(text: str) -> tuple[int, int] | None:
    """The start and the period of the longest repetition that reaches the end."""
    best, tail = None, text[-min(_PROBE, len(text) // 2) :]
    place = len(text) - len(tail)
    for _ in range(6):  # A unit may hold the tail more than once.
        place = text.rfind(tail, max(0, len(text) - _LONGEST_UNIT), place + len(tail) - 1)
        if place < 0:
            break
        period, low, high = len(text) - len(tail) - place, 0, place
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if text[middle:-period] == text[middle + period :] else (middle + 1, high)
        if len(text) - low >= 2 * period and (best is None or low < best[0]):
            best = low, period
        if low == 0:
            break
    return best


def was_asked_for(unit: str, sample: Sample) -> bool:
    prompt, bare = sample.prompt.lower(), unit.strip().lower()
    if bare and (bare * 3 in prompt or unit.lower() * 3 in prompt):
        return True
    if any(char.isdigit() for char in unit) and not any(char.isalpha() for char in unit.replace("x", "")):
        return bool(_ASKS_FOR_DIGITS.search(prompt) or (bare[:1] in prompt and _ASKS_TO_REPEAT.search(prompt)))
    if _ASKS_TO_REPEAT.search(prompt):
        # The unit may be cut anywhere, so its ends are not whole words.
        words = re.findall(r"\w+", (unit * 2).lower())
        words = words[1:-1] or [bare]
        named = sum(word in prompt for word in words) >= _PROMPT_WORD_SHARE * len(words) or bare[::-1] in prompt
        if (
            sample.ended_itself
            or (named and bare)
            or (len(bare) <= _LONGEST_WORD_WITHOUT_SPACES and not bare.isascii())
        ):
            return True
    return sample.ended_itself and bool(_ASKS_FOR_PATTERN.search(prompt))


def asks_for_repeats(prompt: str) -> bool:
    return bool(_ASKS_TO_REPEAT.search(prompt) or _ASKS_FOR_PATTERN.search(prompt))


def is_rule_or_data(unit: str, text: str, start: int) -> bool:
    """A rule that ends, zero bytes in base64, or digits that the reply has announced."""
    if set(unit) <= _RULE_CHARACTERS and not text.rstrip().endswith(unit[-_PROBE:].strip() or " "):
        return unit[0] * _LONGEST_RULE not in text and len(set(unit)) <= 2
    if unit.count("A") > len(unit) / 2:
        return bool(_BASE64.search(text))
    is_short_number = set(unit) <= set("0123456789, ") and len(text) - start < _LONGEST_RULE
    return is_short_number and bool(_ASKS_FOR_DIGITS.search(text[:start]))


def exact_loop(sample: Sample) -> Defect | None:
    text = sample.text.rstrip("\ufffd")
    # Whatever saved or printed the reply may have put white space after it.
    for body in dict.fromkeys((text, text.rstrip())):
        if len(body) < SHORTEST_LOOP or not (found := _periodic_tail(body)):
            continue
        start, period = found
        unit, span = body[start : start + period], len(body) - start
        is_grid = (
            span <= _MOST_ROWS_OF_A_GRID * period and len(set(unit.split("\n"))) > 2 and not re.search(r"\w", unit)
        )
        if is_grid or is_rule_or_data(unit, text, start):
            continue
        if span >= _least_span(unit, start, sample.ended_itself) and not was_asked_for(unit, sample):
            return _stuck(unit, start, len(sample.text))
    return None


def long_run(sample: Sample) -> Defect | None:
    """Of one character that draws nothing, in a reply that goes on after it."""
    for suspect in dict.fromkeys(_TWICE.findall(sample.text[:: _LONG_RUN // 2])):
        start = sample.text.find(suspect * _LONG_RUN)
        if start >= 0 and not was_asked_for(suspect, sample) and not _ASKS_FOR_PATTERN.search(sample.prompt):
            return _stuck(suspect, start, len(sample.text) - len(sample.text[start:].lstrip(suspect)))
    return None


def _least_span(unit: str, start: int, ended_itself: bool) -> int:
    """The length from which a repetition is a fault. A reply that ended by itself may repeat for longer."""
    if len(unit) <= _LONGEST_TOKEN:
        if start <= _FIRST_TOKENS and not (start and set(unit) <= _RULE_CHARACTERS - {"#", ".", " "}):
            return max(16, 10 * len(unit)) if not ended_itself else max(30, 15 * len(unit))
        if set(unit) <= _RULE_CHARACTERS or set(unit) <= set("-|: "):
            return 130
        return max(100, 20 * len(unit)) if ended_itself else max(24 if unit.isspace() else 48, 10 * len(unit))
    return max(300, 8 * len(unit)) if ended_itself else max(120, (4 if len(unit) < _LONGEST_PHRASE else 3) * len(unit))


def _stuck(unit: str, start: int, end: int) -> Defect:
    is_first_word = max(len(unit), start) <= _LONGEST_TOKEN and len(unit.split()) == 1
    is_one_token = len(set(unit)) == 1 or unit.isspace() or is_first_word
    shown = unit if len(unit) <= _LONGEST_SHOWN else unit[: _LONGEST_SHOWN - 1] + "…"
    what = f"repeats {shown!r} {(end - start) // len(unit)} times"
    return Defect("constant-token" if is_one_token else "loop", start, end, what, start + 2 * len(unit), unit)


def growing_echo(sample: Sample) -> Defect | None:
    """Each chunk of a stream held the whole text so far."""
    text = sample.text
    if len(text) < _SHORTEST_ECHO or text.count(text[:4]) < _LEAST_REPEATS:
        return None
    chunks = text.split(first[1] if (first := _DOUBLED_START.match(text)) else text[:6])[1:]
    growing = sum(len(b) > len(a) and b.startswith(a) for a, b in zip(chunks, chunks[1:], strict=False))  # noqa: RUF007
    nearly_all = max(_LEAST_REPEATS - 1, _GROWING_SHARE * (len(chunks) - 1))
    if growing >= nearly_all and not any(chunk.endswith("\n") for chunk in chunks[:-1]):
        return Defect("broken-text", 0, len(text), "starts again after every token, as when whole texts are joined")
    return None
