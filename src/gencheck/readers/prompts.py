"""The user's own prompts: one a line, or JSONL with settings for each."""

import re
from difflib import get_close_matches
from itertools import islice
from typing import Any

from pydantic import ValidationError

from gencheck.readers.base import MAX_RECORD_CHARS, NOT_UTF8, BadLine, Unreadable, undecoded_bytes, whole_text
from gencheck.readers.field_names import SETTINGS, part_named
from gencheck.readers.json_lines import json_values
from gencheck.readers.openai_reply import content_text, omitted_from
from gencheck.readers.text_files import lines_of, name_of
from gencheck.records.errors import GencheckError
from gencheck.records.files import describe_invalid
from gencheck.records.request import Request, Settings

MAX_PROMPTS = 10_000

_JSON = re.compile(r'\s*+(?:(?:#|//).*\n\s*+)*+\[?\s*+\{\s*"')
_OWN_FIELDS = ("prompt", "messages", "prompt_ids", *Settings.model_fields)
# So that a saved reply, or the body of an API request, can be asked again as it is.
_IGNORED_PARTS = ("id", "custom_id", "text", "echoed", "token_ids", "tokens", "finish_reason")
_IGNORED_NAMES = ("model", "name", "kind", "note", "comment")
_CANNOT_SEND = {
    "tools": "gencheck cannot send tools or tool calls",
    "image": "gencheck cannot send images, audio or files",
}
_CURL = re.compile(r"\s*(\$ )?curl\s+(-|['\"]?(https?://|localhost|\d))")


def read_prompts(path: str) -> list[Request]:
    name = name_of(path)
    try:
        text = whole_text(lines_of(path), MAX_RECORD_CHARS)
    except Unreadable as problem:
        raise GencheckError(f"Cannot read {name} ({problem}); split it.") from None
    lines = re.split("[\r\n]", text)
    if _JSON.match(text) or path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        records = json_values(lines)
    else:
        records = ((number, _text_record(number, line)) for number, line in enumerate(lines, 1) if line.strip())
    requests = []
    for number, record in islice(records, MAX_PROMPTS + 1):
        try:
            requests.append(_request(record))
        except Unreadable as problem:
            raise GencheckError(f"Cannot use line {number} of {name} ({problem}); correct that line.") from None
    if not requests:
        raise GencheckError(f"{name} holds no prompt; write one on each line.")
    if len(requests) > MAX_PROMPTS:
        raise GencheckError(f"{name} is over the limit of {MAX_PROMPTS:,} prompts; split it.")
    return requests


def _text_record(number: int, line: str) -> dict[str, str] | BadLine:
    if _CURL.match(line):
        return BadLine(number, "it is a curl command, where its JSON body is needed")
    return BadLine(number, NOT_UTF8) if undecoded_bytes(line) else {"prompt": line}


def _request(record: Any) -> Request:
    if isinstance(record, BadLine):
        raise Unreadable(record.problem)
    if not isinstance(record, dict):
        raise Unreadable("each line has to be one JSON object")
    fields = _fields(record)
    settings = {name: fields.pop(name) for name in Settings.model_fields if name in fields}
    if isinstance(settings.get("stop"), str):
        settings["stop"] = [settings["stop"]]
    try:
        if isinstance(turns := fields.get("messages"), list):
            if omitted := omitted_from(turns):
                raise Unreadable(_CANNOT_SEND[omitted])
            fields["messages"] = [turn | {"content": content_text(turn["content"], "\n")} for turn in turns]
        request = Request(**fields, settings=Settings(**settings))
    except ValidationError as error:
        raise Unreadable(describe_invalid(error)) from None
    except (AttributeError, KeyError, TypeError):
        raise Unreadable("each message needs a role and a content") from None
    if not request.has_prompt or (request.prompt and request.messages):
        raise Unreadable("it needs either a prompt or messages")
    return request


def _fields(record: dict[str, Any], is_outer: bool = True) -> dict[str, Any]:
    """Under gencheck's own names. A misspelt setting that was dropped would make a false pass."""
    fields = {}
    for written, value in record.items():
        name, part = written.strip().lower(), part_named(written)
        if name in _OWN_FIELDS or part in SETTINGS or part in _OWN_FIELDS:
            fields[name if name in _OWN_FIELDS else str(part)] = value
        elif part in ("group", "asked") and isinstance(value, dict) and is_outer:
            fields |= _fields(value, is_outer=False)
        elif part in ("tools", "images"):
            raise Unreadable(_CANNOT_SEND["tools" if part == "tools" else "image"])
        elif part not in _IGNORED_PARTS and name not in _IGNORED_NAMES:
            hint = "".join(f", but {near} is" for near in get_close_matches(name, _OWN_FIELDS, n=1))
            raise Unreadable(f"{written[:40]!r} is not a setting{hint}")
    return fields
