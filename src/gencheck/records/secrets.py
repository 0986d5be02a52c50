"""Keeps API keys out of files, reports and logs.

A key is learnt from the environment, a command or a URL, and is then hidden wherever it shows: an engine may echo it.
"""

import json
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit

HIDDEN = "[hidden]"

_MODEL_TOKEN = r"(?:eos|bos|eot|pad|unk|sep|cls|mask|end|stop|start|special|per|first|last)[-_]token"
_KEY_NAME = rf"(?![\w.-]*{_MODEL_TOKEN}\b)(?:[\w.-]*[-_.]|api|access)?(?:keys?|token|secret|password|passwd|auth|hft)"
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"'&;|<>()\[\]{}]+)"""
_TYPED_KEYS = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"""(?<![\w.-]){_KEY_NAME}["']?\s*[=:]\s*\[?((?!bearer\b){_VALUE}(?:,\s*{_VALUE}(?![\w\s]*[=:]))*)""",
        # vLLM takes several keys after one flag.
        rf"""(?<![\w.-])(?=-){_KEY_NAME}\s+((?!-){_VALUE}(?:[ \t]+(?![\d.]+(?:\s|$))\w[\w+=-]*(?![^\s"']))*)""",
        rf"(?:\bbearer|authorization\W+(?!bearer)\w+)\s+({_VALUE})",
        r"\b((?:sk|gh[pousr]|hf|gsk|nvapi|xai)[-_](?=[\w-]*\d)[\w-]{20,})",
    )
]
_URL_CREDENTIALS = re.compile(r"://([^/\s]+)@")
_BEFORE_A_KEY = r"(?i:keys?|token|secret|passw(?:or)?d|auth|hft|bearer|basic)\W{1,5}|://(?:[^/\s:@]*:)?"
_SHORTEST_KEY, _LONGEST_WORD, _LONGEST_NAME = 8, 15, 64
_SEARCHED_CHARACTERS = 2000
_NO_KEYS_IN = ("messages", "input", "prompt_cache_key")
_TOKEN = re.compile(r"[^\s;,=\"]{8,}")
_OPENAIS_VARIABLE, _OPENAIS_ORIGIN = "OPENAI_API_KEY", re.compile(r"https://(\w+\.)?api\.openai\.com:443")

_learnt: set[str] = set()
_for_now: ContextVar[frozenset[str]] = ContextVar("keys", default=frozenset())


@dataclass(frozen=True)
class ApiKey:
    """Where the key for one server comes from, and the headers that go with it."""

    variables: tuple[str, ...] = ("GENCHECK_API_KEY",)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def for_second_server(self, variable: str, target: object, first: object) -> "ApiKey":
        """The first server's key and headers go nowhere else. `first` is None if there is no other server."""
        is_only_server = first is None or _origin(first) == _origin(target)
        return ApiKey((variable, *self.variables), self.headers) if is_only_server else ApiKey((variable,))

    def value_for(self, url: str) -> str | None:
        origin = _origin(url)
        is_openais = _OPENAIS_ORIGIN.fullmatch(origin) or origin == _origin(os.environ.get("OPENAI_BASE_URL"))
        names = (*self.variables, *[_OPENAIS_VARIABLE] * bool(is_openais))
        return next((key for name in names if (key := os.environ.get(name, "").strip())), None)

    def advice_for(self, url: str) -> str:
        """The next step when that server wants another key."""
        is_withheld = os.environ.get(_OPENAIS_VARIABLE) and not self.value_for(url)
        why = f", since {_OPENAIS_VARIABLE} goes only to OpenAI or to OPENAI_BASE_URL" if is_withheld else ""
        return f"put the right one in {self.variables[0]} or a --header{why}"


def _origin(target: object) -> str:
    if match := re.search(r"https?://[^/?#\s]+", str(target), re.I):
        with suppress(ValueError):
            parts = urlsplit(match[0])
            return f"{parts.scheme}://{parts.hostname}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
    return str(target)


def learn_keys(*typed: object) -> None:
    """From commands, targets and engine options, and from the environment, which a launched server inherits."""
    keys = [value.strip() for name, value in os.environ.items() if re.fullmatch(_KEY_NAME, name, re.I)]
    learn_values(*keys, *(key for text in typed if isinstance(text, str) for key in _keys_in(text)))


def learn_values(*keys: str) -> None:
    _learnt.update(_forms_of(keys))


@contextmanager
def also_hiding(keys: Iterable[str]) -> Iterator[None]:
    """For the keys of a relay's clients, which are too many to keep."""
    token = _for_now.set(_for_now.get() | _forms_of(keys))
    try:
        yield
    finally:
        _for_now.reset(token)


