"""One kind of score, followed in every slice of the traffic until it is too high in one."""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from gencheck.records.run import Alarm
from gencheck.stats import alarms
from gencheck.watch.traffic import ALL, DIMENSIONS, Scored, Seen, Slice, Window, slice_in_words

TEXT, ERRORS, REPLAY = SIGNALS = ("text", "errors", "replay")
THRESHOLD = alarms.threshold(len(SIGNALS) * (1 + len(DIMENSIONS)))
SUSPECT = 0.3
"""A score from which a reply is called suspect."""

_MOST_SLICES, _REMEMBERED_REPLIES = 512, 10_000
_MOST_EVIDENCE, _MOST_WAITING = 48, 8
_SLICE_NATS, _OF_THE_INSIDE = 5.0, 0.3
_REPLIES_TO_RECOVER, _REPLIES_TO_EXPIRE = 100, 10_000
_EVIDENCE_OF_A_NEAR_MISS = 0.6

Since = tuple[int, datetime]


@dataclass
class _Followed:
    detector: alarms.Detector = field(default_factory=alarms.Detector)
    since: Since | None = None

    @property
    def evidence(self) -> float:
        return min(1.0, math.log(max(1.0, self.detector.wealth)) / math.log(THRESHOLD))


class _Detectors:
    """One for each slice."""

    def __init__(self) -> None:
        self._followed: OrderedDict[Slice, _Followed] = OrderedDict()
        self.near_miss: int | None = None
        """The first reply at which one came close to its threshold, without that being looked into."""

    @property
    def evidence(self) -> float:
        return max((each.evidence for each in self._followed.values()), default=0.0)

    def add(self, seen: Seen, score: float) -> tuple[Slice, Since] | None:
        """Gives the first slice that is over the threshold."""
        over = None
        for name in seen.slices:
            self._followed[name] = followed = self._followed.pop(name, None) or _Followed()
            if not followed.detector.lead:
                followed.since = seen.number, seen.time
            followed.detector.add(score, alarms.HEALTHY_MEAN)
            if score >= SUSPECT and followed.evidence > _EVIDENCE_OF_A_NEAR_MISS:
                self.near_miss = self.near_miss or seen.number
            if followed.detector.wealth >= THRESHOLD and followed.since:
                over = over or (name, followed.since)
        while len(self._followed) > _MOST_SLICES:
            self._followed.popitem(last=False)
        return over

    def start_afresh(self, looked_into_from: int) -> None:
        """All of them, since the same replies have fed them all."""
        self._followed.clear()
        self.near_miss = self.near_miss if (self.near_miss or 0) < looked_into_from else None


@dataclass
class Suspicion:
    """A detector is over its threshold. The replies of its slice are collected until the cause has been looked for."""

    signal: str
    slice: Slice
    evidence: list[Scored]
    since: Since
    others: list[Scored] = field(default_factory=list)
    """The other replies that had fed the detectors. If the evidence is excused, they still count."""
    is_closed: bool = False
    """It takes no more evidence."""
    last_added: float = field(default_factory=time.monotonic)
    tried_on: int = 0
    """On how many replies the cause was looked for in vain."""

    def __str__(self) -> str:
        return f"From reply {self.since[0]:,} on, {slice_in_words(self.slice)} looked wrong"

    @property
    def suspects(self) -> list[Seen]:
        return [seen for seen, score in self.evidence if score >= SUSPECT and not seen.is_excused]

    def takes(self, seen: Seen) -> bool:
        return not self.is_closed and self.slice in seen.slices and len(self.evidence) < _MOST_EVIDENCE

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


