"""One kind of score, followed in every slice of the traffic until it is too high in one."""

import math
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from gencheck.records.run import Alarm
from gencheck.stats import alarms
from gencheck.watch.traffic import ALL, DIMENSIONS, Scored, Seen, Slice, Window, slice_in_words

TEXT, ERRORS, REPLAY = SIGNALS = ("text", "errors", "replay")
THRESHOLD = alarms.threshold(len(SIGNALS) * (1 + len(DIMENSIONS)))
SUSPECT = 0.3
"""A score from which a reply is called suspect."""

_MOST_SLICES, _REMEMBERED_REPLIES = 512, 10_000
_MOST_EVIDENCE = 48
_SLICE_NATS, _OF_THE_INSIDE = 5.0, 0.3
_REPLIES_TO_RECOVER, _REPLIES_TO_EXPIRE = 100, 10_000
_HIGHEST_BOUND = 0.6


@dataclass
class _Followed:
    detector: alarms.Detector = field(default_factory=alarms.Detector)
    since: tuple[int, datetime] | None = None


@dataclass
class Suspicion:
    """A detector is over its threshold. The replies of its slice are collected until the cause has been looked for."""

    signal: str
    slice: Slice
    evidence: list[Scored]
    since: tuple[int, datetime]
    last_added: float = field(default_factory=time.monotonic)
    tried_on: int = 0
    """On how many replies the cause was looked for in vain."""

    def __str__(self) -> str:
        return f"From reply {self.since[0]:,} on, {slice_in_words(self.slice)} looked wrong"

    @property
    def suspects(self) -> list[Seen]:
        return [seen for seen, score in self.evidence if score >= SUSPECT]

    def as_alarm(self) -> Alarm:
        return Alarm(
            signal=self.signal,
            since=self.since[1].isoformat(timespec="seconds"),
            first_reply=self.since[0],
            slice={} if self.slice == ALL else dict([self.slice]),
            replies=len(self.evidence),
            suspect=len(self.suspects),
            false_alarms_per_million=alarms.FALSE_ALARMS_PER_MILLION,
        )


@dataclass
class _Raised:
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=_REPLIES_TO_RECOVER))
    replies_elsewhere: int = 0


class Peak(NamedTuple):
    """The most evidence since the last suspicion was settled, and the reply at which it stood."""

    evidence: float = 0.0
    number: int = 0


class Signal:
    def __init__(self, name: str) -> None:
        self.name, self.bound = name, alarms.HEALTHY_MEAN
        self.window, self.peak = Window(), Peak()
        self.suspicion: Suspicion | None = None
        self.raised: dict[Slice, _Raised] = {}
        """The slices whose alarm is on. Their replies would only raise it again in the other slices."""
        self._followed: OrderedDict[Slice, _Followed] = OrderedDict()
        self._counted: OrderedDict[int, None] = OrderedDict()

    @property
    def evidence(self) -> float:
        """From 0 to 1, where the threshold is."""
        wealth = max((each.detector.wealth for each in self._followed.values()), default=0)
        return 1.0 if self.suspicion else min(1.0, math.log(max(1.0, wealth)) / math.log(THRESHOLD))

    def add(self, seen: Seen, score: float) -> list[Slice]:
        """Gives the slices that have recovered."""
        is_covered, recovered = bool(self.raised.keys() & seen.slices), self._recovering(seen, score)
        if is_covered or (score >= SUSPECT and self._is_a_repeat(seen)):
            return recovered
        self.window.add(Scored(seen, score))
        if not (suspicion := self.suspicion):
            self._follow(seen, score)
            self.peak = max(self.peak, Peak(self.evidence, seen.number)) if score >= SUSPECT else self.peak
        elif suspicion.slice in seen.slices and len(suspicion.evidence) < _MOST_EVIDENCE:
            suspicion.evidence.append(Scored(seen, score))
            suspicion.last_added = time.monotonic()
        return recovered

    def _is_a_repeat(self, seen: Seen) -> bool:
        """The same reply to the same prompt is no new evidence. Each failure is."""
        request, reply = seen.exchange.request, seen.exchange.reply
        if reply.error or not request.has_prompt:
            return False
        key = hash((request.text, request.images, reply.message.in_words))
        is_known, self._counted[key] = key in self._counted, None
        if len(self._counted) > _REMEMBERED_REPLIES:
            self._counted.popitem(last=False)
        return is_known

    def _follow(self, seen: Seen, score: float) -> None:
        for name in seen.slices:
            self._followed[name] = followed = self._followed.pop(name, None) or _Followed()
            if not followed.detector.lead:
                followed.since = seen.number, seen.time
            followed.detector.add(score, self.bound)
            if followed.detector.wealth >= THRESHOLD and followed.since and not self.suspicion:
                self.suspicion = self._suspicion(name, followed.since)
        while len(self._followed) > _MOST_SLICES:
            self._followed.popitem(last=False)

    def _suspicion(self, first: Slice, since: tuple[int, datetime]) -> Suspicion:
        """Of the slice that stands out most. Which detector came first may be chance."""
        recent = [scored for scored in self.window if scored.seen.number >= since[0]]

        def stands_out(name: Slice) -> float:
            inside, outside = ([s for seen, s in recent if (name in seen.slices) == side] for side in (True, False))
            is_alone = sum(outside) * len(inside) <= _OF_THE_INSIDE * sum(inside) * len(outside)
            return alarms.contrast(inside, outside) * is_alone

        best = max(dict.fromkeys([first, *(name for seen, _ in recent for name in seen.slices)]), key=stands_out)
        name = best if stands_out(best) > _SLICE_NATS else ALL
        evidence = [scored for scored in recent if name in scored.seen.slices]
        suspect = next((scored.seen for scored in evidence if scored.score >= SUSPECT), None)
        if suspect and recent[0].seen.number == since[0]:
            since = suspect.number, suspect.time
            evidence = [scored for scored in evidence if scored.seen.number >= suspect.number]
        return Suspicion(self.name, name, evidence, since)

    def settle(self, *, is_raised: bool) -> None:
        """Ends the suspicion. Every detector starts afresh, since the same replies have fed them all."""
        if is_raised and self.suspicion:
            self.raised[self.suspicion.slice] = _Raised()
        self.suspicion, self.peak = None, Peak()
        self._followed.clear()

    def expect_more(self) -> None:
        """After a suspicion that the model itself explains, so that it does not return at once."""
        self.bound = min(_HIGHEST_BOUND, 2 * self.bound)

    def _recovering(self, seen: Seen, score: float) -> list[Slice]:
        recovered = []
        for name, raised in list(self.raised.items()):
            raised.replies_elsewhere = 0 if name in seen.slices else raised.replies_elsewhere + 1
            raised.latest.extend([score] * (name in seen.slices))
            is_sound = (
                len(raised.latest) == _REPLIES_TO_RECOVER and sum(raised.latest) <= self.bound * _REPLIES_TO_RECOVER
            )
            if is_sound or raised.replies_elsewhere > _REPLIES_TO_EXPIRE:
                recovered.append(name)
                del self.raised[name]
        return recovered
