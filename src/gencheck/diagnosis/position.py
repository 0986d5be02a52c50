"""Logits read from a padding slot or a neighbouring position."""

import numpy as np

from gencheck.diagnosis.trial import Cause, Trial
from gencheck.scorers.assumption import Assumption, PromptEdit, WrongSlot

_FIRST_TOKENS = 5
_WRONG_SHARE = 0.4
_CLEARLY_WRONG, _NEARLY_RIGHT, _FEWEST_PROMPTS = 3.0, 1.0, 4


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


def _pads(trial: Trial) -> list[int]:
    reference = trial.evidence.reference
    return list(dict.fromkeys(token for token in (reference.pad_id, *reference.end_tokens, 0) if token is not None))[:3]


def _slots(trial: Trial) -> dict[tuple[int, ...], str]:
    return {(): "the position before", **{(pad,) * count: "a padding slot" for pad in _pads(trial) for count in (1, 8)}}


def _first_margins(trial: Trial, assumption: Assumption) -> list[float]:
    """Against the best token that a text could show: the others may have been written, and stripped."""
    assert trial.card
    margins = []
    for _, scores in trial.evidence.scored(trial.exchanges, assumption):
        best, unseen = scores.top_logits[0], np.isin(scores.top_ids[0], list(trial.card.vocabulary.special))
        if not scores.count:  # An empty reply started with some token that does not show.
            margins.append(float(best[0] - best[unseen].max(initial=best[-1])))
        else:
            margins.append(
                float(best[~unseen | (scores.top_ids[0] == scores.tokens[0])].max(initial=-1e4) - scores.chosen[0])
            )
    return margins


def _starts_wrongly(trial: Trial) -> bool:
    margins = _first_margins(trial, trial.current) if trial.card else []
    return bool(margins and np.mean(np.array(margins) > 2 * trial.evidence.allowance.limit + 0.5) >= _WRONG_SHARE)


def propose(trial: Trial) -> list[Cause]:
    """Tried only if replies go wrong from their very first token."""
    if not _starts_wrongly(trial):
        return []
    causes = [
        _cause(where, WrongSlot(pad, tokens)) for pad, where in _slots(trial).items() for tokens in (1, _FIRST_TOKENS)
    ]
    return trial.best_of([*causes, *(_padded_prompt((_pads(trial)[0],) * count) for count in (1, 8))])


def by_first_tokens(trial: Trial) -> list[Cause]:
    """How much padding there was, and how it was masked, changes the later tokens more than the first."""
    if not _starts_wrongly(trial):
        return []
    wrong = np.array(_first_margins(trial, trial.current)) > _CLEARLY_WRONG
    # Many faults give empty replies, so those alone prove nothing.
    has_text = np.array([bool(exchange.reply.text) for exchange, _ in trial.evidence.scored(trial.exchanges)])
    for padding, where in _slots(trial).items():
        explained = wrong & (
            np.array(_first_margins(trial, trial.current.but(slot=WrongSlot(padding, 1)))) < _NEARLY_RIGHT
        )
        if explained.sum() >= max(_FEWEST_PROMPTS, 0.7 * len(wrong)) and (explained & has_text).any():
            summary = f"The engine's replies start as the logits of {where} would, not those of the last real token."
            spoiled = frozenset(exchange.id for exchange in trial.exchanges)
            return [Cause("wrong-position", summary, lambda base: base, {"slot": where}, sets_aside=spoiled)]
    return []