def _forms_of(keys: Iterable[str]) -> frozenset[str]:
    forms = (
        form for key in keys for form in (key, unquote(key), quote(key, "", errors="replace"), json.dumps(key)[1:-1])
    )
    return frozenset(form for form in forms if form.strip() and form not in HIDDEN)


def keys_in_a_value(value: str) -> list[str]:
    """An error may quote only the token of "Scheme TOKEN", one cookie, or the password of basic authentication."""
    keys = [value.strip(), *_TOKEN.findall(value), *re.findall(r"(?i)\Abearer\s+(\S+)", value)]
    if value.lower().startswith("basic "):
        with suppress(ValueError):
            keys.append(b64decode(value[6:]).decode().partition(":")[2])
    return keys


def keys_in_fields(fields: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Of headers, a query or a body, at any depth."""
    pending = list(fields)
    while pending:
        name, value = pending.pop()
        if name in _NO_KEYS_IN:
            continue
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, item) for item in value)
        elif isinstance(value, str) and _is_named_like_a_key(str(name)[-_LONGEST_NAME:]):
            yield from keys_in_a_value(value)
        elif isinstance(value, str) and value.startswith(("http://", "https://")):
            yield from keys_quoted_in(value)


def keys_quoted_in(text: str) -> list[str]:
    """In someone else's text, where a word after `token:` is most likely a word."""
    return [key for key in _keys_in(text[:_SEARCHED_CHARACTERS]) if not _is_ordinary(key)]


@lru_cache(maxsize=1024)
def _is_named_like_a_key(name: str) -> bool:
    return bool(
        re.fullmatch(
            f"{_KEY_NAME}|.*(?:authorization|cookie|credentials)", re.sub("(?<=[a-z])(?=[A-Z])", "_", name), re.I
        )
    )


def _keys_in(text: str) -> Iterator[str]:
    for values in (match[1] for pattern in _TYPED_KEYS for match in pattern.finditer(text)):
        for value in re.findall(_VALUE, values):
            yield from (key.strip() for key in value.strip("\"'").split(",") if not key.startswith("$"))
    for credentials in _URL_CREDENTIALS.findall(text):
        user, _, password = credentials.partition(":")
        yield password or user
        yield b64encode(unquote(f"{user}:{password}").encode("utf-8", "replace")).decode()


def _is_ordinary(key: str) -> bool:
    """A placeholder such as EMPTY or `anything`, which a prompt or a reply may well hold."""
    is_word = key.isalpha() and (key.islower() or key.isupper() or key.istitle())
    return len(key) < _SHORTEST_KEY or (is_word and len(key) <= _LONGEST_WORD)


@lru_cache(maxsize=64)
def _hider(keys: frozenset[str], words_too: bool) -> Callable[[str], str]:
    ordinary = [key for key in keys if _is_ordinary(key) and not (words_too and len(key) >= _SHORTEST_KEY)]
    anywhere = sorted(keys - set(ordinary), key=len, reverse=True)
    word = rf"(?<!\w)(?:{'|'.join(map(re.escape, sorted(ordinary, key=len, reverse=True)))})(?!\w)"
    either = rf"(?:{word}|{re.escape(HIDDEN)})"
    as_a_key = rf"({_BEFORE_A_KEY})({either}(?:[\s,'\"]{{1,4}}{either})*)"

    def hide(text: str) -> str:
        for key in anywhere:
            text = text.replace(key, HIDDEN)
        if any(key in text for key in ordinary):
            return re.sub(as_a_key, lambda match: match[1] + re.sub(word, HIDDEN, match[2]), text)
        return text

    return hide


def without_keys(text: str, *, words_too: bool = False) -> str:
    """A key that is an ordinary word is hidden only where it stands as a key, unless `words_too`."""
    return _hider(_for_now.get() | _learnt, words_too)(text)


def without_keys_within(value: Any) -> Any:
    """The same for every string in plain data."""
    if not (keys := _for_now.get() | _learnt):
        return value
    hide = _hider(keys, False)

    def is_a_key(name: object, value: object) -> bool:
        return isinstance(value, str) and value in keys and _is_named_like_a_key(str(name)[-_LONGEST_NAME:])

    def walk(item: Any) -> Any:
        if isinstance(item, dict):
            return {walk(name): HIDDEN if is_a_key(name, inner) else walk(inner) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(walk, item))
        return hide(item) if isinstance(item, str) else item

    return walk(value)
