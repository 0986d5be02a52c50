"""Tells which API a body is for, and reads it without changing it."""

from collections.abc import Mapping
from typing import Any

from gencheck.readers.apis.anthropic import ANTHROPIC, BLOCKS
from gencheck.readers.apis.base import Api, Body
from gencheck.readers.apis.ollama import OLLAMA
from gencheck.readers.apis.openai_chat import CHAT, COMPLETIONS
from gencheck.readers.apis.responses import RESPONSES
from gencheck.readers.field_names import SETTINGS, part_named
from gencheck.records.request import ApiName, Original, Request, Settings

APIS: dict[ApiName, Api] = {api.name: api for api in (CHAT, COMPLETIONS, RESPONSES, ANTHROPIC, OLLAMA)}

_BY_PATH = {
    "/chat/completions": CHAT,
    "/completions": COMPLETIONS,
    "/completion": COMPLETIONS,
    "/responses": RESPONSES,
    "/messages": ANTHROPIC,
    "/api/chat": OLLAMA,
    "/api/generate": OLLAMA,
}
# These change neither the prompt nor the choice of tokens.
_WITHOUT_EFFECT = frozenset(
    "model user metadata store stream_options service_tier safety_identifier prompt_cache_key include keep_alive "  # noqa: SIM905
    "cache_prompt cache_salt id_slot priority request_id return_token_ids return_tokens verbose timings_per_token "
    "n_probs num_ctx num_thread num_gpu num_batch main_gpu use_mmap reasoning_format separate_reasoning "
    "stream_reasoning anthropic_version".split()
)


def api_of(body: Mapping[str, Any], path: str = "") -> Api | None:
    """By the path that it was sent to, else by its fields. None if it has no prompt in any API's form."""
    if not body.keys() & {"messages", "prompt", "input"}:
        return None
    if api := next((api for ending, api in _BY_PATH.items() if path.rstrip("/").endswith(ending)), None):
        return api
    if "messages" not in body and "prompt" not in body:
        return RESPONSES
    turns = _objects(body.get("messages"))
    calls = [call.get("function") for turn in turns for call in _objects(turn.get("tool_calls"))]
    has_bare_images = any("images" in each for each in (body, *turns))
    if (
        has_bare_images
        or body.keys() & {"options", "think", "keep_alive", "format", "raw"}
        or (any(isinstance(call.get("arguments"), dict) for call in _objects(calls)) and "max_tokens" not in body)
    ):
        return OLLAMA
    if "messages" not in body:
        return OLLAMA if "system" in body else COMPLETIONS
    is_anthropic = (
        body.keys() & {"system", "stop_sequences"}
        or "budget_tokens" in str(body.get("thinking"))
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(
            block.get("type") in BLOCKS or "source" in block
            for turn in turns
            for block in _objects(turn.get("content"))
        )
    )
    return ANTHROPIC if is_anthropic else CHAT


def _objects(value: Any) -> list[Body]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def read_body(body: Body, api: Api) -> Request:
    """The request keeps the body itself, to be sent as it is."""
    rest = dict(body)
    request = api.request(rest)
    rest |= rest.pop(api.settings_in or "", None) or {}
    given = {setting_named(name): value for name, value in rest.items() if value is not None and setting_named(name)}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if isinstance(given.get("max_tokens"), int) and given["max_tokens"] < 0:  # No limit.
        del given["max_tokens"]
    unknown = [name for name, value in rest.items() if value is not None and not _is_known(name)]
    unknown += ["a last message of the assistant"] * bool(request.messages and request.messages[-1].role == "assistant")
    return request.but(
        settings=Settings.model_validate(given | request.settings.given()),
        original=Original(api=api.name, body=body, unknown_fields=unknown),
    )


def setting_named(name: str) -> str | None:
    return name if name in Settings.model_fields else part if (part := part_named(name)) in SETTINGS else None


def _is_known(name: str) -> bool:
    return name in _WITHOUT_EFFECT or bool(setting_named(name))


def with_settings(request: Request, settings: Settings) -> Request:
    """Adds those that the request does not set itself, to its own body too."""
    added = {name: value for name, value in settings.given().items() if getattr(request.settings, name) is None}
    changed = request.but(**added)
    if not (original := request.original):
        return changed
    api = APIS[original.api]
    spelled = {api.spelling.get(name, name): value for name, value in added.items()}
    if spelled and (group := api.settings_in):
        spelled = {group: (original.body.get(group) or {}) | spelled}
    return changed.but(original=original.model_copy(update={"body": original.body | spelled}))
