"""OpenAI's chat and completion requests."""

from typing import Any

from gencheck.readers.apis.base import Api, Body, content_fields, thinking_arguments
from gencheck.readers.apis.openai_calls import call_of
from gencheck.readers.base import Unreadable
from gencheck.readers.openai_reply import read_openai_reply
from gencheck.records.message import Message
from gencheck.records.request import Request, Settings


def message_of(turn: dict[str, Any]) -> Message:
    """Ollama's messages have the same shape, under a few other names."""
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    content = turn.get("content") if turn.get("tool_calls") or turn.get("images") or reasoning else turn["content"]
    return Message(
        role=turn["role"],
        **content_fields(content, turn.get("images") or ()),
        reasoning=reasoning or None,
        tool_calls=[call_of(entry) for entry in turn.get("tool_calls") or ()] or None,
        tool_call_id=turn.get("tool_call_id"),
        name=turn.get("name") or turn.get("tool_name"),
    )


def schema_of(response_format: Any) -> dict[str, Any] | None:
    if not response_format or response_format.get("type") == "text":
        return None
    return (response_format.get("json_schema") or response_format).get("schema") or {"type": "object"}


def _chat(body: Body) -> Request:
    arguments = thinking_arguments(body.pop("reasoning_effort", None)) | (body.pop("chat_template_kwargs", None) or {})
    return Request(
        messages=[message_of(turn) for turn in body.pop("messages")],
        tools=body.pop("tools", None) or None,
        chat_template_kwargs=arguments or None,
        settings=Settings(json_schema=schema_of(body.pop("response_format", None))),
    )


def _completion(body: Body) -> Request:
    prompt = body.pop("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise Unreadable("it holds several prompts, where one is needed")
        prompt = prompt[0]
    count = body.pop("logprobs", None)
    settings = Settings(logprobs=count is not None or None, json_schema=schema_of(body.pop("response_format", None)))
    return Request.model_validate({"prompt" if isinstance(prompt, str) else "prompt_ids": prompt, "settings": settings})


CHAT = Api("chat", "OpenAI's chat API", lambda _: "/v1/chat/completions", _chat, read_openai_reply, {})
COMPLETIONS = Api(
    "completions", "OpenAI's completion API", lambda _: "/v1/completions", _completion, read_openai_reply, {}
)
