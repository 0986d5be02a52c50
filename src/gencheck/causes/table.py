"""Every family of causes. The search, the `length` check and `record` all read this table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gencheck.causes.cause import Cause, Family
from gencheck.causes.families import (
    config_field,
    from_baseline,
    intermittent,
    kv_cache,
    layer,
    penalty,
    position,
    prompt,
    rope,
    scaled_logits,
    window,
)
from gencheck.model.card import ModelCard

# Of two causes with the same effect, the earlier is named.
FAMILIES = (
    prompt.FAMILY,
    scaled_logits.FAMILY,
    penalty.FAMILY,
    from_baseline.FAMILY,
    position.FAMILY,
    config_field.FAMILY,
    rope.FAMILY,
    window.FAMILY,
    layer.FAMILY,
    kv_cache.FAMILY,
    layer.SWAPS,
    intermittent.FAMILY,
)


def on_long_prompts(sizes: Sequence[int]) -> list[Family]:
    """`sizes` are the lengths of context that are worth trying."""
    return [
        Family("the declared RoPE scaling", ("rope-scale",), forms=rope.scaling_forms),
        replace(window.FAMILY, likely=window.of_its_own_window, forms=partial(window.forms, sizes=sizes)),
        Family("the lengths in the config", (config_field.ID,), forms=config_field.forms_on_long_prompts),
        Family("a truncated prompt", ("prompt-truncated",), forms=lambda _: prompt.truncations(sizes)),
    ]


def for_a_baseline(card: ModelCard) -> Iterator[Cause]:
    """The forms whose logits it stores."""
    yield from rope.scaling_not_applied(card)
    yield from prompt.extra_bos(card)
    yield from rope.likeliest(card)


IDS_ON_LONG_PROMPTS = tuple(name for family in on_long_prompts(()) for name in family.ids)
# These show only on prompts that are longer than the main probes.
_ONLY_THERE = ("attention-window", "prompt-truncated")
IDS_ON_MAIN_REPLIES = tuple(dict.fromkeys(i for family in FAMILIES for i in family.ids if i not in _ONLY_THERE))
