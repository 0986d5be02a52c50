"""Logits read from a padding slot or a neighbouring position."""

import numpy as np

from gencheck.diagnosis.trial import Cause, Trial
from gencheck.scorers.assumption import PromptEdit, WrongSlot

_FIRST_TOKENS = 5
_WRONG_SHARE = 0.4


def _cause(where: str, slot: WrongSlot) -> Cause:
    tokens = "each token" if slot.tokens > 1 else "the first token"
    return Cause(
        "wrong-position",
        f"The engine picks {tokens} from the logits of {where}, not of the last real token.",
        lambda base: base.but(slot=slot),
        {"value": len(slot.padding) or -1, "slot": where, "every_token": slot.tokens > 1},
        is_approximate=True,
    )


def _padded_prompt(padding: tuple[int, ...]) -> Cause:
    edit = PromptEdit(f"padded with {padding}", lambda _, ids: [*ids, *padding], 3)
    summary = "The engine generates from a padding slot after the prompt, not from its last real token."
    params = {"value": len(padding), "slot": "a padding slot", "every_token": False}
    return Cause("wrong-position", summary, lambda base: base.editing(edit), params, is_approximate=True)


def propose(trial: Trial) -> list[Cause]:
    """Tried only if replies go wrong from their very first token."""
    reference, limit = trial.evidence.reference, trial.evidence.allowance.limit
    if not trial.card:
        return []
    firsts = [scores.margins[0] for _, scores in trial.evidence.scored(trial.exchanges) if scores.count]
    if not firsts or np.mean(np.array(firsts) > 2 * limit + 0.5) < _WRONG_SHARE:
        return []
    pads = list(dict.fromkeys(t for t in (reference.pad_id, *reference.end_tokens, 0) if t is not None))[:3]
    slots = {(): "the position before", **{(pad,) * count: "a padding slot" for pad in pads for count in (1, 8)}}
    causes = [_cause(where, WrongSlot(pad, tokens)) for pad, where in slots.items() for tokens in (1, _FIRST_TOKENS)]
    return trial.best_of([*causes, *(_padded_prompt((pads[0],) * count) for count in (1, 8))])
