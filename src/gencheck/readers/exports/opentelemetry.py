"""OpenTelemetry's spans and log records, in the GenAI conventions old and new, and in OpenInference's."""

from collections.abc import Iterator
from typing import Any

from gencheck.readers.base import Fields, Unreadable
from gencheck.readers.exports.base import Export, Record, parsed
from gencheck.readers.exports.tracers import traced_prompt, traced_reply
from gencheck.readers.parts import is_list_of

_LEVELS = ("resourceSpans", "scopeSpans", "spans", "resourceLogs", "scopeLogs", "logRecords")
_IDS = ("spanId", "spanID", "span_id", "context", "context.span_id", "timeUnixNano", "gen_ai.output.messages")
_GENERATES_TEXT = ("chat", "text_completion", "generate_content")
_INPUTS = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages", "llm.prompts")
_OUTPUTS = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
_NO_CONTENT = Unreadable("its span holds no text; set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")


def _decoded(value: Any) -> Any:
    """OTLP wraps each value in its type."""
    if isinstance(value, list):
        is_mapping = is_list_of(dict, value) and all(item.keys() >= {"key", "value"} for item in value)
        return {item["key"]: _decoded(item["value"]) for item in value} if is_mapping else list(map(_decoded, value))
    if isinstance(value, dict) and len(value) == 1 and (kind := next(iter(value))).endswith("Value"):
        return _decoded(value[kind].get("values", [])) if isinstance(value[kind], dict) else value[kind]
    return value


def _attributes(span: Record) -> Record:
    """A table has a column for each."""
    columns = {str(name).removeprefix("attributes."): value for name, value in span.items() if "." in str(name)}
    return {**columns, **(_decoded(parsed(span.get("attributes") or span.get("tags"))) or {})}


def _under(attributes: Record, prefix: str) -> Any:
    """The value that was flattened into names such as `prefix.0.content`."""
    if attributes.get(prefix) is not None:
        return attributes[prefix]
    inner = {
        name.removeprefix(f"{prefix}."): value for name, value in attributes.items() if name.startswith(f"{prefix}.")
    }
    names = list(dict.fromkeys(name.partition(".")[0] for name, value in inner.items() if value is not None))
    if names and all(name.isdecimal() for name in names):
        return [_under(inner, name) for name in sorted(names, key=int)]
    return {name: _under(inner, name) for name in names} or None


def _turns(value: Any, role: str) -> list[Record]:
    turns = value if is_list_of(dict, value := parsed(value) if '"role"' in str(value) else value) else None
    texts = value if is_list_of(str, value) else [value]
    return [_turn(turn, role) for turn in turns or [{"content": text} for text in texts]]


def _turn(turn: Record, role: str) -> Record:
    """As in OpenAI's chat API."""
    turn = {"role": role, "content": ""} | turn | (parsed(turn.get("message")) or {})
    turn = {str(name).removeprefix("message."): value for name, value in turn.items()}
    parts = turn.get("parts") or []
    of_kind = {
        kind: [part for part in parts if part.get("type") == kind] for kind in ("text", "reasoning", "tool_call")
    }
    texts = {kind: "".join(part.get("content") or "" for part in of_kind[kind]) for kind in ("text", "reasoning")}
    calls = [call.get("tool_call", call) for call in parsed(turn.get("tool_calls")) or of_kind["tool_call"]]
    others = [part for part in parts if part.get("type") not in of_kind]
    in_order = [
        part if part in others else {"text": part.get("content")} for part in parts if part in others + of_kind["text"]
    ]
    blocks = [block.get("message_content", block) for block in turn.get("contents") or ()]
    content = texts["text"] or turn["content"] or blocks or ""
    return {
        "role": turn["role"],
        "content": in_order if others else content,
        "reasoning": texts["reasoning"] or turn.get("reasoning"),
        "tool_calls": calls,
        "finish_reason": turn.get("finish_reason"),
    }


def _of_events(span: Record) -> Record:
    """The attributes that older conventions put in events. A log record is one event."""
    attributes: Record = {}
    for event in span.get("events") or ([span] if "body" in span else ()):
        fields = _attributes(event) | (body if isinstance(body := parsed(_decoded(event.get("body"))), dict) else {})
        name = event.get("eventName") or event.get("event_name") or fields.get("event.name") or event.get("name") or ""
        if name == "gen_ai.choice":
            attributes.setdefault("gen_ai.completion", []).append(fields)
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            attributes.setdefault("gen_ai.prompt", []).append({"role": name.split(".")[1]} | fields)
        else:
            attributes |= fields
    return attributes


def _records(span: Record) -> Iterator[Any]:
    attributes = _of_events(span) | _attributes(span)
    operation = attributes.get("gen_ai.operation.name")
    if operation not in (None, *_GENERATES_TEXT):
        return
    asked, answered = (
        next(filter(None, (_under(attributes, n) for n in names)), None) for names in (_INPUTS, _OUTPUTS)
    )
    settings = _under(attributes, "gen_ai.request") or parsed(attributes.get("llm.invocation_parameters")) or {}
    system = parsed(attributes.get("gen_ai.system_instructions"))
    record = {
        "id": span.get("spanId") or span.get("span_id"),
        "settings": settings,
        "system": [{"text": part.get("content")} for part in system] if is_list_of(dict, system) else system,
        "tools": attributes.get("gen_ai.tool.definitions") or _under(attributes, "llm.request.functions"),
        "messages": asked and _turns(asked, "user"),
    }
    status = span.get("status") if isinstance(span.get("status"), dict) else {}
    if answered:
        reasons = parsed(attributes.get("gen_ai.response.finish_reasons"))
        reason = reasons[0] if is_list_of(str, reasons) and len(reasons) == 1 else None
        turns = _turns(answered, "assistant")
        yield record | {"choices": [{"message": t, "finish_reason": t["finish_reason"] or reason} for t in turns]}
    elif attributes.get("langfuse.observation.type") == "generation" and "langfuse.observation.output" in attributes:
        reply = traced_reply(attributes["langfuse.observation.output"])
        yield record | traced_prompt(attributes.get("langfuse.observation.input")) | {"completion": reply}
    elif (operation or settings) and (kind := attributes.get("error.type")):
        yield record | {"error": f"{kind} {status.get('message') or status.get('description') or ''}"}  # type: ignore[union-attr]
    elif operation or (settings and attributes.get("llm.request.type") != "embedding"):
        yield _NO_CONTENT


def _is_span(record: Record) -> bool:
    has_flat_attributes = any(str(name).startswith(("attributes", "gen_ai.")) for name in record)
    return has_flat_attributes or bool(record.keys() & {"startTimeUnixNano", "operationName"})


def _levels(record: Record) -> list[Any]:
    return [item for name in _LEVELS if is_list_of(dict, record.get(name)) for item in record[name]]


OTLP = Export(_LEVELS, _levels, _levels)
SPAN = Export(_IDS, _is_span, _records, Fields("each model span's output messages", "its input messages"))
