"""Ollama's own routes."""

from collections.abc import Sequence

from gencheck.readers.apis.base import Api, Body, thinking_arguments
from gencheck.readers.apis.openai_calls import call_of
from gencheck.readers.apis.openai_chat import message_of
from gencheck.readers.openai_reply import entry_logprob, finish_reason
from gencheck.records.exchange import Reply
from gencheck.records.request import Request, Settings


def _request(body: Body) -> Request:
    schema, images = body.pop("format", None), body.pop("images", None)
    request = Request(
        tools=body.pop("tools", None) or None,
        chat_template_kwargs=thinking_arguments(body.pop("think", None)) or None,
        settings=Settings(
            stream=body.pop("stream", None) is not False, json_schema={"type": "object"} if schema == "json" else schema
        ),
    )
    if body.pop("raw", None):
        body |= {"images": images}  # In a raw prompt they cannot be replayed, so they count as an unknown field.
        return request.as_raw(body.pop("prompt"))
    system = [{"role": "system", "content": text}] if (text := body.pop("system", None)) else []
    turns = body.pop("messages", None) or [{"role": "user", "content": body.pop("prompt"), "images": images}]
    return request.but(messages=[message_of(turn) for turn in (*system, *turns)])


def read_ollama_reply(events: Sequence[Body]) -> Reply:
    last = events[-1] if events else {}
    messages = [event.get("message") or event for event in events]
    entries = [entry for event in events for entry in event.get("logprobs") or []]
    calls = [call_of(entry) for message in messages for entry in message.get("tool_calls") or ()]
    reason = finish_reason(last.get("done_reason"))
    return Reply(
        text="".join(message.get("content") or message.get("response") or "" for message in messages),
        reasoning="".join(message.get("thinking") or "" for message in messages) or None,
        calls=calls or None,
        tool_calls=bool(calls),
        finish_reason="tool_calls" if calls and reason == "stop" else reason,
        prompt_tokens=last.get("prompt_eval_count"),
        prompt_seconds=(last.get("prompt_eval_duration") or 0) / 1e9 or None,
        completion_tokens=last.get("eval_count"),
        logprobs=list(map(entry_logprob, entries)) or None,
    )


OLLAMA = Api(
    "ollama",
    "Ollama's own API",
    lambda body: "/api/chat" if "messages" in body else "/api/generate",
    _request,
    read_ollama_reply,
    {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"},
    settings_in="options",
)
