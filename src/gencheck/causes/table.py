"""Every candidate cause. The search, the `length` check and `record` all read this table."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from gencheck.causes import config_field, from_baseline, kv_cache, layer, penalty, position, prompt, rope, window
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.model.card import ModelCard
from gencheck.scorers.hypothesis import Hypothesis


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
    cost: Literal["none", "some replays", "many replays"] = "some replays"
    """The last are tried only on an engine that is far off, and only if no other candidate settles it."""
    can_repeat: bool = False
    resembles: str | None = None
    """The id of a slower candidate that can look the same, and has to be tried before this one is named."""
    share_by_rounding: Callable[[SearchRound, Hypothesis], float] | None = None
    """For a candidate with many forms: what the luckiest of them explains of this simulated precision."""
    is_unstable: bool = False
    """It may make the model so unstable that rounding spoils whole replies, and a few of them mislead."""

    def part_of(self, search: SearchRound) -> SearchRound:
        """The replies that it is tried on."""
        if self.is_unstable and search.is_far_over_the_limit:
            return search.widened
        return search.on_raw_prompts if self.needs_confirming and set(self.ids) <= _OF_THE_FORWARD_PASS else search


_BLOCK = Candidate(
    "a damaged block", ("layer",), layer.ranked, layer.refit, can_repeat=True, share_by_rounding=layer.share_by_rounding
)

# Cheapest and likeliest first.
CANDIDATES = (
    Candidate(
        "the prompt as the engine reports it",
        ("bos", "chat-template", "tokenizer", "prompt-truncated"),
        prompt.reported,
        needs_confirming=False,
        cost="none",
    ),
    Candidate(
        "the KV cache as the engine reports it", ("kv-cache",), kv_cache.declared, needs_confirming=False, cost="none"
    ),
    Candidate("scaled logits", ("config-field",), config_field.scaled_logits, needs_confirming=False, cost="none"),
    Candidate("a hidden penalty", ("repetition-penalty",), penalty.propose, penalty.refit, cost="none"),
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
    _BLOCK,
    Candidate("the RoPE base", ("rope-base",), rope.base, rope.refit, for_baseline=rope.likeliest_base),
    Candidate("the RoPE scale", ("rope-scale",), rope.scale, rope.refit, for_baseline=rope.likeliest_scale),
    Candidate("YaRN scaling", ("rope-scale",), rope.yarn, rope.refit, resembles="config-field"),  # An attention scale.
    Candidate("an attention window", ("attention-window",), window.propose, on_long_prompts=window.on_long_prompts),
    Candidate("Q and K paired wrongly", ("rope-pairing",), layer.every_pairing),
    Candidate("a count in the config", ("config-field",), config_field.counts, cost="many replays", is_unstable=True),
    _BLOCK._replace(name="each block left out", propose=layer.missing, cost="many replays"),
    Candidate("a quantised KV cache", ("kv-cache",), kv_cache.by_replay, cost="many replays"),
    Candidate("a field of the config", ("config-field",), config_field.propose, cost="many replays", can_repeat=True),
    _BLOCK._replace(name="each block in turn", propose=layer.by_trial, cost="many replays"),
    Candidate("two layers swapped", ("layer",), layer.swapped, cost="many replays"),
    Candidate("a truncated prompt", ("prompt-truncated",), on_long_prompts=prompt.truncations),
)

_OF_THE_FORWARD_PASS = {"layer", "rope-base", "rope-scale", "rope-pairing", "config-field", "kv-cache"}
# These show only on prompts that are longer than the main probes.
_LONG_PROMPT_IDS = ("attention-window", "prompt-truncated")
IDS_ON_MAIN_REPLIES = tuple(dict.fromkeys(i for row in CANDIDATES for i in row.ids if i not in _LONG_PROMPT_IDS))
IDS_ON_LONG_PROMPTS = tuple(dict.fromkeys(i for row in CANDIDATES if row.on_long_prompts for i in row.ids))
