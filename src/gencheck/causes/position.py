"""Logits read from a padding slot or a neighbouring position."""

from collections.abc import Sequence

import numpy as np

from gencheck.causes.search_round import Cause, SearchRound
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, WrongSlot, edited_prompt
from gencheck.scorers.prompt_edits import Padded
from gencheck.stats import thresholds

_REPLAYED_TOKENS = 5


def _cause(where: str, slot: WrongSlot) -> Cause:
    tokens = "each token" if slot.tokens > 1 else "the first token"
    return Cause(
        "wrong-position",
        f"The engine picks {tokens} from the logits of {where}, not of the last real token.",
        Hypothesis(slot=slot),
        {"value": len(slot.padding) or -1, "slot": where, "every_token": slot.tokens > 1},
        is_approximate=True,
    )


def _padded_prompt(padding: tuple[int, ...]) -> Cause:
    summary = "The engine generates from a padding slot after the prompt, not from its last real token."
    params = {"value": len(padding), "slot": "a padding slot", "every_token": False}
    return Cause("wrong-position", summary, edited_prompt(Padded(padding)), params, is_approximate=True)


def _pads(search: SearchRound) -> list[int]:
    reference = search.inputs.reference
    return list(dict.fromkeys(token for token in (reference.pad_id, *reference.end_tokens, 0) if token is not None))[:3]


def _slots(search: SearchRound) -> dict[tuple[int, ...], str]:
    return {
        (): "the position before",
        **{(pad,) * count: "a padding slot" for pad in _pads(search) for count in (1, 8)},
    }


def _first_margins(search: SearchRound, hypothesis: Hypothesis) -> list[float]:
    """Against the best token that a text could show: the others may have been written, and stripped."""
    assert search.card
    margins = []
    for _, scores in search.inputs.scored(search.exchanges, hypothesis):
        best, unseen = scores.top_logits[0], np.isin(scores.top_ids[0], list(search.card.vocabulary.special))
        if not scores.count:  # An empty reply started with some token that does not show.
            margins.append(float(best[0] - best[unseen].max(initial=best[-1])))
        else:
            margins.append(
                float(best[~unseen | (scores.top_ids[0] == scores.tokens[0])].max(initial=-1e4) - scores.chosen[0])
            )
    return margins


def _starts_wrongly(search: SearchRound) -> bool:
    margins = _first_margins(search, search.current) if search.card else []
    return bool(
        margins
        and np.mean(np.array(margins) > 2 * search.inputs.calibration.warn_at + 0.5) >= thresholds.WRONG_START_SHARE
    )


def propose(search: SearchRound) -> list[Cause]:
    """Tried only if replies go wrong from their very first token."""
    if not _starts_wrongly(search):
        return []
    causes = [
        _cause(where, WrongSlot(pad, tokens))
        for pad, where in _slots(search).items()
        for tokens in (1, _REPLAYED_TOKENS)
    ]
    return search.best_of([*causes, *(_padded_prompt((_pads(search)[0],) * count) for count in (1, 8))])


def by_symptom(search: SearchRound, found: Sequence[Cause]) -> list[Cause]:
    """How much padding there was, and how it was masked, changes the later tokens more than the first."""
    if found or not _starts_wrongly(search):
        return []
    wrong = np.array(_first_margins(search, search.current)) > thresholds.WRONG_START_MARGIN
    # Many faults give empty replies, so those alone prove nothing.
    has_text = np.array([bool(exchange.reply.text) for exchange, _ in search.inputs.scored(search.exchanges)])
    for padding, where in _slots(search).items():
        explained = wrong & (
            np.array(_first_margins(search, search.current.but(slot=WrongSlot(padding, 1))))
            < thresholds.EXPLAINED_START_MARGIN
        )
        if (
            explained.sum() >= max(thresholds.FEWEST_WRONG_STARTS, thresholds.WRONG_POSITION_SHARE * len(wrong))
            and (explained & has_text).any()
        ):
            summary = f"The engine's replies start as the logits of {where} would, not those of the last real token."
            spoiled = frozenset(exchange.id for exchange in search.exchanges)
            return [Cause("wrong-position", summary, NO_FAULT, {"slot": where}, excludes=spoiled)]
    return []