class Signal:
    """While a suspicion is looked into, the replies that it does not take are followed as ever."""

    def __init__(self, name: str) -> None:
        self.name, self.window = name, Window()
        self.suspicions: deque[Suspicion] = deque()
        self.dropped = 0
        """Suspicions that came faster than they could be looked into."""
        self.raised: dict[Slice, _Raised] = {}
        """The slices whose alarm is on. Their replies would only raise it again in the other slices."""
        self._detectors, self._of_the_unexcused = _Detectors(), _Detectors()
        self._counted: OrderedDict[int, None] = OrderedDict()
        self._followed = Window()
        """The replies that the detectors have had since they started."""

    @property
    def suspicion(self) -> Suspicion | None:
        return self.suspicions[0] if self.suspicions else None

    @property
    def evidence(self) -> float:
        """From 0 to 1, where the threshold is."""
        return 1.0 if self.suspicions else max(self._detectors.evidence, self._of_the_unexcused.evidence)

    @property
    def near_miss(self) -> int | None:
        return self._of_the_unexcused.near_miss or self._detectors.near_miss

    def add(self, seen: Seen, score: float) -> list[Slice]:
        """Gives the slices that have recovered."""
        is_covered, recovered = bool(self.raised.keys() & seen.slices), self._recovering(seen, score)
        if is_covered or (score >= SUSPECT and self._is_a_repeat(seen)):
            return recovered
        self.window.add(scored := Scored(seen, score))
        if suspicion := next((each for each in self.suspicions if each.takes(seen)), None):
            suspicion.evidence.append(scored)
            suspicion.last_added = time.monotonic()
            return recovered
        self._followed.add(scored)
        if over := self._detectors.add(seen, score):
            self.suspicions.append(self._suspicion(*over))
        if len(self.suspicions) > _MOST_WAITING:
            del self.suspicions[1]  # The first may be under way, and the latest says most about now.
            self.dropped += 1
        return recovered

    def take_followed(self) -> list[Scored]:
        """For the caller to look into, in place of the detectors."""
        followed, self._followed = list(self._followed), Window()
        self._detectors.start_afresh(followed[0].seen.number if followed else 0)
        return followed

    def count_the_unexcused(self, looked_into: Iterable[Scored]) -> Suspicion | None:
        """They add up from one suspicion to the next, so that the model's own loops cannot hide a fault among them."""
        left = sorted(
            (Scored(seen, score * (not seen.is_excused)) for seen, score in looked_into), key=lambda s: s.seen.number
        )
        over = [found for scored in left if (found := self._of_the_unexcused.add(*scored))]
        if not over:
            return None
        name, since = over[0]
        return Suspicion(self.name, name, [scored for scored in left if name in scored.seen.slices], since)

    def _is_a_repeat(self, seen: Seen) -> bool:
        """The same reply to the same prompt is no new evidence. Each failure is."""
        request, reply = seen.exchange.request, seen.exchange.reply
        if reply.error or request.omitted == "key" or not request.has_prompt:
            return False
        key = hash((request.text, request.images, reply.message.in_words))
        is_known, self._counted[key] = key in self._counted, None
        if len(self._counted) > _REMEMBERED_REPLIES:
            self._counted.popitem(last=False)
        return is_known

    def _suspicion(self, first: Slice, since: Since) -> Suspicion:
        """Of the slice that stands out most. Which detector came first may be chance."""
        followed = self.take_followed()
        recent = [scored for scored in followed if scored.seen.number >= since[0]]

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
        taken = {seen.number for seen, _ in evidence}
        return Suspicion(self.name, name, evidence, since, [s for s in followed if s.seen.number not in taken])

    def settle(self, *, is_raised: bool, where: Slice | None = None) -> None:
        """Ends the first suspicion. An alarm, on its slice or on `where`, also ends the others that it covers."""
        settled = self.suspicions.popleft() if self.suspicions else None
        if is_raised and (name := where or (settled and settled.slice)):
            self.raised[name] = _Raised()
            self.take_followed()
            self._of_the_unexcused = _Detectors()
            self.suspicions = deque(
                each
                for each in self.suspicions
                if 2 * sum(name in s.slices for s in each.suspects) < len(each.suspects)
            )

    def _recovering(self, seen: Seen, score: float) -> list[Slice]:
        recovered = []
        for name, raised in list(self.raised.items()):
            raised.replies_elsewhere = 0 if name in seen.slices else raised.replies_elsewhere + 1
            raised.latest.extend([score] * (name in seen.slices))
            is_sound = (
                len(raised.latest) == _REPLIES_TO_RECOVER
                and sum(raised.latest) <= alarms.HEALTHY_MEAN * _REPLIES_TO_RECOVER
            )
            if is_sound or raised.replies_elsewhere > _REPLIES_TO_EXPIRE:
                recovered.append(name)
                del self.raised[name]
        return recovered
