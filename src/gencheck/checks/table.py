"""Every check, in the order in which they run."""

from collections.abc import Sequence
from difflib import get_close_matches

from gencheck.checks import (
    agreement,
    cache,
    concurrency,
    errors,
    greedy,
    length,
    limits,
    parameters,
    sampler,
    stopping,
    stops,
    streams,
    structured,
    text,
)
from gencheck.checks.base import Check
from gencheck.records.errors import GencheckError
from gencheck.records.run import Depth

CHECKS: tuple[Check, ...] = (
    errors.CHECK,
    agreement.CHECK,
    stopping.CHECK,
    text.CHECK,
    greedy.CHECK,
    sampler.CHECK,
    stops.CHECK,
    limits.CHECK,
    parameters.CHECK,
    streams.CHECK,
    structured.CHECK,
    cache.CHECK,
    concurrency.CHECK,
    length.CHECK,
)

OWN_CASE = "case"


def named(only: Sequence[str]) -> list[Check]:
    """`only` holds names of checks or finding ids."""
    names = {name: check for check in CHECKS for name in (*check.finds, check.name)}
    for name in only:
        if name not in names and name != OWN_CASE:
            close = get_close_matches(name, names, 1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(c.name for c in CHECKS)}."
            raise GencheckError(f"There is no check named {name}; {hint}")
    return [names[name] for name in only if name in names]


def selected(depth: Depth, only: Sequence[str]) -> list[Check]:
    """The quick checks always run: the others are calibrated on them."""
    wanted = named(only) if only else CHECKS if depth != "quick" else ()
    return [check for check in CHECKS if check.depth == "quick" or check in wanted]
