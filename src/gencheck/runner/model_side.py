"""The model's side of a run: its card at once, and its reference in the background while the engine works."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gencheck.diagnosis.weights import compare_weights
from gencheck.model.card import ModelCard, read_card
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.runner.options import Options
from gencheck.scorers.base import Scorer
from gencheck.scorers.local import LocalScorer, load_reference
from gencheck.scorers.remote import remote_scorer

_REPLIES_A_PASS = 5
_CORES_FOR_BOTH = 4
_UNLOADABLE = ("NaN", "missing", "another shape")

# The last reference stays loaded, for a matrix, a test suite or a notebook.
_kept: dict[object, Any] = {}


def _stamp(name: str | None) -> object:
    path = Path(name).expanduser() if name else None
    files = [] if not path or not path.exists() else [path] if path.is_file() else sorted(path.iterdir())
    return name, tuple(file.stat().st_mtime_ns for file in files)


class ModelSide:
    def __init__(self, options: Options, listener: Listener) -> None:
        self.options, self.listener = options, listener
        self.weight_findings: list[Finding] = []
        self._loading: Future[Scorer] | None = None
        self._last: Future[Any] | None = None
        self._handed_over = 0
        if options.weights and not Path(options.weights).expanduser().exists():
            raise GencheckError(f"There is no {options.weights}; give --weights the file that the engine loads.")
        if options.reference and not options.model:
            raise GencheckError("--reference needs the model's tokenizer too; add --model.")

    @property
    def model_name(self) -> str | None:
        return self.options.model or self.options.weights

    @cached_property
    def card(self) -> ModelCard | None:
        if not (name := self.model_name):
            return None
        self.listener.stage(f"Reading {name}")
        card = read_card(name, trust_remote_code=self.options.trust_remote_code)
        card.end_tokens  # noqa: B018 - this imports transformers, which must not happen on two threads at once
        return card

    def start(self, engine: EngineInfo) -> None:
        if self.card and not self.options.collect_only and not self._loading:
            self._loading = self._in_background(lambda: self._load(engine))

    def catch_up(self, exchanges: list[Exchange], engine_is_local: bool) -> None:
        """Called after each reply. A reference that cannot load ends the run now rather than later."""
        if not self._loading or not self._loading.done():
            return
        scorer, waiting = self._loading.result(), exchanges[self._handed_over :]
        # With few cores, a replay would only take them from the engine.
        if len(waiting) >= _REPLIES_A_PASS and (not engine_is_local or (os.cpu_count() or 1) >= _CORES_FOR_BOTH):
            self._handed_over = len(exchanges)
            self._in_background(lambda: scorer.score(waiting))

    def scorer(self) -> Scorer | None:
        if not self._loading or not self._last:
            return None
        self.listener.stage("Loading the reference")
        self._last.result()
        self.listener.stage("Replaying the replies through the reference")
        return self._loading.result()

    def _load(self, engine: EngineInfo) -> Scorer:
        options, card = self.options, self.card
        assert card
        if options.reference:
            return remote_scorer(options.reference, card, options.timeout)
        wanted = options.for_reference
        if options.weights and options.weights != card.name:
            self.weight_findings = compare_weights(card, options.weights, self.listener)
            if any(finding.params["kind"] in _UNLOADABLE for finding in self.weight_findings):
                wanted = replace(wanted, weights=None)
        key = (_stamp(card.name), _stamp(wanted.weights), wanted)
        if key not in _kept:
            _kept.clear()
            _kept[key] = load_reference(card, wanted, self.listener)
        own_weights = wanted.weights is not None
        return LocalScorer(_kept[key], self.listener, own_weights=own_weights, engine_bytes=engine.weight_bytes)

    def _in_background(self, job: Callable[[], Any]) -> Future[Any]:
        """One after another, on a thread that does not hold up Ctrl-C."""
        earlier, future = self._last, Future[Any]()

        def work() -> None:
            try:
                if earlier:
                    earlier.result()
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        self._last = future
        return future
