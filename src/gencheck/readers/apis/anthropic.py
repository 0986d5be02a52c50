"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence

from gencheck.readers.apis.base import (
    Api,
    Body,
    content_fields,
    function_tool,
    id_errors,
    named_choice,
    thinking_arguments,
)
from gencheck.readers.openai_reply import finish_reason
from gencheck.records.exchange import Reply
from gencheck.records.message import Message, ToolCall
from gencheck.records.request import Request, Settings

BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")

_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def _turn(role: str, blocks: list[Body]) -> Message:
    thoughts = [block.get("thinking") or "" for block in blocks if "thinking" in block["type"]]
    calls = [
        ToolCall.of(block.get("name"), block.get("partial_json") or block.get("input"), block.get("id"))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    return Message(
        role=role,
        **content_fields([block for block in blocks if block["type"] not in BLOCKS]),
        reasoning="".join(thoughts) if thoughts else None,
        tool_calls=calls or None,
    )


def messages_of(turns: list[Body]) -> Iterator[Message]:
    """The results of tools are blocks of a user's turn here."""
    for turn in turns:
        content = turn["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        results = [block for block in blocks if block["type"] == "tool_result"]
        for result in results:
            yield Message(role="tool", tool_call_id=result.get("tool_use_id"), **content_fields(result.get("content")))
        if len(results) < len(blocks):
            yield _turn(turn["role"], blocks)


def _request(body: Body) -> Request:
    system, choice = body.pop("system", None), body.pop("tool_choice", None) or {}
    thinking = (body.pop("thinking", None) or {}).get("type")
    tools = [
        function_tool(tool["name"], tool.get("description"), tool.get("input_schema"))
        for tool in body.pop("tools", None) or ()
    ]
    kind = {"any": "required"}.get(choice.get("type", ""), choice.get("type"))
    return Request(
        messages=[
            *([Message(role="system", **content_fields(system))] if system else []),
            *messages_of(body.pop("messages")),
        ],
        tools=tools or None,
        chat_template_kwargs=thinking_arguments(thinking and thinking != "disabled")
        | (body.pop("chat_template_kwargs", None) or {})
        or None,
        settings=Settings(
            tool_choice=named_choice(choice["name"]) if kind == "tool" else kind,
            parallel_tool_calls=False if choice.get("disable_parallel_tool_use") else None,
        ),
    )


def _joined(events: Sequence[Body]) -> Body:
    """A stream as the message that it builds."""
    message: Body = {"usage": {}}
    blocks: dict[int, Body] = {}
    for event in events:
        delta = event.get("delta") or {}
        message["usage"] |= (event.get("message") or event).get("usage") or {}
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event.get("type") == "content_block_delta":
            block = blocks[event["index"]]
            for field in delta.keys() & {"text", "thinking", "partial_json"}:
                block[field] = block.get(field, "") + delta[field]
        message["stop_reason"] = delta.get("stop_reason") or message.get("stop_reason")
    return message | {"content": list(blocks.values())}


def _reply(events: Sequence[Body]) -> Reply:
    message = events[0] if events and "content" in events[0] else _joined(events)
    turn, usage = _turn("assistant", message["content"]), message.get("usage") or {}
    text, is_refusal = "".join(turn.parts or [turn.content]), message.get("stop_reason") == "refusal"
    return Reply(
        text="" if is_refusal else text,
        refusal=(text or "refusal") if is_refusal else None,
        reasoning=turn.reasoning,
        calls=turn.tool_calls,
        tool_calls=bool(turn.tool_calls),
        api_errors=id_errors(turn.tool_calls or ()) or None,
        finish_reason=finish_reason(message.get("stop_reason")),
        prompt_tokens=sum(usage.get(name) or 0 for name in _PROMPT_COUNTS) or None,
        completion_tokens=usage.get("output_tokens"),
    )


ANTHROPIC = Api(
    "anthropic", "Anthropic's Messages API", lambda _: "/v1/messages", _request, _reply, {"stop": "stop_sequences"}
)
