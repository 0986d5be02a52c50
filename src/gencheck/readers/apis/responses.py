"""OpenAI's Responses API."""

from collections.abc import Sequence

from gencheck.readers.apis.base import (
    Api,
    Body,
    content_fields,
    function_tool,
    id_errors,
    named_choice,
    texts_of,
    thinking_arguments,
)
from gencheck.readers.apis.openai_chat import schema_of
from gencheck.readers.base import Unreadable
from gencheck.records.exchange import Reply
from gencheck.records.message import Message, ToolCall
from gencheck.records.request import Request, Settings

_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning",
}


def _call(item: Body) -> ToolCall:
    arguments = {"input": item["input"]} if "input" in item else item.get("arguments") or ""
    return ToolCall.of(
        item.get("name"), arguments, item.get("call_id") or (item["type"] == "mcp_call" and item.get("id"))
    )


def _reasoning(item: Body) -> str:
    """A summary is not what the model wrote."""
    return "".join(texts_of(item.get("content")))


def messages_of(items: list[Body]) -> list[Message]:
    """The reasoning, the text and the calls of one reply are separate items here."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            messages.append(Message(role="tool", tool_call_id=item.get("call_id"), **content_fields(item["output"])))
        elif kind == "message" and item["role"] != "assistant":
            messages.append(Message(role=item["role"], **content_fields(item["content"])))
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant", content=""))
            turn = messages[-1]
            turn.content += "".join(texts_of(item["content"])) if kind == "message" else ""
            turn.reasoning = (_reasoning(item) or None) if kind == "reasoning" else turn.reasoning
            turn.tool_calls = [*(turn.tool_calls or ()), _call(item)] if kind == "function_call" else turn.tool_calls
        else:
            raise Unreadable(f"gencheck cannot read an input item of type {str(kind)[:40]!r}")
    return messages


def _request(body: Body) -> Request:
    items, instructions, choice = body.pop("input"), body.pop("instructions", None), body.pop("tool_choice", None)
    messages = messages_of([{"role": "user", "content": items}] if isinstance(items, str) else items)
    tools = [
        function_tool(tool["name"], tool.get("description"), tool.get("parameters")) if "name" in tool else tool
        for tool in body.pop("tools", None) or ()
    ]
    return Request(
        messages=[Message(role="system", content=instructions), *messages] if instructions else messages,
        tools=tools or None,
        chat_template_kwargs=thinking_arguments((body.pop("reasoning", None) or {}).get("effort"))
        | (body.pop("chat_template_kwargs", None) or {})
        or None,
        settings=Settings(
            tool_choice=named_choice(choice["name"]) if isinstance(choice, dict) and "name" in choice else choice,
            json_schema=schema_of((body.pop("text", None) or {}).get("format")),
        ),
    )


def _whole(response: Body) -> Reply:
    items, usage = response["output"], response.get("usage") or {}
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    thoughts = [_reasoning(item) for item in items if item["type"] == "reasoning"]
    calls = [_call(item) for item in items if item["type"] in ("function_call", "custom_tool_call", "mcp_call")]
    is_cut = response.get("status") == "incomplete"
    return Reply(
        text="".join(part.get("text") or "" for part in parts),
        refusal="".join(part.get("refusal") or "" for part in parts) or None,
        reasoning="".join(thoughts) if thoughts else None,
        calls=calls or None,
        finish_reason="length" if is_cut else "tool_calls" if calls else None,  # Servers say `completed` at the limit.
        prompt_tokens=usage.get("input_tokens"),
        completion_tokens=usage.get("output_tokens"),
    )


def _begun(events: Sequence[Body]) -> list[ToolCall] | None:
    """The call in which a stream was cut off."""
    items = [event["item"] for event in events if event.get("type") == "response.output_item.added"]
    arguments = [event["delta"] for event in events if event.get("type") == "response.function_call_arguments.delta"]
    calls = [item for item in items if item["type"] == "function_call"]
    return [_call(calls[0] | {"arguments": "".join(arguments)})] if len(calls) == 1 and arguments else None


def _reply(events: Sequence[Body]) -> Reply:
    last = events[-1] if events else {}
    if "output" in last:
        reply = _whole(last)
    else:  # A client of a stream shows the deltas, whatever the last event repeats.
        reply = _whole({"output": [], **(last.get("response") or {})})
        for kind, field in _DELTAS.items():
            if deltas := [event["delta"] for event in events if event.get("type") == kind]:
                setattr(reply, field, "".join(deltas))
        done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        reply.calls = [_call(item) for item in done if item["type"] == "function_call"] or reply.calls or _begun(events)
    reply.tool_calls, reply.api_errors = bool(reply.calls), id_errors(reply.calls or ()) or None
    return reply


RESPONSES = Api(
    "responses",
    "OpenAI's Responses API",
    lambda _: "/v1/responses",
    _request,
    _reply,
    {"max_tokens": "max_output_tokens"},
)
