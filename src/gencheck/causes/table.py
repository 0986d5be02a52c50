"""Every candidate cause. The search, the `length` check and `record` all read this table."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gencheck.causes import from_baseline, penalty, position, prompt, rope, window
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.model.card import ModelCard


class Candidate(NamedTuple):
    name: str
    ids: tuple[str, ...]
    """The findings that it can make."""
    propose: Callable[[SearchRound], list[Cause]] | None = None
    """Its best forms, for the search to confirm on other prompts."""
    refit: Callable[[SearchRound, Cause], Cause] | None = None
    """Fits its value again on all the replies, given the other causes."""
    by_symptom: Callable[[SearchRound, Sequence[Cause]], list[Cause]] | None = None
    """After the search, with the causes found: names a fault that shows plainly but cannot be replayed."""
    on_long_prompts: Callable[[ModelCard, int, Sequence[int]], Iterable[Cause]] | None = None
    """Its forms for a fault that shows only at this length, given the context sizes that are worth trying."""
    for_baseline: Callable[[ModelCard], Iterable[Cause]] | None = None
    """The forms whose logits a baseline stores."""
    needs_confirming: bool = True


# Cheapest and likeliest first.
CANDIDATES = (
    Candidate(
        "the prompt as the engine reports it",
        ("bos", "chat-template", "tokenizer", "prompt-truncated"),
        prompt.reported,
        needs_confirming=False,
    ),
    Candidate("a hidden penalty", ("repetition-penalty",), penalty.propose, penalty.refit),
    Candidate(
        "a cause in the baseline",
        ("bos", "rope-base", "rope-scale", "chat-template", "wrong-position"),
        from_baseline.propose,
        by_symptom=from_baseline.by_symptom,
    ),
    Candidate("logits from the wrong position", ("wrong-position",), position.propose, by_symptom=position.by_symptom),
    Candidate(
        "the declared RoPE scaling",
        ("rope-scale",),
        rope.declared_scaling,
        on_long_prompts=lambda card, *_: rope.scaling_not_applied(card),
        for_baseline=rope.scaling_not_applied,
    ),
    Candidate(
        "BOS, template and tokenizer",
        ("bos", "chat-template", "tokenizer"),
        prompt.replayed,
        by_symptom=prompt.unknown_template,
        for_baseline=prompt.extra_bos,
    ),
    Candidate("the RoPE base", ("rope-base",), rope.base, rope.refit, for_baseline=rope.likeliest_base),
    Candidate("the RoPE scale", ("rope-scale",), rope.scale, rope.refit, for_baseline=rope.likeliest_scale),
    Candidate("YaRN scaling", ("rope-scale",), rope.yarn, rope.refit),
    Candidate("an attention window", ("attention-window",), window.propose, on_long_prompts=window.on_long_prompts),
    Candidate("a truncated prompt", ("prompt-truncated",), on_long_prompts=prompt.truncations),
)

# These show only on prompts that are longer than the main probes.
_LONG_PROMPT_IDS = ("attention-window", "prompt-truncated")
IDS_ON_MAIN_REPLIES = tuple(dict.fromkeys(i for row in CANDIDATES for i in row.ids if i not in _LONG_PROMPT_IDS))
IDS_ON_LONG_PROMPTS = tuple(dict.fromkeys(i for row in CANDIDATES if row.on_long_prompts for i in row.ids))
