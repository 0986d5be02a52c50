"""From one saved record, whatever format it came in, to its exchanges."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from gencheck.readers.base import READ_FROM, TOO_DEEP, BadLine, Fields, Item, UnclearLine, Unreadable
from gencheck.readers.echo import without_echo
from gencheck.readers.exports.table import export_of
from gencheck.readers.field_names import SETTINGS, bare, part_named
from gencheck.readers.parts import PROMPT_FIELD, REPLY_FIELD, Ambiguous, Parts, is_list_of, parts_of
from gencheck.readers.rollouts import rollouts_in
from gencheck.readers.saved_reply import has_failed, ids_of, reply_of
from gencheck.readers.saved_request import request_of
from gencheck.records.errors import first_line
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import describe_invalid
from gencheck.records.request import Request
from gencheck.records.secrets import also_hiding, keys_in_fields

REQUEST_ONLY = "request-only"
BY_THEIR_NAMES = Fields()

_PER_REPLY = ("text", "echoed", "token_ids", "tokens", "finish_reason", "completion_tokens")
_SHARED = (*SETTINGS, "prompt", PROMPT_FIELD, "do_sample")
_CALLS = {"tool_calls", "function_call"}
_REPLIES = ("text", "echoed", "choices", "message")
_ABSENT = object()
_NO_REPLY, _NO_RECORD = "it has no reply field", "it is not a record with named fields"


class NoReply(Unreadable):
    def __init__(self, record: Any, wanted: str | None) -> None:
        likeliest_first = sorted(record, key=lambda name: -str(record[name]).count(" "))
        names = first_line(", ".join(map(str, likeliest_first)) or "none", 80)
        what = f"named {wanted}" if wanted else "such as text, output, completion or response"
        super().__init__(f"{_NO_REPLY} {what}, only: {names}")


def read_record(record: Any, line: int, chosen: Fields = BY_THEIR_NAMES) -> list[Item]:
    """A record may hold several replies, or further records. `chosen` are the fields that the user named."""
    try:
        items = list(_read(record, line, {}, chosen))
        if any(isinstance(item, Exchange) and item.reply.error for item in items):
            with also_hiding(keys_in_fields([("record", record)])):  # An error may quote the request's own key.
                return list(_read(record, line, {}, chosen))
        return items
    except RecursionError:
        return [BadLine(line, TOO_DEEP)]
    except Ambiguous as names:
        return [UnclearLine.of(line, names.args)]


def holds_reply(record: Any) -> bool:
    return any(isinstance(item, Exchange | UnclearLine) for item in read_record(record, 0))


def _read(record: Any, line: int, outer: Parts, chosen: Fields) -> Iterator[Item]:
    if isinstance(record, Unreadable):
        yield BadLine(line, str(record))
    elif isinstance(record, list):
        is_chat = is_list_of(dict, record) and all("role" in turn for turn in record)
        for item in [{"messages": record}] if is_chat else record:
            yield from _read({"text": item} if isinstance(item, str) else item, line, outer, chosen)
    elif not isinstance(record, dict):
        yield BadLine(line, _NO_RECORD)
    else:
        try:
            yield from _read_fields(record, line, outer, chosen)
        except ValidationError as error:
            yield BadLine(line, describe_invalid(error))
        except Unreadable as error:
            yield BadLine(line, str(error))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            yield BadLine(line, f"a field has the wrong form: {first_line(error)}")


def _read_fields(record: dict[Any, Any], line: int, outer: Parts, chosen: Fields) -> list[Item]:
    if (export := export_of(record)) and not (export.takes and chosen.reply):
        items = [item for inner in export.records(record) for item in _read(inner, line, outer, chosen)]
        for exchange in (item for item in items if isinstance(item, Exchange) and export.takes):
            takes = export.takes if exchange.request.has_prompt else Fields(export.takes and export.takes.reply)
            exchange.notes |= {**export.notes, READ_FROM: takes}
        return items
    parts = outer | (_chosen_parts(record, chosen) if any(chosen) else parts_of(record))
    if all(type(parts.get(part)) in (int, float) for part in ("prompt", "text")):  # They count tokens, or seconds.
        raise NoReply(record, chosen.reply)
    may_hold_one = not chosen.reply or str(parts.get(REPLY_FIELD)).startswith(chosen.reply)
    exchanges = exchanges_of(parts) if may_hold_one else []
    if exchanges and exchanges[0].request.has_prompt:
        return [*exchanges]
    # What looks like a reply may be the status or the title of a wrapper.
    inner = _read_inner(record, line, parts, chosen, are_lists_only=bool(exchanges))
    if not exchanges or any(isinstance(item, Exchange) and item.request.has_prompt for item in inner):
        if inner:
            return inner
        if not parts.keys() & {"text", "echoed"} or not may_hold_one:
            raise NoReply(record, chosen.reply)
    return [*(exchanges or exchanges_of(parts | {"text": ""}))]


def _chosen_parts(record: dict[Any, Any], chosen: Fields) -> Parts:
    reply, prompt, logprobs = (_at(record, path) if path else _ABSENT for path in chosen)
    taken = {bare(path) for path in chosen if path}
    rest = {name: value for name, value in record.items() if bare(name) not in taken}
    if chosen.logprobs:
        if logprobs is _ABSENT:
            raise Unreadable(f"it has no field named {chosen.logprobs}")
        rest["chosen_logprobs"] = logprobs
    if prompt is not _ABSENT:
        rest = {name: value for name, value in rest.items() if part_named(name) not in ("messages", "instruction")}
        rest["chosen_prompt"] = prompt
    if chosen.reply:
        rest = {name: value for name, value in rest.items() if part_named(name) not in _REPLIES}
        rest |= {} if reply is _ABSENT else {"chosen_reply": reply}
    parts = parts_of(rest)
    for part, name, path in zip((REPLY_FIELD, PROMPT_FIELD), ("chosen_reply", "chosen_prompt"), chosen, strict=False):
        if name in rest:
            parts[part] = parts.get(part, name).replace(name, path)
    return parts


def _at(value: Any, path: str) -> Any:
    """A path has dots between its names and list indices."""
    fields = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
    by_name = {str(name).strip().lower(): item for name, item in fields.items()}
    first, dot, rest = path.lower().partition(".")
    if path.lower() in by_name or not dot:
        return by_name.get(path.lower(), _ABSENT)
    return _at(by_name.get(first), rest)


def _read_inner(record: dict[Any, Any], line: int, parts: Parts, chosen: Fields, *, are_lists_only: bool) -> list[Item]:
    """Lists of records beside the settings that they share, or records filed under their ids."""
    groups = [
        value
        for name, value in record.items()
        if is_list_of(dict, value) and part_named(name) not in ("messages", "tools", "prompt")
        if not (are_lists_only and part_named(name))
    ]
    if not are_lists_only:
        named = ((name, value) for name, value in record.items() if isinstance(value, dict))
        groups.append([{"id": name, **value} for name, value in named if part_named(name) in (None, "text")])
    shared = {part: parts[part] for part in _SHARED if part in parts} if groups else {}
    read = [items for group in groups if any(map(_is_like_a_reply, items := list(_read(group, line, shared, chosen))))]
    # Beside whole exchanges, an answer with no prompt is what a scorer took from one of them.
    has_prompts = any(isinstance(item, Exchange) and item.request.has_prompt for items in read for item in items)
    return [item for items in read if not (has_prompts and all(map(_is_a_bare_answer, items))) for item in items]


def _is_like_a_reply(item: Item) -> bool:
    """One that could not be read counts as not judged."""
    return isinstance(item, Exchange) or not item.problem.startswith((_NO_REPLY, _NO_RECORD))


def _is_a_bare_answer(item: Item) -> bool:
    is_bare = isinstance(item, Exchange) and not item.request.has_prompt
    return is_bare and bare(item.notes[READ_FROM].reply) in ("answer", "result")  # type: ignore[union-attr]


def exchanges_of(parts: Parts) -> list[Exchange]:
    """Empty if there is no reply among the parts."""
    label = parts.get("custom_id", parts.get("id", ""))
    label = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    exchanges = [exchange for sample in _samples(parts) for exchange in _exchanges(sample)]
    if not exchanges and "custom_id" in parts and (request := request_of(parts)).has_prompt:
        return [Exchange(id=label, probe=REQUEST_ONLY, request=request, reply=Reply())]
    for number, exchange in enumerate(exchanges if label else (), 1):
        exchange.id = f"{label}#{number}" if number > 1 else label
    return exchanges


def _exchanges(sample: Parts) -> list[Exchange]:
    request = request_of(sample)
    if sample.get("is_chat"):
        return _turns(request, sample)
    reply, last = reply_of(sample), request.messages[-1] if request.messages else None
    if last and last.role == "assistant" and last.in_words and last.content == reply.text:  # The chat holds its copy.
        return _turns(request, sample)
    reply.max_tokens_used = 0 if sample.get("max_tokens") == 0 and not reply.text else None
    named = Fields(sample.get(REPLY_FIELD), sample.get(PROMPT_FIELD) if request.has_prompt else None)
    notes: dict[str, Any] = {READ_FROM: named}
    if "echoed" in sample and request.prompt:
        reply.text = without_echo(request.prompt, reply.text)
    elif "echoed" in sample and not sample.keys() & {"completion_tokens", "choices"}:
        notes["echoes_prompt"] = True
    return [Exchange(id="", notes=notes, request=request, reply=reply)]


def _turns(chat: Request, parts: Parts) -> list[Exchange]:
    """Each of the assistant's turns is a reply to those before it. What else the record says is of the last."""
    turns, exchanges = chat.messages or [], []
    named = Fields(f"the assistant's turns of {parts.get(REPLY_FIELD) or parts.get(PROMPT_FIELD)}", "the turns before")
    for place, turn in enumerate(turns):
        if turn.role == "assistant" and place >= parts.get("given_turns", 0):
            reply = reply_of(parts) if place == len(turns) - 1 else Reply()
            reply.text, reply.reasoning, reply.calls = turn.content, turn.reasoning or reply.reasoning, turn.tool_calls
            reply.tool_calls, reply.error = bool(reply.calls), None if turn.in_words else reply.error
            request = chat.but(messages=turns[:place] or None)
            exchanges.append(Exchange(id="", notes={READ_FROM: named}, request=request, reply=reply))
    return exchanges


