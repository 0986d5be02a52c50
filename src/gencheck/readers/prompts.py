"""The user's own requests: prompts, one a line; JSON with settings; the body of an API request; or a curl command."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

from pydantic import ValidationError

from gencheck.readers.apis.openai_chat import message_of
from gencheck.readers.apis.table import api_of, read_body
from gencheck.readers.base import MAX_RECORD_CHARS, NOT_UTF8, TOO_DEEP, BadLine, Unreadable, whole_text
from gencheck.readers.curl import COMMAND, curl_commands, line_of
from gencheck.readers.field_names import SETTINGS, part_named
from gencheck.readers.json_lines import json_problem
from gencheck.readers.literals import DECODER
from gencheck.readers.text_files import lines_of, name_of
from gencheck.records.errors import GencheckError
from gencheck.records.files import describe_invalid
from gencheck.records.request import Request, Settings

MAX_PROMPTS = 10_000
MAX_NESTING = 64

_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]++|(?:#|//|```).*+)*+")
_OWN_FIELDS = ("prompt", "messages", "prompt_ids", *Settings.model_fields)
# So that a saved reply can be asked again.
_REPLY_PARTS = ("text", "echoed", "token_ids", "tokens", "finish_reason")
_IGNORED_NAMES = ("model", "name", "kind", "note", "comment")
_GROUPS = ("group", "asked")
_MISSPELT = 0.85


class _Record(NamedTuple):
    line: int
    value: Any
    path: str | None = None
    """Of its curl command."""


def read_prompts(path: str) -> list[Request]:
    name = name_of(path)
    try:
        text = whole_text(lines_of(path), MAX_RECORD_CHARS)
    except Unreadable as problem:
        raise GencheckError(f"Cannot read {name} ({problem}); split it.") from None
    requests = []
    for record in islice(_records(text.replace("\r", "\n"), path), MAX_PROMPTS + 1):
        try:
            requests.append(request_of(record.value, record.path))
        except Unreadable as problem:
            raise GencheckError(f"Cannot use line {record.line} of {name} ({problem}); correct that line.") from None
    if not requests:
        raise GencheckError(f"{name} holds no prompt; write one on each line.")
    if len(requests) > MAX_PROMPTS:
        raise GencheckError(f"{name} is over the limit of {MAX_PROMPTS:,} prompts; split it.")
    return requests


def _records(text: str, path: str) -> Iterator[_Record]:
    start = _after_comments(text, 0)
    if undecoded := re.search("[\udc80-\udcff]", text):
        yield _Record(line_of(text, undecoded.start()), BadLine(0, NOT_UTF8))
    elif re.match(r'\[?\s*+\{\s*"', text[start : start + 200]) or re.search(r"\.(nd)?jsonl?(\.gz)?$", path, re.I):
        yield from _json_values(text)
    elif COMMAND.match(text, text.rfind("\n", 0, start) + 1):
        for line, command in curl_commands(text):
            if isinstance(command, Unreadable):
                yield _Record(line, BadLine(line, str(command)))
            else:
                body = next(_json_values(command.body), _Record(line, None))
                yield _Record(line, body.value, command.path)
    else:
        among_prompts = BadLine(0, "it is a curl command, which needs a file without other prompts")
        for number, prompt in enumerate(text.split("\n"), 1):
            if prompt.strip():
                yield _Record(number, among_prompts if COMMAND.match(prompt) else {"prompt": prompt})


def _after_comments(text: str, place: int) -> int:
    return match.end() if (match := _BETWEEN_VALUES.match(text, place)) else place


def _json_values(text: str) -> Iterator[_Record]:
    """Each on one line or indented, or all in one list."""
    line, end, counted = 1, 0, 0
    while (start := _after_comments(text, end)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            is_indented = text[start:].partition("\n")[0].rstrip().endswith(("{", "[", ","))
            yield _Record(getattr(error, "lineno", line) if is_indented else line, BadLine(line, json_problem(error)))
            return
        is_a_list = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
        if is_a_list and all("role" in item for item in value):
            yield _Record(line, {"messages": value})
        else:
            yield from (_Record(line, item) for item in (value if is_a_list else [value]))


def request_of(record: Any, path: str | None = None) -> Request:
    """`path` is the route that it was sent to, if that is known."""
    if isinstance(record, BadLine):
        raise Unreadable(record.problem)
    if not isinstance(record, dict):
        raise Unreadable("each request has to be one JSON object")
    if _nesting(record) > MAX_NESTING:
        raise Unreadable(f"{TOO_DEEP}: the limit is {MAX_NESTING} levels")
    if isinstance(record.get("body"), dict) and isinstance(record.get("url"), str):  # A line of a batch file.
        record, path = record["body"], record["url"]
    api = api_of(record, path or "")
    try:
        request = read_body(record, api) if api and (path is not None or _is_a_body(record)) else _with_settings(record)
    except ValidationError as error:
        raise Unreadable(describe_invalid(error)) from None
    except Unreadable:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Unreadable("each message needs a role and a content, and each tool a name") from None
    if not request.has_prompt or (request.prompt and request.messages):
        raise Unreadable("it needs either a prompt or messages")
    return request


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level and depth <= MAX_NESTING:
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        depth, level = depth + 1, [item for items in inner for item in items]
    return depth


def _is_a_body(record: dict[str, Any]) -> bool:
    """As against gencheck's own form, a prompt with settings under any usual names, or a saved reply."""
    if any(part_named(name) in _REPLY_PARTS and not isinstance(value, dict) for name, value in record.items()):
        return False
    groups = {name for name in record if part_named(name) in _GROUPS} - {"options", "metadata", "response_format"}
    unknown = [name for name in record if not _is_own(name) and part_named(name) not in _GROUPS]
    if groups or any(get_close_matches(name.lower(), _OWN_FIELDS, 1, _MISSPELT) for name in unknown):
        return False
    if isinstance(record.get("input"), list) or "instructions" in record:
        return True
    if "messages" not in record:
        return "images" in record or (
            "model" in record and bool(unknown or record.keys() & {"input", "options", "response_format", "stream"})
        )
    is_text = all(
        turn.keys() <= {"role", "content"} and isinstance(turn["content"], str) for turn in record["messages"]
    )
    return bool(unknown or record.keys() & {"model", "response_format", "tool_choice"} or not is_text)


