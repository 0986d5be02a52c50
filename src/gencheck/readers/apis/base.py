"""What gencheck needs to know of an API to send a user's request as it is, and to judge the reply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gencheck.readers.base import Unreadable
from gencheck.records.exchange import Reply
from gencheck.records.message import ToolCall
from gencheck.records.request import ApiName, Request

Body = dict[str, Any]

NO_IMAGES = "gencheck cannot send images, audio or files"


class Api(NamedTuple):
    name: ApiName
    title: str
    path: Callable[[Body], str]
    request: Callable[[Body], Request]
    """Its prompt, tools and the settings that are particular to it. It takes what it reads out of the body."""
    reply: Callable[[Sequence[Any]], Reply]
    """From a stream's events, or from a list that holds the one whole reply."""
    spelling: Mapping[str, str]
    """Its names for gencheck's settings, where they differ."""
    settings_in: str | None = None
    """The field that holds the sampling settings, if they are not at the top."""


def texts_of(content: Any) -> list[str]:
    """Of a string, or of a list of parts."""
    if not isinstance(content, list):
        return [content or ""]
    if not all(isinstance(part, str) or "text" in part or "refusal" in part for part in content):
        raise Unreadable(NO_IMAGES)
    return [part if isinstance(part, str) else part.get("text") or part.get("refusal") or "" for part in content]


def content_fields(texts: Sequence[str]) -> dict[str, Any]:
    return {"content": "\n".join(texts), "parts": list(texts) if len(texts) > 1 else None}


def function_tool(name: str, description: str | None, parameters: Any) -> Body:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_choice(name: str) -> Body:
    return {"type": "function", "function": {"name": name}}


def thinking_arguments(wanted: object) -> dict[str, Any]:
    """From a switch or a level of effort. A template reads one of these names and ignores the others."""
    if wanted is None:
        return {}
    is_on = wanted not in (False, "none")
    effort = {"reasoning_effort": wanted} if isinstance(wanted, str) and is_on else {}
    return {"enable_thinking": is_on, "thinking": is_on, **effort}


def id_errors(calls: Sequence[ToolCall]) -> list[str]:
    """A client answers a call by its id."""
    ids = [call.id for call in calls]
    return ["a call with no id"] if not all(ids) else ["two calls with one id"] * (len(set(ids)) < len(ids))
