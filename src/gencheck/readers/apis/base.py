"""What gencheck needs to know of an API to send a user's request as it is, and to judge the reply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gencheck.readers.base import Unreadable
from gencheck.records.exchange import Reply
from gencheck.records.image import Image, data_url
from gencheck.records.message import ToolCall
from gencheck.records.request import ApiName, Request

Body = dict[str, Any]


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
        raise Unreadable("it has audio, a file, or an image with no URL or content; only text and images can be sent")
    return [part if isinstance(part, str) else part.get("text") or part.get("refusal") or "" for part in content]


def image_url_of(part: Any) -> str | None:
    """Of a content part of OpenAI, Anthropic, transformers or OpenTelemetry."""
    if not isinstance(part, dict) or "image" not in f"{part.get('type')} {part.get('modality')}":
        return None
    image = next((part[name] for name in ("image_url", "source", "image") if part.get(name)), part)
    if not isinstance(image, dict):
        return image if isinstance(image, str) else None
    if isinstance(content := image.get("data") or image.get("content"), str):
        return data_url(content, image.get("media_type") or image.get("mime_type") or "image/png")
    return url if isinstance(url := image.get("url") or image.get("uri") or image.get("path"), str) else None


def content_fields(content: Any, bare_images: Sequence[str] = ()) -> dict[str, Any]:
    """A message's fields, from a string or a list of parts. Ollama has its images apart, in base64."""
    texts, images = list[str](), [Image(url=each if ":" in each else data_url(each)) for each in bare_images]
    for part in content if isinstance(content, list) else [content or ""]:
        if url := image_url_of(part):
            images.append(Image(url=url, place=len(texts)))
        else:
            texts += texts_of([part])
    return {"content": "\n".join(texts), "parts": texts if len(texts) > 1 else None, "images": images or None}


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
