"""The scores of real sound replies: how fast they are made, and the detectors on a million drawn from them."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed.measuring import Figure
from benchmarks.watch.traffic import SOUND_REPLIES
from gencheck.judging.loading import ScorerLoader, ScorerSource
from gencheck.readers.sources import read_saved
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.stats.alarms import FALSE_ALARMS_PER_MILLION, HEALTHY_MEAN, Detector
from gencheck.watch.replays import Replays
from gencheck.watch.signals import REPLAY, Signal
from gencheck.watch.traffic import Seen
from rig.paths import SMOLLM

_REPLIES, _LOW_THRESHOLD, _FOR_THE_LIMIT = 1_000_000, 10_000, 32


class _SoundReplies:
    def __init__(self) -> None:
        self.loader, self._engine = ScorerLoader(ScorerSource(SMOLLM), Listener()), EngineInfo(precision="8")
        self.loader.start(self._engine)
        self._replays = Replays(self.loader, None, raw=True)
        self.traffic = [Seen(item) for item in read_saved(str(SOUND_REPLIES)).items if isinstance(item, Exchange)]
        for number, seen in enumerate(self.traffic):
            seen.exchange.id = str(number)

    def scores(self, traffic: list[Seen]) -> list[float]:
        batches = (traffic[start : start + 8] for start in range(0, len(traffic), 8))
        return [score for batch in batches for _, score in self._replays.of(batch, self._engine)[0]]


def replay_rate(_: Path, __: int) -> Iterator[Figure]:
    """The first replies also set the noise limit, and are not timed."""
    sound = _SoundReplies()
    sound.scores(sound.traffic[:_FOR_THE_LIMIT])
    started, timed = time.monotonic(), sound.traffic[_FOR_THE_LIMIT:]
    sound.scores(timed)
    seconds, card = time.monotonic() - started, sound.loader.card
    assert card
    texts = (card.as_raw_prompt(s.exchange.request.messages or []) + s.exchange.reply.text for s in timed)
    tokens = sum(len(card.encode_raw(text)) for text in texts)
    yield Figure("The replay of the sound replies, counting their prompts", f"{tokens / seconds:.0f} tokens a second")


def _alarms(scores: np.ndarray, random: np.random.Generator) -> int:
    """With four replicas, three lengths of prompt, and streams."""
    signal, alarms, exchange = Signal(REPLAY), 0, Exchange(id="", request=Request(), reply=Reply())
    for number, (score, kind) in enumerate(
        zip(scores.tolist(), random.integers(24, size=len(scores)).tolist(), strict=True)
    ):
        labels = {"replica": str(kind % 4), "prompt_length": str(kind // 4 % 3), "streamed": str(kind // 12)}
        signal.add(Seen(exchange, labels | {"model": "m", "fingerprint": "f"}, number=number), score)
        if signal.suspicion:
            alarms += 1
            signal.settle(is_raised=False)
    return alarms


def _crossings(scores: np.ndarray) -> int:
    detector, crossings = Detector(), 0
    for score in scores.tolist():
        detector.add(score, HEALTHY_MEAN)
        if detector.wealth >= _LOW_THRESHOLD:
            detector, crossings = Detector(), crossings + 1
    return crossings


def false_alarms(_: Path, seed: int) -> Iterator[Figure]:
    random, real = np.random.default_rng(seed), np.array((sound := _SoundReplies()).scores(sound.traffic))
    yield Figure(
        f"Scores of {len(real)} sound replies", f"mean {real.mean():.4f} (bound {HEALTHY_MEAN}), most {real.max():.2f}"
    )
    stated = f"(stated: at most {FALSE_ALARMS_PER_MILLION})"
    yield Figure("A million of them, resampled", f"{_alarms(random.choice(real, _REPLIES), random)} alarms {stated}")
    worst = (random.random(_REPLIES) < HEALTHY_MEAN).astype(float)
    yield Figure("A million at the bound itself, each 0 or 1", f"{_alarms(worst, random)} alarms {stated}")
    promised = f"(stated: at most {_REPLIES // _LOW_THRESHOLD})"
    yield Figure(
        f"The same, with one detector and a threshold of {_LOW_THRESHOLD:,}", f"{_crossings(worst)} alarms {promised}"
    )
