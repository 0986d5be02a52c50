"""A run file holds each image once, in a table, however many requests, bodies and findings show it."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from gencheck.records.image import BASE64, base64_in

_TABLE = "images"


def _with_strings(value: Any, changed: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_strings(item, changed) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, changed) for item in value]
    return changed(value) if isinstance(value, str) else value


def _swapped(fields: Any, table: Mapping[str, str]) -> Any:
    """An image stands in a data URL, or bare, as in the bodies of Ollama and Anthropic."""

    def swap(text: str) -> str:
        start, separator, end = text.rpartition(BASE64)
        return start + separator + table[end] if end in table else text

    return _with_strings(fields, swap)


def with_image_table(fields: dict[str, Any]) -> dict[str, Any]:
    """Each image is replaced by its id in the table."""
    ids: dict[str, str] = {}

    def note(text: str) -> str:
        if (content := base64_in(text)) and content not in ids:
            ids[content] = f"sha256:{hashlib.sha256(ascii(content).encode()).hexdigest()}"
        return text

    _with_strings(fields, note)
    return _swapped(fields, ids) | {_TABLE: [{"id": name, "base64": content} for content, name in ids.items()]}


def without_image_table(fields: Any) -> Any:
    if not isinstance(fields, dict) or not isinstance(entries := fields.get(_TABLE), list):
        return fields
    table = {str(entry.get("id")): str(entry.get("base64")) for entry in entries if isinstance(entry, dict)}
    return _swapped({name: value for name, value in fields.items() if name != _TABLE}, table)
