"""Whether a miniature would show a fault: each of its blocks and fields has to move its logits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from gencheck.causes.cause import Cause
from gencheck.causes.families import config_field, rope
from gencheck.causes.trials import Trials
from gencheck.model.card import ModelCard
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.scores import ModelChange, Replay, Scores
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import LocalScorer, load_reference
from gencheck.scorers.observations import Observations

_PROMPT, _ROWS, _STEPS = 40, 8, 30
# In logits. An engine with 16-bit activations differs from the reference by less than the first.
_SEEN, _NO_EFFECT = 0.02, 1e-4


def unseen_fields(card: ModelCard, words: Sequence[int]) -> list[str]:
    """Those that a pass reads, and that hardly move the logits. A miniature that hides a whole block is refused."""
    reference = load_reference(card, ReferenceOptions(device="cpu"), Listener())
    trials = Trials(Observations((), EngineInfo(), LocalScorer(reference, Listener())), [])
    tokens = tuple(Random(0).choices(words, k=_PROMPT + _ROWS))
    replay = Replay(tokens[:_PROMPT], tokens[_PROMPT:])
    (plain,) = reference.score([(replay, ModelChange())])

    def effects(changes: Sequence[ModelChange]) -> list[float]:
        scores = reference.try_to_score([(replay, change) for change in changes])
        return [_shift(plain, each) if each else 0.0 for each in scores]

    last = {each.part: each._replace(gain=0.0) for each in reference.blocks.changes if each.kind == "gain"}
    for part, effect in zip(last, effects([ModelChange(blocks=(each,)) for each in last.values()]), strict=True):
        if effect < _SEEN:
            raise GencheckError(f"Its {part} blocks would not show in the miniature's logits; try another --seed.")
    untried, largest = defaultdict(list), dict[str, float]()
    for cause in _causes(trials):
        untried[cause.params.get("field", cause.id)].append(cause)
    while untried:
        tried = {name: cause for name, own in untried.items() if trials.can((cause := own.pop(0)).change)}
        for name, effect in zip(tried, effects([each.change.model_change for each in tried.values()]), strict=True):
            largest[name] = max(effect, largest.get(name, 0.0))
        untried = defaultdict(
            list, {n: own for n, own in untried.items() if own and _NO_EFFECT < largest.get(n, 0) < _SEEN}
        )
    return [name for name, effect in largest.items() if _NO_EFFECT < effect < _SEEN]


def _causes(trials: Trials) -> Iterator[Cause]:
    for family in (config_field.FAMILY, rope.FAMILY):
        yield from (dial.at(dial.declared[0] * (1 + _STEPS * dial.step)) for dial in family.dials(trials))
        yield from family.forms(trials)


def _shift(plain: Scores, other: Scores) -> float:
    return float(np.sqrt(np.mean((plain.top_logits - other.top_logits) ** 2)))
