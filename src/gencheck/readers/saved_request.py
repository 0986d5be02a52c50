"""The request among the parts of a saved record."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from gencheck.readers.apis import anthropic, responses
from gencheck.readers.apis.base import content_fields, image_url_of
from gencheck.readers.apis.openai_chat import message_of
from gencheck.readers.base import Unreadable
from gencheck.readers.echo import without_bos
from gencheck.readers.field_names import SETTINGS
from gencheck.readers.openai_reply import content_text
from gencheck.readers.parts import Ambiguous, Parts, is_list_of, parts_of, role_of
from gencheck.readers.saved_reply import ids_among_tokens, ids_of
from gencheck.records.message import Message
from gencheck.records.request import Request, Settings


def messages_in(value: Any) -> list[Message] | None:
    if not is_list_of(dict, value):
        return None
    turns = [{str(name).lower(): field for name, field in turn.items()} for turn in value]
    if not any(turn.keys() & {"role", "from", "type"} for turn in turns):  # Such as a harness's list of templates.
        return None
    if any(turn.get("type") in ("function_call", "function_call_output", "reasoning") for turn in turns):
        with contextlib.suppress(Unreadable):
            return responses.messages_of(turns)
    return [message for turn in turns for message in _messages(turn)]


def _messages(turn: dict[str, Any]) -> list[Message]:
    role, content = role_of(turn) or role_of({"role": turn.get("type")}), turn.get("content", turn.get("value"))
    if isinstance(content, dict) and "answer" in content:  # Arena-Hard
        turn, content = turn | {"reasoning": content.get("thought")}, content["answer"]
    if content and is_list_of(dict, content) and any(block.get("type") in anthropic.BLOCKS for block in content):
        with contextlib.suppress(Unreadable):
            return list(anthropic.messages_of([{"role": role, "content": content}]))
    if function := turn.get("function_call"):
        turn = turn | {"tool_calls": [function]}
    text = content_text(content, "\n") or turn.get("refusal") or ""
    has_images = isinstance(content, list) and any(map(image_url_of, content))
    known = [part for part in content or () if not _is_lost(part)] if has_images else text
    return [message_of(turn | {"role": role, "content": known, "images": _bare_images(turn)})]


def _is_lost(part: Any) -> bool:
    return isinstance(part, dict) and "text" not in part and not image_url_of(part)


def _bare_images(fields: Mapping[str, Any]) -> list[str] | None:
    return images if is_list_of(str, images := fields.get("images")) else None


def _omitted(parts: Parts, request: Request) -> Literal["image", "tools", "suffix"] | None:
    """What the model saw and gencheck cannot give the reference."""
    if parts.get("suffix") and isinstance(parts["suffix"], str):
        return "suffix"
    if not request.messages:
        return "tools" if parts.get("tools") else "image" if parts.get("images") else None
    turns = parts.get("messages") or parts.get("prompt")
    turns = turns if isinstance(turns, list) and is_list_of(dict, turns) else []
    blocks = [block for turn in turns if isinstance(turn.get("content"), list) for block in turn["content"]]
    kinds = [str(block.get("type")) for block in blocks if _is_lost(block)]
    if any("tool" in kind for kind in kinds) or (
        not request.tools and (parts.get("tools") or "tools" in request.features)
    ):
        return "tools"
    has_lost_images = any(each.get("images") and not _bare_images(each) for each in (parts, *turns))
    return "image" if kinds or has_lost_images or (parts.get("images") and not request.images) else None


def request_of(parts: Parts) -> Request:
    prompt, ids = parts.get("prompt"), ids_of(parts.get("prompt_ids"))
    messages = messages_in(parts.get("messages", prompt))
    if isinstance(prompt, list):
        ids = ids or ids_among_tokens(prompt)
        prompt = prompt[0] if len(prompt) == 1 and isinstance(prompt[0], str) else None
    elif isinstance(prompt, int | float):
        prompt = str(prompt)
    if "instruction" in parts:
        prompt = "\n\n".join(filter(None, (parts["instruction"], prompt)))
    if prompt and "tokens_evaluated" in parts:  # llama-server gives the prompt back from its ids.
        prompt = without_bos(prompt)
    if isinstance(system := parts.get("system"), str | list) and system and (prompt or messages):
        turns = messages or [Message(role="user", content=prompt or "")]
        messages = (
            turns if turns[0].role == "system" else [Message(role="system", content=content_text(system)), *turns]
        )
    request = Request(prompt=None if messages else prompt, messages=messages, prompt_ids=ids, settings=_settings(parts))
    if messages and is_list_of(dict, tools := parts.get("tools")) and all("function" in tool for tool in tools or ()):
        request.tools = tools
    if messages and isinstance(arguments := parts.get("chat_template_kwargs"), dict):
        request.chat_template_kwargs = arguments or None
    if (images := _bare_images(parts)) and request.has_prompt and not ids and not request.images:
        request = request.adding_images([image.url for image in content_fields("", images)["images"]])
    if omitted := _omitted(parts, request):
        request.omitted = omitted
    return request


def _settings(parts: Parts) -> Settings:
    """A value that is no setting, such as -1 for no limit, stays unknown."""
    given = {name: parts[name] for name in parts if name in SETTINGS}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if "do_sample" in parts and str(parts["do_sample"]).lower() in ("false", "0", "no"):
        given["temperature"] = 0
    try:
        return Settings(**given)
    except ValidationError:
        return Settings(**{name: value for name, value in given.items() if _is_valid(name, value)})


def _is_valid(name: str, value: Any) -> bool:
    try:
        Settings(**{name: value})
    except ValidationError:
        return False
    return True


def request_in(value: Any) -> Request | None:
    """The body of a curl command, or of a request that a server logged."""
    with contextlib.suppress(Ambiguous, AttributeError, LookupError, TypeError, ValueError):
        parts = parts_of(value)
        turns = parts.get("messages")
        ends_in_a_reply = is_list_of(dict, turns) and role_of(parts["messages"][-1]) == "assistant"
        if not parts.keys() & {"text", "echoed", "choices"} and not ends_in_a_reply:
            return request if (request := request_of(parts)).has_prompt else None
    return None
