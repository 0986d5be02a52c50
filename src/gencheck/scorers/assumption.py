"""What the engine is taken to be doing, when its output is scored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gencheck.records.exchange import Exchange
from gencheck.records.scores import Alteration
from gencheck.stats.penalties import Penalty


@dataclass(frozen=True)
class PromptEdit:
    name: str
    apply: Callable[[Exchange, list[int]], list[int]] = field(compare=False)
    stage: int = 0
    """Edits run in this order: the template, then the tokenizer, then single tokens."""


@dataclass(frozen=True)
class WrongSlot:
    """The logits come from another position than the last real token's."""

    padding: tuple[int, ...]
    """Tokens that follow the real ones. Empty for the position before."""
    tokens: int
    """For how many of a reply's first tokens. With more than one, the later ones are not judged."""


@dataclass(frozen=True)
class Assumption:
    alteration: Alteration = field(default_factory=Alteration)
    edits: tuple[PromptEdit, ...] = ()
    hidden_penalty: Penalty | None = None
    """For requests that set none."""
    penalty_is_forced: bool = False
    """The hidden penalty holds even when a request turns it off."""
    obeys_penalties: bool = True
    slot: WrongSlot | None = None
    recorded: str | None = None
    """One of a baseline's own causes."""

    def altering(self, **changes: Any) -> "Assumption":
        return replace(self, alteration=replace(self.alteration, **changes))

    def editing(self, edit: PromptEdit) -> "Assumption":
        return replace(self, edits=tuple(sorted((*self.edits, edit), key=lambda edit: edit.stage)))

    def but(self, **changes: Any) -> "Assumption":
        return replace(self, **changes)


DECLARED = Assumption()
