"""From one saved record, whatever format it came in, to its exchanges."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ValidationError

from gencheck.readers.apis.openai_calls import call_of
from gencheck.readers.apis.openai_chat import message_of
from gencheck.readers.base import TOO_DEEP, BadLine, Unreadable
from gencheck.readers.echo import without_bos, without_echo
from gencheck.readers.field_names import SETTINGS, part_named, parts_of
from gencheck.readers.openai_reply import content_text, finish_reason, read_openai_reply
from gencheck.records.errors import first_line
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import describe_invalid
from gencheck.records.message import Message
from gencheck.records.request import Request, Settings

REQUEST_ONLY = "request-only"

_ROLES = {"human": "user", "gpt": "assistant"}
_PER_REPLY = ("text", "echoed", "token_ids", "tokens", "finish_reason", "completion_tokens")

Parts = dict[str, Any]


class NoReply(Unreadable):
    def __init__(self, record: Any) -> None:
        names = first_line(", ".join(map(str, record)) or "none", 80)
        super().__init__(f"it has no reply field such as text, output, completion or response, only: {names}")


def read_record(record: Any, line: int) -> list[Exchange | BadLine]:
    """A record may hold several replies, or further records."""
    try:
        return list(_read(record, line, {}))
    except RecursionError:
        return [BadLine(line, TOO_DEEP)]


def _read(record: Any, line: int, outer: Parts) -> Iterator[Exchange | BadLine]:
    if isinstance(record, list):
        for item in record:
            yield from _read({"text": item} if isinstance(item, str) else item, line, outer)
    elif not isinstance(record, dict):
        yield BadLine(line, "it is not a record with named fields")
    else:
        parts = outer | parts_of(record)
        try:
            yield from exchanges_of(parts) or _read_inner(record, line, parts)
        except ValidationError as error:
            yield BadLine(line, describe_invalid(error))
        except Unreadable as error:
            yield BadLine(line, str(error))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            yield BadLine(line, f"a field has the wrong form: {first_line(error)}")


def _read_inner(record: dict[Any, Any], line: int, parts: Parts) -> list[Exchange | BadLine]:
    """A list of records beside the settings that they share, or records filed under their ids."""
    shared = {part: value for part, value in parts.items() if part in SETTINGS or part in ("prompt", "do_sample")}
    lists = [value for value in record.values() if _is_list_of(dict, value) and value is not parts.get("messages")]
    if all(isinstance(value, dict) for value in record.values()):
        lists.append([{"id": name, **value} for name, value in record.items()])
    for records in lists:
        items = list(_read(records, line, shared))
        if any(isinstance(item, Exchange) for item in items):
            return items
    if any(value is None and part_named(name) in ("text", "echoed") for name, value in record.items()):
        return list(exchanges_of(parts | {"text": ""}))
    raise NoReply(record)


def exchanges_of(parts: Parts) -> list[Exchange]:
    """Empty if there is no reply among the parts."""
    label = parts.get("custom_id", parts.get("id", ""))
    label = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    samples = _samples(parts)
    if not samples and "custom_id" in parts and (request := request_of(parts)).has_prompt:
        return [Exchange(id=label, probe=REQUEST_ONLY, request=request, reply=Reply())]
    exchanges = []
    for number, sample in enumerate(samples, 1):
        request, reply, notes = request_of(sample), _reply(sample), {}
        if "echoed" in sample and request.prompt:
            reply.text = without_echo(request.prompt, reply.text)
        elif "echoed" in sample and not sample.keys() & {"completion_tokens", "choices"}:
            notes["echoes_prompt"] = True
        name = f"{label}#{number}" if label and number > 1 else label
        exchanges.append(Exchange(id=name, notes=notes, request=request, reply=reply))
    return exchanges


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _samples(parts: Parts) -> list[Parts]:
    """The parts of each reply that the record holds."""
    text = parts.get("echoed", parts.get("text"))
    if _is_list_of(dict, choices := parts.get("choices")) and not (text and isinstance(text, str)):
        counts = {} if len(choices) == 1 else {"completion_tokens": None}  # type: ignore[arg-type]
        return [parts | counts | {"choice": choice} for choice in parts["choices"]]
    if isinstance(text, list) and text:
        return _listed_samples(parts, text)
    if text is not None or _ids(parts.get("token_ids")) or _failure(parts):
        return [parts]
    turns = _messages(parts.get("messages"))
    if turns and turns[-1].role == "assistant" and "custom_id" not in parts:
        last = {"text": turns[-1].content, "tool_calls": parts["messages"][-1].get("tool_calls")}
        return [parts | last | {"messages": parts["messages"][:-1], "reasoning": turns[-1].reasoning}]
    return []


def _listed_samples(parts: Parts, items: list[Any]) -> list[Parts]:
    shared = {part: value for part, value in parts.items() if part not in _PER_REPLY}
    rest = {part: value for part, value in parts.items() if part not in ("text", "echoed")}
    if _is_list_of(int, items):
        return [rest | {"token_ids": items}]
    if _is_list_of(dict, items):
        if all("type" in item for item in items):  # The blocks of one message, as in OpenAI's Responses API.
            blocks = [item for item in items if item["type"] not in ("reasoning", "thinking")]
            return [rest | {"text": "".join(content_text(item.get("content") or item.get("text")) for item in blocks)}]
        if all("role" in item for item in items):  # A pipeline gives back the whole chat.
            return _samples(rest | {"messages": items, "prompt": None})
        return [sample for item in items for sample in _samples(shared | parts_of(item))]
    if len(items) == 1:
        shared = rest
    columns = {"echoed" if "echoed" in parts else "text": items} | {
        part: parts[part]
        for part in ("prompt", "finish_reason")
        if _is_list_of(str, parts.get(part)) and len(parts[part]) == len(items)
    }
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [sample for row in rows for sample in _samples(shared | row)]


def _failure(parts: Parts) -> str | None:
    error, status = parts.get("error"), parts.get("status_code")
    if isinstance(error, dict):
        error = error.get("message") or error
    if isinstance(status, int) and status >= 400:
        return f"HTTP {status}" + (f": {first_line(error)}" if error else "")
    return first_line(error) if error else None


def _reply(parts: Parts) -> Reply:
    prompt_tokens = _count(parts.get("prompt_tokens", parts.get("tokens_evaluated")))
    completion_tokens = _count(parts.get("completion_tokens"))
    if "choice" in parts:
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        body = {"choices": [parts["choice"] | {"index": 0}], "prompt_token_ids": _ids(parts.get("prompt_ids"))}
        return read_openai_reply([body | {"usage": usage}])
    text, reason = parts.get("echoed", parts.get("text")), parts.get("finish_reason")
    if isinstance(reason, dict):
        reason = reason.get("type")
    calls = parts.get("tool_calls")
    reply = Reply(
        text=str(text) if isinstance(text, int | float) else text or "",
        token_ids=_ids(parts.get("token_ids")) or _ids_among_tokens(parts.get("tokens")),
        finish_reason=finish_reason(reason) if isinstance(reason, str) else None,
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        reasoning=parts.get("reasoning") or None,
        tool_calls=bool(calls),
        calls=[call_of(entry) for entry in calls or ()] if _is_list_of(dict, calls) else None,
        error=None if text else _failure(parts),
    )
    reply.refused = (reply.error_status or 0) // 100 == 4
    return reply


def _count(value: Any) -> int | None:
    digits = "" if value is None else str(value).removesuffix(".0")
    return int(digits) if digits.isdecimal() else None


def _ids(value: Any) -> list[int] | None:
    """A data frame turns whole numbers into 9.0, and some exports into "9"."""
    if not isinstance(value, list):
        return None
    ids = value if _is_list_of(int, value) else [_count(item) for item in value]
    return ids if _is_list_of(int, ids) else None  # type: ignore[return-value]


def _ids_among_tokens(value: Any) -> list[int] | None:
    """`tokens` may just as well be a count, or the tokens' texts."""
    if _is_list_of(dict, value):
        value = [token.get("id") for token in value]
    return value if _is_list_of(int, value) else None


