"""Loads a model's small files at once, and its scorer in the background while the engine works."""

import gc
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from gencheck.checks import weights
from gencheck.checks.base import Judgement
from gencheck.engines.base import DEFAULT_TIMEOUT
from gencheck.model.card import ModelCard, read_card
from gencheck.model.quantisation import quantisation_in
from gencheck.records.background import in_background
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.installed import has_torch, lacks
from gencheck.records.secrets import ApiKey
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.scorers.base import Scorer
from gencheck.scorers.judge_input import JudgeInput
from gencheck.scorers.local import LocalScorer, load_reference
from gencheck.scorers.remote import remote_scorer
from gencheck.scorers.replaying import ReplayScorer

_REPLIES_A_PASS = 5
_CORES_FOR_BOTH = 4

# The last reference stays loaded, for a matrix, a test suite or a notebook.
_kept: dict[object, Any] = {}


@dataclass(frozen=True)
class ScorerSource:
    model: str | None = None
    local: ReferenceOptions = field(default_factory=ReferenceOptions)
    trust_remote_code: bool = False
    url: str | None = None
    """Of a trusted deployment, which then scores in place of a local reference."""
    key: ApiKey = field(default_factory=ApiKey)
    timeout: float = DEFAULT_TIMEOUT


def _stamp(name: str | None) -> object:
    path = Path(name).expanduser() if name else None
    files = [] if not path or not path.exists() else [path] if path.is_file() else sorted(path.iterdir())
    return name, tuple(file.stat().st_mtime_ns for file in files)


class ScorerLoader:
    def __init__(self, source: ScorerSource, listener: Listener) -> None:
        self.source, self.listener = source, listener
        self.weights_judgements: dict[str, Judgement] = {}
        self._loading: Future[ReplayScorer] | None = None
        self._last: Future[Any] | None = None
        self._collected: datetime | None = None
        self._handed_over, self._is_engine_here = 0, False

    @cached_property
    def card(self) -> ModelCard | None:
        if not (name := self.source.model):
            return None
        self.listener.stage(f"Reading {name}")
        card = read_card(name, trust_remote_code=self.source.trust_remote_code)
        card.end_tokens, card.rope  # noqa: B018 - these import transformers, which must not happen on two threads at once
        return card

    def start(self, engine: EngineInfo, collected: datetime | None = None, *, is_engine_here: bool = False) -> None:
        """`collected` is when the replies were made, if not today: a chat template may hold the date."""
        self._collected, self._is_engine_here = collected, is_engine_here
        if self.source.model and not self.source.url and not has_torch():
            raise lacks("torch")
        if (card := self.card) and not self._loading:
            self._loading = self._after_the_others(lambda: self._load(card, engine, collected))

    def restart_quantised_like(self, engine: EngineInfo) -> None:
        """It lets go of its scorer first, since two references may not fit in memory."""
        self.source = replace(self.source, local=replace(self.source.local, quantised_like=engine.weight_file))
        self._loading = self._last = None
        self.start(engine, self._collected, is_engine_here=self._is_engine_here)

    def catch_up(self, exchanges: list[Exchange]) -> None:
        """Called after each reply. A reference that cannot load ends the run now rather than later."""
        if not self._loading or not self._loading.done():
            return
        scorer, waiting = self._loading.result(), exchanges[self._handed_over :]
        # With few cores, a replay would only take them from the engine.
        if len(waiting) >= _REPLIES_A_PASS and (not self._is_engine_here or (os.cpu_count() or 1) >= _CORES_FOR_BOTH):
            self._handed_over = len(exchanges)
            self._after_the_others(lambda: scorer.score(waiting))

    def scorer(self) -> Scorer | None:
        if not self._loading or not self._last:
            return None
        if not self._loading.done():
            self.listener.stage("Loading the reference")
        self._last.result()
        return self._loading.result()

    def inputs(self, exchanges: Sequence[Exchange], engine: EngineInfo) -> JudgeInput:
        """Not yet calibrated."""
        weights = self.source.local.weights
        if not engine.precision and weights and (quantisation := quantisation_in(Path(weights).expanduser())):
            engine = engine.model_copy(update={"precision": quantisation.precision})
        return JudgeInput(tuple(exchanges), engine, self.scorer(), self.card.end_tokens if self.card else {})

    def _load(self, card: ModelCard, engine: EngineInfo, collected: datetime | None) -> ReplayScorer:
        source = self.source
        scorer = (
            remote_scorer(source.url, card, source.timeout, source.key) if source.url else self._local(card, engine)
        )
        scorer.card = scorer.card.on(collected) if collected else scorer.card
        return scorer

    def _local(self, card: ModelCard, engine: EngineInfo) -> ReplayScorer:
        wanted = self.source.local
        if wanted.weights and wanted.weights != card.name:
            self.weights_judgements = weights.compare_weights(card, wanted.weights, self.listener)
            if not weights.can_be_the_reference(self.weights_judgements):
                wanted = replace(wanted, weights=None)
        key = (_stamp(card.name), _stamp(wanted.weights), _stamp(wanted.quantised_like), wanted)
        if key not in _kept:
            neighbour = Neighbour(self._is_engine_here, engine.weight_bytes, engine.slow_to_launch)
            _kept.clear()
            gc.collect()  # A model's hooks refer back to it, and the next one needs its memory.
            _kept[key] = load_reference(card, wanted, self.listener, neighbour)
        return LocalScorer(_kept[key], self.listener, own_weights=wanted.is_from_the_engine, engine=engine)

    def _after_the_others(self, job: Callable[[], Any]) -> Future[Any]:
        earlier = self._last

        def in_turn() -> Any:
            if earlier:
                earlier.result()
            return job()

        self._last = in_background(in_turn)
        return self._last
