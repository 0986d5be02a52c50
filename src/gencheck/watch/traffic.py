"""One reply of the traffic, with the slices that it belongs to."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from gencheck.records.exchange import Exchange

Slice = tuple[str, str]
"""A dimension and its value."""

ALL: Slice = ("", "")
REPLICA, FINGERPRINT, MODEL, PROMPT_LENGTH, STREAMED = DIMENSIONS = (
    "replica",
    "fingerprint",
    "model",
    "prompt_length",
    "streamed",
)
ABANDONED, OTHER_ROUTE = "abandoned", "other-route"
_TIME = "time"

# The first that a record or its headers have is taken.
_NAMES = (
    (REPLICA, "replica|replica.(id|name)|served.by"),
    (REPLICA, "(pod|instance|backend|worker|node|deployment)(.(id|name))?|upstream(.(addr|host|id))?"),
    (REPLICA, "(litellm.)?(model.)?api.base|litellm.model.id|host.?name|server.(id|name)|host"),
    (FINGERPRINT, "(system.)?fingerprint"),
    (MODEL, "model"),
    (STREAMED, "stream(ed)?"),
    (_TIME, "@?timestamp|time|ts|start.?time|created(.at)?"),
)
_DEEPEST, _LONGEST_VALUE = 3, 80
_PROMPT_LENGTHS = (256, 1024, 4096, 16_384, 65_536)
_CHARACTERS_A_TOKEN = 4
_YEAR_2001, _YEAR_5138 = 1e9, 1e11  # In seconds.


def slice_in_words(name: Slice) -> str:
    return "all traffic" if name == ALL else f"{name[0].replace('_', ' ')} {name[1]}"


class NotSeen(NamedTuple):
    """Replies that only the ledger counts."""

    reason: str
    problem: str = ""


@dataclass
class Seen:
    exchange: Exchange
    labels: dict[str, str] = field(default_factory=dict)
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    number: int = 0
    counts_as: str | None = None
    """The ledger's reason, where its text is checked but it does not count as judged."""
    is_excused: bool = False
    """Its text looks broken, and a replay has shown that the model writes it."""

    @classmethod
    def of(cls, exchange: Exchange, found: Mapping[str, Any]) -> "Seen":
        """`found` is from `fields_in`."""
        labels = {name: str(found[name])[:_LONGEST_VALUE] for name in (REPLICA, FINGERPRINT, MODEL) if name in found}
        if (streamed := found.get(STREAMED, exchange.request.settings.stream)) is not None:
            labels[STREAMED] = "yes" if str(streamed).lower() in ("true", "1", "yes") else "no"
        if tokens := exchange.reply.prompt_tokens or len(exchange.request.text) // _CHARACTERS_A_TOKEN:
            least, limit = (
                max((0, *(n for n in _PROMPT_LENGTHS if n <= tokens))),
                next((n for n in _PROMPT_LENGTHS if n > tokens), None),
            )
            labels[PROMPT_LENGTH] = f"{least:,} to {limit - 1:,} tokens" if limit else f"{least:,} tokens or more"
        return cls(exchange, labels, _time_of(found.get(_TIME)))

    @property
    def slices(self) -> list[Slice]:
        return [ALL, *self.labels.items()]

    @cached_property
    def size(self) -> int:
        return self.exchange.size


@lru_cache(maxsize=1024)
def _rank(name: str, chosen: str | None) -> tuple[int, str] | None:
    if chosen and name.lower() == chosen.lower():
        return -1, REPLICA
    matches = (place for place, (_, names) in enumerate(_NAMES) if re.fullmatch(f"(x-)?({names})", name, re.I))
    return None if (place := next(matches, None)) is None else (place, _NAMES[place][0])


def fields_in(record: Any, replica_field: str | None = None) -> dict[str, Any]:
    """What a record, and the groups of fields inside it, say of the slices and the time."""

    def walk(fields: Any, depth: int) -> Iterator[tuple[tuple[int, str], int, Any]]:
        for name, value in fields.items() if isinstance(fields, dict) and depth <= _DEEPEST else ():
            if isinstance(value, dict):
                yield from walk(value, depth + 1)
            elif isinstance(value, str | int | float) and value != "" and (rank := _rank(str(name), replica_field)):
                yield rank, depth, value

    return {name: value for (_, name), _, value in sorted(walk(record, 1), key=lambda each: each[:2], reverse=True)}


def _time_of(value: Any) -> datetime:
    """The record's own, if it has one."""
    with suppress(ValueError, TypeError, OverflowError, OSError):
        if isinstance(value, str) and not value.replace(".", "").isdecimal():
            return datetime.fromisoformat(value).astimezone(UTC)
        for seconds in (float(value) / 1000**power for power in range(4)):
            if _YEAR_2001 < seconds < _YEAR_5138:
                return datetime.fromtimestamp(seconds, UTC)
    return datetime.now(UTC)


class Scored(NamedTuple):
    seen: Seen
    score: float


MOST_KEPT, MOST_KEPT_BYTES = 256, 32 * 2**20


class Window(deque[Scored]):
    """The latest replies, within limits on their number and size."""

    _size = 0
    has_dropped = False

    def add(self, scored: Scored) -> None:
        self.append(scored)
        self._size += scored.seen.size
        while len(self) > MOST_KEPT or (self._size > MOST_KEPT_BYTES and len(self) > 1):
            self._size -= self.popleft().seen.size
            self.has_dropped = True