def _is_own(written: str) -> bool:
    name, part = written.strip().lower(), part_named(written)
    return name in (*_OWN_FIELDS, *_IGNORED_NAMES) or part in (
        *SETTINGS,
        *_OWN_FIELDS,
        *_REPLY_PARTS,
        "id",
        "custom_id",
    )


def _with_settings(record: dict[str, Any]) -> Request:
    fields = _fields(record)
    settings = {name: fields.pop(name) for name in Settings.model_fields if name in fields}
    if isinstance(settings.get("stop"), str):
        settings["stop"] = [settings["stop"]]
    if isinstance(turns := fields.get("messages"), list):
        fields["messages"] = [message_of(turn) for turn in turns]
    return Request(**fields, settings=Settings(**settings))


def _fields(record: dict[str, Any], is_outer: bool = True) -> dict[str, Any]:
    """Under gencheck's own names. A misspelt setting that was dropped would make a false pass."""
    fields = {}
    for written, value in record.items():
        name, part = written.strip().lower(), part_named(written)
        if name in (*_OWN_FIELDS, "tools", "chat_template_kwargs"):
            fields[name] = value
        elif part in SETTINGS or part in _OWN_FIELDS:
            fields[str(part)] = value
        elif part in _GROUPS and isinstance(value, dict) and is_outer:
            fields |= _fields(value, is_outer=False)
        elif not _is_own(written):
            hint = "".join(f", but {near} is" for near in get_close_matches(name, _OWN_FIELDS, n=1))
            raise Unreadable(f"{written[:40]!r} is not a setting{hint}")
    return fields
