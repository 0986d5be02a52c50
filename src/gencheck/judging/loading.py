"""Loads a model's small files at once, and its scorer in the background while the engine works."""

import gc
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gencheck.checks import served_file, weights
from gencheck.checks.base import Judgement
from gencheck.engines.base import DEFAULT_TIMEOUT
from gencheck.engines.transport import is_on_this_machine
from gencheck.model.card import ModelCard, read_card
from gencheck.model.gguf_declarations import is_read_here
from gencheck.model.gguf_file import is_gguf, read_gguf
from gencheck.model.hub import download_size, size_of_weights, weights_folder
from gencheck.records.background import in_background
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.installed import has_torch, lacks
from gencheck.records.secrets import ApiKey
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.scorers.base import Scorer
from gencheck.scorers.local import LocalScorer, load_reference
from gencheck.scorers.observations import Observations
from gencheck.scorers.remote import remote_scorer
from gencheck.scorers.replaying import ReplayScorer

_REPLIES_A_PASS = 5
_CORES_FOR_BOTH = 4
_BYTES_WORTH_A_WORD = 6e8

# The last reference stays loaded, for a matrix, a test suite or a notebook.
_kept: dict[object, Any] = {}
_compared: dict[object, dict[str, Judgement]] = {}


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


def _size_of(name: str) -> int:
    path = Path(name).expanduser()
    return read_gguf(path).weight_bytes if is_gguf(name) else size_of_weights(path)


