"""Scores an engine by itself: each reply by a control, the same prompt sent alone and past the cache.

Up to their first fork the two hold logprobs for the same text. The controls of another set-up can stand in.
"""

from collections.abc import Sequence

from gencheck.model.card import ModelCard
from gencheck.records.baseline import Baseline
from gencheck.records.chat_format import ChatFormat
from gencheck.records.exchange import CONTROL, Exchange
from gencheck.records.run import Run
from gencheck.records.setup import Setup
from gencheck.scorers.baseline import BaselineScorer
from gencheck.scorers.engine_paths import END, path_of
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.observations import prompt_key
from gencheck.stats.thresholds import UNSIMULATED_NOISE

OF_CHECK = "of_check"
"""The note with the check whose controls are meant, if not the exchange's own."""

_MAIN = "agreement"
_SHARED_CHECKS = (_MAIN, "length")  # The others compare two paths of one engine.


def _key(exchange: Exchange) -> tuple[str, object]:
    return exchange.notes.get(OF_CHECK, exchange.check), prompt_key(exchange)


class ControlScorer(BaselineScorer):
    knows_the_model = False

    def __init__(self, card: ModelCard | None, other: Run | None = None) -> None:
        # Nothing says whether it has experts, so their outliers are allowed for.
        facts = {"is_chat_model": True, "has_real_ids": False, "has_experts": True, "noise": UNSIMULATED_NOISE}
        super().__init__(Baseline.model_construct(end_tokens={0: END}, paths=[], pieces={}, **facts), "")  # type: ignore[arg-type]
        self.card, self._numbers = card, {END: 0}
        self._places: dict[tuple[str, object], int | None] = {}
        self._by_id: dict[str, int | None] = {}
        if other:
            self.learn([exchange for exchange in other.exchanges if _key(exchange)[0] in _SHARED_CHECKS])
            for place, noise in self.noise_by_path([e for e in other.exchanges if e.check == _MAIN]).items():
                self.paths[place].repeat_noise = noise
            self.earlier, self._by_id = Setup.of(other.engine, other.exchanges, other.precision), {}

    @property
    def chat_format(self) -> ChatFormat | None:
        return self.card.chat_format if self.card else None

    def has_a_control(self, exchange: Exchange) -> bool:
        return _key(exchange) in self._places

    def learn(self, exchanges: Sequence[Exchange]) -> None:
        for control in (e for e in exchanges if CONTROL in (e.check, *e.notes) and e.id not in self._by_id):
            path = path_of(control, self.card, self._numbers) if control.answered and has_rivals(control) else None
            self._by_id[control.id] = place = len(self.paths) if path else None
            self._places.setdefault(_key(control), place)
            self.paths += [path] if path else []
        self._pieces |= {token: text.encode("utf-8", "replace") for text, token in self._numbers.items()}
        self._ids = {self._pieces[token]: token for token in self._numbers.values()}

    def _place(self, exchange: Exchange) -> int | None:
        if exchange.is_resumed:
            return self._by_id.get(exchange.derived_from or "")
        return self._places.get(_key(exchange), self._places.get((_MAIN, prompt_key(exchange))))
