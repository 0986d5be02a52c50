"""What tells one set-up of an engine from another, or from the same one on another day."""

from collections.abc import Iterable
from typing import Self

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision

_ENGINE, _MODEL, _SIZE, _CACHE = "engine", "served name", "size of the weights", "KV cache"


class Setup(Record):
    precision: Precision | None = None
    facts: dict[str, str] = Field(default_factory=dict)
    """As the engine reports them, each under the words for it."""

    @classmethod
    def of(cls, engine: EngineInfo, exchanges: Iterable[Exchange] = (), promised: Precision | None = None) -> Self:
        facts = {
            _ENGINE: engine.name,
            "version": engine.version,
            "fingerprint": ", ".join(sorted({e.reply.fingerprint for e in exchanges if e.reply.fingerprint})),
            _MODEL: engine.served_name,
            _SIZE: engine.weight_bytes,
            "quantisation": engine.quantisation,
            "dtype": engine.dtype,
            _CACHE: "/".join(engine.kv_cache.values()),
            "context": engine.context_limit,
            **{f"default {name}": str(value) for name, value in engine.defaults.items()},
        }
        return cls(precision=promised or engine.precision, facts={k: str(v) for k, v in facts.items() if v})

    @property
    def quantises_its_cache(self) -> bool:
        return _CACHE in self.facts

    def is_the_engine_of(self, other: "Setup") -> bool:
        return self.facts.get(_ENGINE) == other.facts.get(_ENGINE) and self.has_the_weights_of(other)

    def has_the_weights_of(self, other: "Setup") -> bool:
        names = [_SIZE] if _SIZE in self.facts else [_SIZE, _ENGINE, _MODEL, "quantisation"]
        is_as_fine = self.precision == other.precision or not (self.precision and other.precision)
        return is_as_fine and all(self.facts.get(name) == other.facts.get(name) for name in names)

    def changes_from(self, earlier: "Setup") -> list[str]:
        pairs = {name: (earlier.facts.get(name), self.facts.get(name)) for name in earlier.facts | self.facts}
        return [f"{name} {new or 'none'} for {old or 'none'}" for name, (old, new) in pairs.items() if old != new]