class ScorerLoader:
    def __init__(self, source: ScorerSource, listener: Listener) -> None:
        self.source, self.listener = source, listener
        self.weights_judgements: dict[str, Judgement] = {}
        self._loading: Future[ReplayScorer | None] | None = None
        self._last: Future[Any] | None = None
        self._collected: datetime | None = None
        self._handed_over, self._is_engine_here, self._uses_the_file = 0, False, True
        self._source_beside: Callable[[], ReplayScorer] | None = None
        """Until the engine's file has been replayed beside the source model."""

    @cached_property
    def card(self) -> ModelCard | None:
        if not (name := self.source.model):
            return None
        self.listener.stage(f"Reading {name}")
        card = read_card(name, trust_remote_code=self.source.trust_remote_code)
        card.end_tokens, card.rope  # noqa: B018 - these import transformers, which must not happen on two threads at once
        return card

    def start(
        self,
        engine: EngineInfo,
        collected: datetime | None = None,
        *,
        is_engine_here: bool = False,
        is_brief: bool = False,
    ) -> None:
        """`collected` is when the replies were made, if not today: a chat template may hold the date.

        A brief run makes a few large passes, so it loses little by streaming.
        """
        self._collected, self._is_engine_here = collected, is_engine_here
        if self.source.model and not self.source.url and not has_torch():
            raise lacks("torch")
        if (card := self.card) and not self._loading:
            if not self.source.url:
                self._foresee(card, engine, is_brief=is_brief)
            self._loading = self._after_the_others(lambda: self._load(card, engine))

    def _foresee(self, card: ModelCard, engine: EngineInfo, *, is_brief: bool) -> None:
        """Says what it will cost, and downloads what is missing, before the engine is asked anything."""
        file = self._engines_weights(card, engine)
        has_to_download = card.lacks_weights and not file
        size = (
            download_size(card.base_name)
            if has_to_download
            else _size_of(file or str(card.gguf.path if card.gguf else card.folder))
        )
        if (size or 0) > _BYTES_WORTH_A_WORD:
            from gencheck.reference.foresight import foresee

            streamed = foresee(card, self.source.local, self.listener, self._neighbour(engine), is_brief=is_brief)
            self.source = replace(self.source, local=replace(self.source.local, streamed=streamed))
        if has_to_download:
            weights_folder(card.base_name, card.folder, self.listener)
        elif card.lacks_weights:
            tower = ", and its vision tower if images are sent" * bool(card.processor)
            self.listener.note(f"Of the weights of {card.name}, only a few rows of each tensor are fetched{tower}.")

    def _engines_weights(self, card: ModelCard, engine: EngineInfo) -> str | None:
        if not self._uses_the_file or self.source.local.weights:
            return self.source.local.weights if self._uses_the_file else None
        path = served_file.served_weights(engine)
        is_the_model = path and path.samefile(card.gguf.path if card.gguf else card.folder)
        return card.name if is_the_model and card.gguf else str(path) if path and not is_the_model else None

    def _neighbour(self, engine: EngineInfo) -> Neighbour:
        return Neighbour(self._is_engine_here, engine.weight_bytes, engine.slow_to_launch)

    def catch_up(self, exchanges: list[Exchange]) -> None:
        """Called after each reply. A reference that cannot load ends the run now rather than later."""
        if not self._loading or not self._loading.done() or not (scorer := self._loading.result()):
            return
        waiting = exchanges[self._handed_over :]
        # With few cores, a replay would only take them from the engine. Streamed weights would be read again and again.
        has_cores = not self._is_engine_here or (os.cpu_count() or 1) >= _CORES_FOR_BOTH
        if len(waiting) >= _REPLIES_A_PASS and has_cores and not scorer.is_streamed:
            self._handed_over = len(exchanges)
            self._after_the_others(lambda: scorer.score(waiting))

    def scorer(self) -> Scorer | None:
        if not self._loading or not self._last:
            return None
        if not self._loading.done():
            self.listener.stage("Loading the reference")
        self._last.result()
        return self._loading.result()

    def inputs(self, exchanges: Sequence[Exchange], engine: EngineInfo) -> Observations:
        """Not yet calibrated."""
        inputs = Observations(tuple(exchanges), engine, self.scorer(), self.card.end_tokens if self.card else {})
        if self._source_beside and (sample := served_file.BesideTheSource.sample(inputs)):
            both, self._source_beside = served_file.BesideTheSource(inputs, self._source_beside(), sample), None
            if both.is_another_file:
                del inputs, both  # Two references may not fit in memory.
                return self._with_the_source(exchanges, engine)
            if not self.weights_judgements[weights.NAME].findings:
                self.weights_judgements = self.weights_judgements | both.judge()
        return inputs

    def _with_the_source(self, exchanges: Sequence[Exchange], engine: EngineInfo) -> Observations:
        self.listener.note("The engine is nearer to the source model than to the weight file, so that is not used.")
        self.weights_judgements = self.weights_judgements if self.source.local.weights else {}
        self._uses_the_file, self._loading, self._last = False, None, None
        self.start(engine, self._collected, is_engine_here=self._is_engine_here)
        return self.inputs(exchanges, engine)

    def _load(self, card: ModelCard, engine: EngineInfo) -> ReplayScorer | None:
        """None if the engine's file is too damaged to be run, and there are no other weights here."""
        if self.source.url:
            return self._dated(remote_scorer(self.source.url, card, self.source.timeout, self.source.key))
        if file := self._engines_weights(card, engine):
            try:
                if self._can_be_the_reference(card, engine, file):
                    return self._of_the_file(card, engine, file)
            except GencheckError:  # A pass then says that the weights were not compared.
                if self.source.local.weights or file == card.name:
                    raise
            if any(each.findings for each in self.weights_judgements.values()) and (
                card.lacks_weights or file == card.name
            ):
                self.listener.note("The weight file is damaged, so no reply is replayed.")
                return None
        return self._dated(LocalScorer(self._reference(card, engine, None), self.listener, engine))

    def _can_be_the_reference(self, card: ModelCard, engine: EngineInfo, file: str) -> bool:
        if file == card.name and not (card.gguf and is_read_here(card.gguf)):
            return True
        if (key := (_stamp(card.name), _stamp(file), card.lacks_weights)) not in _compared:
            judge = weights.look_for_flaws if file == card.name else partial(weights.compare_weights, path=file)
            _compared.clear()
            _compared[key] = judge(card, listener=self.listener, is_engine_here=self._is_engine_here)
        is_usable = weights.can_be_the_reference(_compared[key])
        may_be_another_file = not (self.source.local.weights or file == card.name or is_on_this_machine(engine.target))
        self.weights_judgements = {} if may_be_another_file and not is_usable else _compared[key]
        return is_usable

    def _of_the_file(self, card: ModelCard, engine: EngineInfo, file: str) -> ReplayScorer:
        reference = self._reference(card, engine, None if card.gguf and file == card.name else file)
        if file != card.name and not (card.gguf or card.lacks_weights):
            options = replace(self.source.local, weights=None, streamed=True)
            self._source_beside = lambda: self._dated(
                LocalScorer(load_reference(card, options, Listener()), self.listener)
            )
        return self._dated(LocalScorer(reference, self.listener, engine, served_file.precision_of(file)))

    def _reference(self, card: ModelCard, engine: EngineInfo, file: str | None) -> Any:
        wanted = replace(self.source.local, weights=file)
        if (key := (_stamp(card.name), _stamp(file), wanted)) not in _kept:
            _kept.clear()
            gc.collect()  # A model's hooks refer back to it, and the next one needs its memory.
            _kept[key] = load_reference(card, wanted, self.listener, self._neighbour(engine))
        return _kept[key]

    def _dated(self, scorer: ReplayScorer) -> ReplayScorer:
        scorer.card = scorer.card.on(self._collected) if self._collected else scorer.card
        return scorer

    def _after_the_others(self, job: Callable[[], Any]) -> Future[Any]:
        earlier = self._last

        def in_turn() -> Any:
            if earlier:
                earlier.result()
            return job()

        self._last = in_background(in_turn)
        return self._last