def _samples(parts: Parts) -> list[Parts]:
    """The parts of each reply that the record holds."""
    if turns := rollouts_in(parts):
        return turns
    if is_list_of(dict, choices := parts.get("choices")):
        counts = {} if len(choices) == 1 else {"completion_tokens": None}  # type: ignore[arg-type]
        return [parts | counts | {"choice": choice} for choice in parts["choices"]]
    text = parts.get("echoed", parts.get("text"))
    if isinstance(text, list) and text:
        return _listed_samples(parts, text)
    if text is not None or ids_of(parts.get("token_ids")) or has_failed(parts) or any(map(parts.get, _CALLS)):
        return [parts]
    is_chat = "messages" in parts and "custom_id" not in parts and not parts.keys() & {"text", "echoed"}
    return [parts | {"is_chat": True}] * is_chat


def _listed_samples(parts: Parts, items: list[Any]) -> list[Parts]:
    shared = {part: value for part, value in parts.items() if part not in _PER_REPLY}
    rest = {part: value for part, value in parts.items() if part not in ("text", "echoed")}
    if is_list_of(int, items):
        return [rest | {"token_ids": items}]
    if is_list_of(dict, items):
        if turns := [each for item in items for each in rollouts_in(shared | parts_of(item)) or ()]:
            return turns
        if all("type" in item for item in items) and not any("message" in item for item in items):
            if any(
                item.get("role") == "user" or item["type"].endswith("_output") for item in items
            ):  # A whole episode.
                given = request_of(rest).messages or []
                earlier = parts.get("messages") or parts.get("prompt") or []
                earlier = earlier if isinstance(earlier, list) else [{"role": "user", "content": earlier}]
                return [
                    rest | {"messages": earlier + items, "prompt": None, "is_chat": True, "given_turns": len(given)}
                ]
            return [parts]  # The blocks of one message.
        if any(item.get("role") in ("user", "system") for item in items):  # A pipeline gives back the whole chat.
            return [rest | {"messages": items, "prompt": None, "is_chat": True}]
        inner = (shared | parts_of(item) | {REPLY_FIELD: parts.get(REPLY_FIELD)} for item in items)
        return [sample for each in inner for sample in _samples(each)]
    if len(items) == 1:
        shared = rest
    columns = {"echoed" if "echoed" in parts else "text": [item if item is not None else "" for item in items]} | {
        part: parts[part]
        for part in ("prompt", "finish_reason")
        if is_list_of(str, parts.get(part)) and len(parts[part]) == len(items)
    }
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [sample for row in rows for sample in _samples(shared | row)]
