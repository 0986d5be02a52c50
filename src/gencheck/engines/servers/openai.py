"""Any OpenAI-compatible server. Adapters for particular servers extend this one."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar

from gencheck.engines.server import ServerEngine, same_names, translated
from gencheck.engines.transport import Transport
from gencheck.readers.apis.table import setting_named
from gencheck.readers.openai_reply import read_openai_reply
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import EngineError
from gencheck.records.exchange import Reply
from gencheck.records.request import PENALTIES, ApiName, Request

OPENAI_FIELDS = same_names(
    "max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop", "logit_bias", "n"
)
OPENAI_FEATURES = ["messages", "prompt", "stream", "logprobs", "json_schema", "images"]
COMMON_EXTENSIONS = same_names("top_k", "min_p", "repetition_penalty", "stop_token_ids", "ignore_eos", "min_tokens")
TOOL_FEATURES = ["tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"]
_NEWER_LIMIT, _USUAL_LOGPROBS = "max_completion_tokens", 5


def model_cards(transport: Transport) -> list[dict[str, Any]]:
    cards = transport.look_object("/v1/models").get("data")
    return [card for card in cards if isinstance(card, dict) and "id" in card] if isinstance(cards, list) else []


def owned_by(transport: Transport, owner: str) -> bool:
    return any(card.get("owned_by") == owner for card in model_cards(transport))


def _wants_the_newer_limit(reply: Reply) -> bool:
    """vLLM also names it when a limit is too large for the context, which is another matter."""
    error, was_sent = reply.error or "", reply.call and "max_tokens" in reply.call.body
    return bool(was_sent and _NEWER_LIMIT in error and re.search("support|deprecated|instead", error, re.I))


def _fewer_logprobs(reply: Reply, asked: int) -> int | None:
    """As many as its refusal names, or else as OpenAI gives on raw prompts."""
    message = (reply.error or "").partition(":")[2]
    if not (reply.refused and "logprobs" in message):
        return None
    named = [count for count in map(int, re.findall(r"\b\d{1,2}\b", message)) if 0 < count < asked]
    return max(named, default=_USUAL_LOGPROBS if asked > _USUAL_LOGPROBS else None)


class OpenAIServer(ServerEngine):
    fields: ClassVar[dict[str, str]] = OPENAI_FIELDS | COMMON_EXTENSIONS
    """How settings are spelled. Probes use only those that `describe` offers; the rest serve the user's own case."""
    apis: ClassVar[tuple[ApiName, ...]] = ("chat", "completions", "responses", "anthropic")
    """Those that it may serve."""
    reasoning_field = "reasoning_content"
    """Where it reads the reasoning of an earlier turn."""
    _limit_field = "max_tokens"
    _has_answered = False
    _most_logprobs: Mapping[bool, int] = {}
    """For chats and for raw prompts, once it has refused more."""

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return True

    def describe(self) -> EngineInfo:
        return EngineInfo(
            kind="openai",
            name="an OpenAI-compatible server",
            served_name=self.served_name(),
            offers={"openai": [*OPENAI_FEATURES, *OPENAI_FIELDS, *TOOL_FEATURES]},
        )

    def served_name(self) -> str | None:
        # A gateway lists only some of the names that it routes.
        return self.choose_served_name(self._listed(), any_name_works=type(self) is OpenAIServer)

    def _listed(self) -> list[str]:
        return [str(card["id"]) for card in model_cards(self.transport)]

    def takes_model_name(self, name: object) -> bool:
        """Whether a request that names this model reaches the one that is being checked."""
        is_unlisted = type(self) is OpenAIServer and not self.options.served_name and name not in self._listed()
        return is_unlisted or name == self.info.served_name

    def as_it_is(self, request: Request) -> tuple[Request, list[str]] | None:
        original, changes = request.original, []
        if not original or original.api not in self.apis:
            return None
        if not self.takes_model_name(original.body.get("model")):
            original = original.model_copy(update={"body": original.body | {"model": self.info.served_name}})
            changes.append(f"Its model was set to {self.info.served_name}.")
        # The replay must not apply a penalty that the engine knows under another name.
        names = [name for name in original.body if setting_named(name) in PENALTIES]
        for name in (name for name in names if name not in self.fields.values() and self.info.kind != "openai"):
            request = request.but(**{str(setting_named(name)): None})
            changes.append(f"{self.info.name} has no field {name}.")
        return request.but(original=original), changes

    def chat_fields(self, request: Request) -> dict[str, Any]:
        """All that goes into the chat template."""
        fields = {
            "messages": [message.as_openai(self.reasoning_field) for message in request.messages or ()],
            "tools": request.tools,
            "chat_template_kwargs": request.chat_template_kwargs,
            **translated(request.settings, same_names("tool_choice", "parallel_tool_calls")),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        settings = request.settings
        body: dict[str, Any] = {"model": self.info.served_name or "default"}
        if request.messages:
            body |= self.chat_fields(request)
        else:
            body["prompt"] = self.raw_prompt(request)
        body |= translated(settings, self.fields)
        if "max_tokens" in body:
            body[self._limit_field] = body.pop("max_tokens")
        if settings.logprobs:
            count = self.logprobs_for(request)
            body |= {"logprobs": True, "top_logprobs": count} if request.messages else {"logprobs": count}
        if settings.json_schema:
            schema = {"name": "reply", "strict": True, "schema": settings.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if settings.stream:
            body["stream"] = True
        return "/v1/chat/completions" if request.messages else "/v1/completions", body

    def logprobs_for(self, request: Request) -> int:
        wanted = request.settings.top_logprobs or 1
        return min(wanted, self._most_logprobs.get(bool(request.messages), wanted))

    def generate(self, request: Request) -> Reply:
        asked, reply = self.logprobs_for(request), super().generate(request)
        if not request.original and (fewer := _fewer_logprobs(reply, asked)):
            self._most_logprobs = {**self._most_logprobs, bool(request.messages): fewer}
            return OpenAIServer.generate(self, request)
        if reply.refused and not request.original and _wants_the_newer_limit(reply):
            self._limit_field = _NEWER_LIMIT
            reply = super().generate(request)
        self._has_answered |= reply.error is None
        if not self._has_answered and not request.original and reply.refused and "model" in (reply.error or "").lower():
            self.choose_served_name(self._listed() if self.options.served_name else ())  # It refuses an unlisted name.
        statuses = reply.error_status or 0, self.transport.failed_looks.get(self.transport.route("/v1/models"), 0)
        if not self._has_answered and not reply.refused and min(statuses) >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise EngineError(
                f"{self.transport.url} fails even to list its models ({reply.error}); "
                f"see its log, and whether it needs an API key in {self.transport.key.variables[0]}."
            )
        return reply

    def raw_prompt(self, request: Request) -> str | list[int] | None:
        use_ids = request.prompt_ids and (request.prompt is None or self.info.can("prompt_ids"))
        return request.prompt_ids if use_ids else request.prompt

    def decode(self, request: Request, events: list[Any]) -> Reply:
        return read_openai_reply(events)
