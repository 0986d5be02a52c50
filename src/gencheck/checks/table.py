"""Every check, in the order in which they run."""

from collections.abc import Sequence
from difflib import get_close_matches

from gencheck.checks import (
    agreement,
    cache,
    concurrency,
    drift,
    end_token,
    errors,
    greedy,
    images,
    length,
    limits,
    parameters,
    paths,
    reasoning,
    sampler,
    stop_strings,
    streams,
    structured,
    text,
    tools,
)
from gencheck.checks.base import Check
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import OWN_CASE
from gencheck.records.run import CheckResult, Depth

CHECKS: tuple[Check, ...] = (
    errors.CHECK,
    agreement.CHECK,
    end_token.CHECK,
    text.CHECK,
    greedy.CHECK,
    paths.PREFILL_CHECK,
    sampler.CHECK,
    stop_strings.CHECK,
    limits.CHECK,
    parameters.CHECK,
    streams.CHECK,
    structured.CHECK,
    reasoning.CHECK,
    tools.CHECK,
    images.CHECK,
    cache.CHECK,
    concurrency.CHECK,
    length.CHECK,
)


def named(only: Sequence[str]) -> list[Check]:
    """`only` holds names of checks, finding ids, or ID:PARAMETER."""
    return [check for name in only if name not in (OWN_CASE, drift.NAME) for check in _checks_for(name)]


def is_a_name(name: str) -> bool:
    return any(name in _names_of(check) for check in CHECKS)


def _checks_for(name: str) -> list[Check]:
    if found := [check for check in CHECKS if name in _names_of(check)]:
        return found
    close = get_close_matches(name, [each for check in CHECKS for each in _names_of(check)], 1)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(check.name for check in CHECKS)}."
    raise GencheckError(f"There is no check named {name}; {hint}")


def _names_of(check: Check) -> list[str]:
    return [check.name, *check.finds, *(found.partition(":")[0] for found in check.finds)]


def not_made(only: Sequence[str], results: Sequence[CheckResult]) -> CheckResult | None:
    """A skipped check, if one of `only` was left with no check at all."""
    for name in only:
        names = [check.name for check in named([name])] or [name]
        own = [result for result in results if result.name in names]
        if own and all(result.status == "skipped" for result in own):
            return own[0]
    return None


def selected(depth: Depth, only: Sequence[str]) -> list[Check]:
    """The quick checks always run: the others are calibrated on them."""
    wanted = named(only) if only else CHECKS if depth != "quick" else ()
    return [check for check in CHECKS if check.depth == "quick" or check in wanted]
