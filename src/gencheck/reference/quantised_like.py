"""The source model, quantised exactly as the engine's file is."""

import torch

from gencheck.reference.architecture import Architecture
from gencheck.reference.damage import damage_in
from gencheck.reference.streaming import names_in
from gencheck.reference.weights import EVERY_ROW, AlteredWeights, Weights


class QuantisedLike(AlteredWeights):
    """A tensor that the file lacks, or that differs by more than quantisation, stays the source's.

    So damage in the file still shows in the replay, and a layout that is not understood accuses nobody.
    """

    def __init__(self, source: Weights, engine: Weights, architecture: Architecture) -> None:
        self.base, self.engine, self.path = source, engine, source.path
        self._their_names = names_in(engine, architecture)
        self._is_sound: dict[object, bool] = {}

    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        if not (their_name := self._their_names[name]):
            return self.base.tensor(name, rows)
        if (key := (name, rows.start, rows.stop)) not in self._is_sound:
            self._is_sound[key] = not damage_in(self.base, name, self.engine, their_name, rows)
        return self.engine.tensor(their_name, rows) if self._is_sound[key] else self.base.tensor(name, rows)
