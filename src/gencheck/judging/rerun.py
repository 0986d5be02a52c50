"""A command as its user would type it again, so that a report can print it with an option changed."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import Any

_LONGEST_SHOWN = 300


@dataclass(frozen=True)
class Rerun:
    words: tuple[object, ...] = ()
    """The subcommand and its arguments."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """As the keywords of the Python functions."""

    def but(self, **options: Any) -> "Rerun":
        return replace(self, options={**self.options, **options})

    def __str__(self) -> str:
        words = [_word(word, "TARGET") for word in self.words if word is not None]
        flags = [word for name, value in self.options.items() for word in _flag(name, value)]
        return shlex.join(["gencheck", *words, *flags])


def _word(value: object, placeholder: str) -> str:
    """An object, or a text that one line cannot show, is left for the user to fill in."""
    text = fspath(value) if isinstance(value, PathLike) else str(value) if isinstance(value, str | int | float) else ""
    is_command = placeholder in ("TARGET", "LAUNCH", "PREPARE")
    return text if text and text.isprintable() and (is_command or len(text) <= _LONGEST_SHOWN) else placeholder


def _flag(name: str, value: Any) -> Iterator[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from ("-o", f"{key}={item if isinstance(item, str) else json.dumps(item, default=str)}")
    elif isinstance(value, list | tuple):
        yield from (word for item in value for word in (flag, _word(item, name.upper())))
    elif value is True:
        yield flag
    elif value is not None and value is not False:
        yield from (flag, _word(value, name.upper()))
