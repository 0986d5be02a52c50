"""Langfuse's observations, LiteLLM's logs, and the lines of Anthropic's batches that hold no message."""

import json
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from gencheck.readers.base import Fields
from gencheck.readers.exports.base import NOT_RECORDED, Export, Record, parsed
from gencheck.readers.parts import is_list_of

_GENERATES_TEXT = re.compile("completion|responses|messages|generate_content")
_OF_AN_API = {"role", "choices", "tool_calls", "completion", "output", "generations"}


def traced_reply(output: Any) -> Any:
    """An application traces the text, the API's object, or the JSON that it parsed from the text."""
    value = parsed(output)
    first = value[0] if is_list_of(dict, value) else value
    if isinstance(first, dict) and (first.keys() & _OF_AN_API or (first is not value and "type" in first)):
        return value
    return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)


def traced_prompt(given: Any) -> Record:
    value = parsed(given)
    if isinstance(value, dict):
        return {"request": value}
    # Langfuse's LangChain callback lists the tools among the messages.
    if is_list_of(dict, value) and any(turn.get("role") == "tool" and "function" in str(turn) for turn in value[-1:]):
        return {"prompt": [turn for turn in value if not isinstance(turn.get("content"), dict)], "tools": True}
    return {"prompt": value if is_list_of(dict, value) else given}


def _is_observation(record: Record) -> bool:
    return "output" in record and str(record.get("type")).isupper()


def _generation(record: Record) -> Iterator[Any]:
    """Spans, events and the trace itself hold what the application made."""
    if record["type"] != "GENERATION":
        return
    settings = parsed(record.get("modelParameters") or record.get("model_parameters"))
    asked = {"id": record.get("id"), "settings": settings or {}} | traced_prompt(record.get("input"))
    if record.get("level") == "ERROR":
        yield asked | {"error": record.get("statusMessage") or record.get("status_message") or "it failed"}
    else:
        yield NOT_RECORDED if record["output"] is None else asked | {"completion": traced_reply(record["output"])}


def _logged_call(record: Record) -> Iterator[Any]:
    if record["call_type"] and not _GENERATES_TEXT.search(record["call_type"]):
        return
    request = parsed(record.get("proxy_server_request")) or {}
    asked = {"id": record.get("id") or record.get("request_id"), "request": request.get("body", request)}
    asked |= {"prompt": parsed(record.get("messages")) or None, "settings": record.get("model_parameters") or {}}
    reply = parsed(record.get("response"))
    if record.get("status") == "failure":
        error = record.get("error_information") or (parsed(record.get("metadata")) or {}).get("error_information") or {}
        message = record.get("error_str") or error.get("error_message") or "it failed"
        yield asked | {"error": f"{error.get('error_class') or ''} {message}", "status_code": error.get("error_code")}
    elif reply in (None, {}) or "redacted-by-litellm" in str(reply)[:2000]:
        yield NOT_RECORDED
    else:
        yield asked | {"completion": traced_reply(record["response"])}


LANGFUSE_TRACE = Export(
    ["observations"], lambda trace: is_list_of(dict, trace["observations"]), itemgetter("observations")
)
LANGFUSE = Export(["traceId", "trace_id"], _is_observation, _generation, Fields("output of each GENERATION", "input"))
LITELLM = Export(["call_type"], bool, _logged_call, Fields("response", "messages"))
UNFINISHED_IN_A_BATCH = Export(
    ["custom_id"],
    lambda record: record.get("result") in ({"type": "canceled"}, {"type": "expired"}),
    lambda record: [{"custom_id": record["custom_id"], "error": "the batch expired or was cancelled"}],
)
