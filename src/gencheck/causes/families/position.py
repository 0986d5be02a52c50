"""Logits read from a padding slot or a neighbouring position."""

from collections.abc import Iterator, Sequence

import numpy as np

from gencheck.causes.cause import Cause, Family
from gencheck.causes.trials import Trials
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, WrongSlot, edited_prompt
from gencheck.scorers.prompt_edits import Padded
from gencheck.stats.thresholds import FEWEST_WRONG_STARTS, LEAST_OUTLIER_MARGIN, WRONG_POSITION_SHARE

_REPLAYED_TOKENS = 5


def _cause(where: str, slot: WrongSlot) -> Cause:
    tokens = "each token" if slot.tokens > 1 else "the first token"
    return Cause(
        "wrong-position",
        f"The engine picks {tokens} from the logits of {where}, not of the last real token.",
        Hypothesis(slot=slot),
        {"value": len(slot.padding) or -1, "slot": where, "every_token": slot.tokens > 1},
        is_likeness=True,
    )


def _padded_prompt(padding: tuple[int, ...]) -> Cause:
    summary = "The engine generates from a padding slot after the prompt, not from its last real token."
    params = {"value": len(padding), "slot": "a padding slot", "every_token": False}
    return Cause("wrong-position", summary, edited_prompt(Padded(padding)), params, is_likeness=True)


def _pads(trials: Trials) -> list[int]:
    reference = trials.inputs.reference
    return list(dict.fromkeys(token for token in (reference.pad_id, *reference.end_tokens, 0) if token is not None))[:3]


def _slots(trials: Trials) -> dict[tuple[int, ...], str]:
    return {
        (): "the position before",
        **{(pad,) * count: "a padding slot" for pad in _pads(trials) for count in (1, 8)},
    }


def _first_margins(trials: Trials, hypothesis: Hypothesis) -> list[float]:
    """Against the best token that a text could show: the others may have been written, and stripped."""
    assert trials.card
    margins = []
    for _, scores in trials.inputs.scored(trials.replies, hypothesis):
        best, unseen = scores.top_logits[0], np.isin(scores.top_ids[0], list(trials.card.vocabulary.special))
        if not scores.count:  # An empty reply started with some token that does not show.
            margins.append(float(best[0] - best[unseen].max(initial=best[-1])))
        else:
            margins.append(
                float(best[~unseen | (scores.top_ids[0] == scores.tokens[0])].max(initial=-1e4) - scores.chosen[0])
            )
    return margins


def is_most(count: int, prompts: int) -> bool:
    return count >= max(FEWEST_WRONG_STARTS, WRONG_POSITION_SHARE * prompts)


def _forms(trials: Trials) -> Iterator[Cause]:
    if trials.card and trials.is_over and not trials.current.slot:
        for pad, where in _slots(trials).items():
            yield from (_cause(where, WrongSlot(pad, tokens)) for tokens in (1, _REPLAYED_TOKENS))
        yield from (_padded_prompt((_pads(trials)[0],) * count) for count in (1, 8))


def _symptoms(trials: Trials, found: Sequence[Cause]) -> Iterator[Cause]:
    """How much padding there was, and how it was masked, changes the later tokens more than the first."""
    if found or not trials.card:
        return
    wrong = np.array(_first_margins(trials, trials.current)) > 2 * LEAST_OUTLIER_MARGIN
    # Many faults give empty replies, so those alone prove nothing.
    has_text = np.array([bool(exchange.reply.text) for exchange in trials.replies])
    for padding, where in _slots(trials).items() if is_most(wrong.sum(), len(wrong)) else ():
        margins = np.array(_first_margins(trials, trials.current.but(slot=WrongSlot(padding, 1))))
        if (
            is_most((explained := wrong & (margins < LEAST_OUTLIER_MARGIN)).sum(), len(wrong))
            and has_text[explained].any()
        ):
            summary = f"The engine's replies start as the logits of {where} would, not those of the last real token."
            spoiled = frozenset(exchange.id for exchange in trials.replies)
            yield Cause("wrong-position", summary, NO_FAULT, {"slot": where}, excludes=spoiled)
            return


FAMILY = Family("logits from the wrong position", ("wrong-position",), forms=_forms, symptoms=_symptoms)
