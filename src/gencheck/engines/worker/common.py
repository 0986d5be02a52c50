"""What the backends share."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

DEFAULT_LIMIT = 256
"""New tokens, where a call cannot be made without a limit and the request has none."""

_TOO_LONG = re.compile(
    r"maximum (model|context) length|exceeds? .*(context window|max_(seq|input)_len|max_num_tokens|input length)"
    r"|greater than prompt_length",
    re.I,
)


def same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def taken_by(function: Callable[..., Any], fields: Mapping[str, str]) -> dict[str, str]:
    """Those of `fields` (our name to the engine's) that this release of the engine has."""
    parameters = inspect.signature(function).parameters
    return {ours: theirs for ours, theirs in fields.items() if theirs in parameters}


def translated(settings: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    return {theirs: settings[ours] for ours, theirs in fields.items() if ours in settings}


def has_images(request: Mapping[str, Any]) -> bool:
    return any(message.get("images") for message in request.get("messages", ()))


def in_batches(
    requests: Iterable[dict[str, Any]],
    generate: Callable[[list[dict[str, Any]]], list[dict[str, Any]]],
    alike: Callable[[dict[str, Any]], object] = lambda request: (request["settings"], request["extra"]),
) -> list[dict[str, Any]]:
    """Neighbours that are alike go to the engine in one call."""
    return [reply for _, batch in itertools.groupby(requests, alike) for reply in generate(list(batch))]


def refuse_if_too_long(prompt_tokens: int, new_tokens: int | None, context: int | None) -> None:
    """Most libraries would cut the reply short without a word, which looks like a fault."""
    if context and prompt_tokens + (new_tokens or 1) > context:
        raise NotImplementedError(f"the request is longer than the context of {context} tokens")


@contextlib.contextmanager
def rejections_as_refusals() -> Iterator[None]:
    """For what a server would answer with HTTP 400. The classes differ by release, and most limits have none."""
    try:
        yield
    except Exception as error:
        if type(error).__name__.endswith("ValidationError") or _TOO_LONG.search(str(error)):
            raise NotImplementedError(str(error)) from error
        raise