def _messages(value: Any) -> list[Message] | None:
    if not _is_list_of(dict, value):
        return None
    return [_message({str(name).lower(): field for name, field in turn.items()}) for turn in value]


def _message(turn: dict[str, Any]) -> Message:
    role = (turn.get("role") or turn.get("from") or "").strip().lower()
    content = content_text(turn.get("content", turn.get("value")), "\n")
    return message_of(turn | {"role": _ROLES.get(role, role), "content": content, "images": None})


def _omitted(parts: Parts, request: Request) -> Literal["image", "tools"] | None:
    """What the model saw and gencheck cannot give the reference."""
    turns = parts.get("messages") or parts.get("prompt")
    turns = turns if request.messages and isinstance(turns, list) and _is_list_of(dict, turns) else []
    blocks = [block for turn in turns if isinstance(turn.get("content"), list) for block in turn["content"]]
    kinds = [str(block.get("type")) for block in blocks if isinstance(block, dict) and "text" not in block]
    if any("tool" in kind for kind in kinds) or (
        not request.tools and (parts.get("tools") or "tools" in request.features)
    ):
        return "tools"
    return "image" if kinds or parts.get("images") or any(turn.get("images") for turn in turns) else None


def request_of(parts: Parts) -> Request:
    prompt, ids = parts.get("prompt"), _ids(parts.get("prompt_ids"))
    messages = _messages(parts.get("messages", prompt))
    if isinstance(prompt, list):
        ids = ids or _ids_among_tokens(prompt)
        prompt = prompt[0] if len(prompt) == 1 and isinstance(prompt[0], str) else None
    elif isinstance(prompt, int | float):
        prompt = str(prompt)
    if "instruction" in parts:
        prompt = "\n\n".join(filter(None, (parts["instruction"], prompt)))
    if prompt and "tokens_evaluated" in parts:  # llama-server gives the prompt back from its ids.
        prompt = without_bos(prompt)
    if prompt and not messages and parts.get("system") and isinstance(parts["system"], str):
        messages = [Message(role="system", content=parts["system"]), Message(role="user", content=prompt)]
    request = Request(prompt=None if messages else prompt, messages=messages, prompt_ids=ids, settings=_settings(parts))
    if messages and _is_list_of(dict, tools := parts.get("tools")) and all("function" in tool for tool in tools or ()):
        request.tools = tools
    if messages and isinstance(arguments := parts.get("chat_template_kwargs"), dict):
        request.chat_template_kwargs = arguments or None
    request.omitted = _omitted(parts, request)
    return request


def _settings(parts: Parts) -> Settings:
    """A value that is no setting, such as -1 for no limit, stays unknown."""
    given = {name: parts[name] for name in SETTINGS.keys() & parts.keys()}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if "do_sample" in parts and str(parts["do_sample"]).lower() in ("false", "0", "no"):
        given["temperature"] = 0
    with contextlib.suppress(ValidationError):
        return Settings(**given)
    return Settings(**{name: value for name, value in given.items() if _is_valid(name, value)})


def _is_valid(name: str, value: Any) -> bool:
    try:
        Settings(**{name: value})
    except ValidationError:
        return False
    return True


def holds_reply(record: Any) -> bool:
    return any(isinstance(item, Exchange) for item in read_record(record, 0))
