"""Ollama: chats go to its OpenAI route, as an application's would, and raw prompts to its own."""

import re
from typing import Any, ClassVar

from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.openai import OpenAIServer, model_cards
from gencheck.engines.transport import Transport
from gencheck.readers.apis.ollama import OLLAMA, read_ollama_reply
from gencheck.records.engine_info import EngineInfo, names_in_metadata
from gencheck.records.exchange import Reply
from gencheck.records.image import base64_in
from gencheck.records.message import Message
from gencheck.records.precision import Precision, precision_of_bits
from gencheck.records.request import ApiName, Request

_SHARED = same_names("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_OPTIONS = (
    _SHARED | same_names("top_k", "min_p") | {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
)
_FEATURES = ["messages", "stream", "logprobs", "json_schema", "tools", "chat_template_kwargs"]
_RENDERS_SINCE = (0, 11, 5)

_REMEDIES = {
    "eos-ignored": "Add the line PARAMETER stop {token} to the Modelfile, and run ollama create again.",
    "chat-template": "Give the Modelfile the model's own TEMPLATE, and its default system prompt as SYSTEM; "
    "a bare FROM gets a generic template.",
    "repetition-penalty": "Add PARAMETER repeat_penalty 1.0 to the Modelfile. Ollama's own routes also take it in "
    '"options"; its /v1 routes cannot turn it off.',
    "top-k": "Add PARAMETER top_k 0 to the Modelfile; the /v1 routes cannot set it.",
    "top-p": 'Send "top_p": 1.0, or add PARAMETER top_p 1.0 to the Modelfile.',
    "prompt-truncated": "Raise num_ctx (PARAMETER num_ctx, or OLLAMA_CONTEXT_LENGTH), or send "
    '"truncate": false to Ollama\'s own routes to get an error instead.',
    "context-shift": 'Raise num_ctx, or send "shift": false to Ollama\'s own routes.',
    "early-stop": "Ollama aborts a reply after about 30 repeats of one token; treat a reply with no finish reason "
    "as cut off.",
    "rope-base": "Correct rope.freq_base in the GGUF file to {declared:.0f}, and run ollama create again.",
    "batching": "Set OLLAMA_NUM_PARALLEL=1 until it is mended.",
    "tool-parser": "Give the Modelfile a TEMPLATE that renders .Tools and .ToolCalls as the model does; "
    "Ollama takes its tool parser from that.",
    "reasoning-parser": "Give the Modelfile a TEMPLATE that renders .Thinking between the model's tags; "
    "Ollama takes its reasoning parser from that.",
    "image-preprocessing": "Convert the projector again with a current convert_hf_to_gguf.py --mmproj, and run ollama "
    "create again. If that changes nothing, report it to Ollama's maintainers.",
    "tool_choice": "Ollama has no tool_choice. To get one tool, send it alone; to get none, send no tools.",
}


class Ollama(OpenAIServer):
    fields: ClassVar[dict[str, str]] = _SHARED | same_names("max_tokens")
    apis: ClassVar[tuple[ApiName, ...]] = ("chat", "responses", "anthropic", "ollama")
    """Its /v1/completions applies the chat template, so a raw prompt goes to its own route."""
    reasoning_field = "reasoning"

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return transport.look("/") == "Ollama is running"

    def describe(self) -> EngineInfo:
        name = self.served_name()
        entry, shown = (
            self._entry("/api/tags", name),
            self.transport.post_if_offered("/api/show", {"model": name}) or {},
        )
        self._parses_reasoning = "thinking" in (shown.get("capabilities") or ())
        images = ["images"] * ("vision" in (shown.get("capabilities") or ["vision"]))
        lines = dict(re.findall(r"^(FROM|ADAPTER) (/.+)", str(shown.get("modelfile")), re.M)[::-1])
        return EngineInfo(
            kind="ollama",
            name="Ollama",
            version=self.transport.look_object("/api/version").get("version"),
            served_name=name,
            precision=_precision(entry),
            model_names=names_in_metadata(shown.get("model_info") or {}),
            has_adapter="ADAPTER" in lines,
            weight_file=lines.get("FROM"),
            weight_bytes=entry.get("size"),
            offers={
                "openai": [*_FEATURES, *self.fields],
                # On the other route, an image and its question become two messages.
                "native": [*_FEATURES, "prompt", *_OPTIONS, *images],
            },
            remedies=_REMEDIES,
        )

    def served_name(self) -> str | None:
        served = [str(card["id"]) for card in model_cards(self.transport)]
        tagged = f"{self.options.served_name}:latest"
        return tagged if tagged in served else self.choose_served_name(served)

    def _entry(self, path: str, name: str | None) -> dict[str, Any]:
        listed = self.transport.look(path, fresh=True)
        entries = (listed.get("models") or []) if isinstance(listed, dict) else []
        return next((entry for entry in entries if entry.get("name") == name), {})

    def takes_model_name(self, name: object) -> bool:
        return self.info.served_name in (name, f"{name}:latest")

    def chat_fields(self, request: Request) -> dict[str, Any]:
        effort = {True: {"reasoning_effort": "medium"}, False: {"reasoning_effort": "none"}, None: {}}
        return super().chat_fields(request.but(chat_template_kwargs=None)) | effort[_thinks(request)]

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        if self.info.route_for(request) == "openai":
            return super().encode(request)
        settings = request.settings
        body: dict[str, Any] = {"model": self.info.served_name, "stream": bool(settings.stream)}
        body |= {"options": translated(settings, _OPTIONS)}
        body |= translated(settings, same_names("logprobs", "top_logprobs") | {"json_schema": "format"})
        if request.messages:
            return "/api/chat", body | _native_chat(request)
        # It would take the reasoning out of a raw reply too.
        unparsed = {"think": False} if self._parses_reasoning else {}
        return "/api/generate", body | {"prompt": request.prompt, "raw": True, **unparsed}

    def decode(self, request: Request, events: list[Any]) -> Reply:
        if self.info.route_for(request) == "openai":
            return super().decode(request, events)
        return read_ollama_reply(events)

    def generate(self, request: Request) -> Reply:
        reply = super().generate(request)
        if self.info.context_limit is None and reply.error is None:  # It is known only once the model is loaded.
            self.info.context_limit = self._entry("/api/ps", self.info.served_name).get("context_length")
        if request.wants_details and request.messages and reply.error is None:
            reply.rendered_prompt = self._rendered(request)
        return reply

    def _rendered(self, request: Request) -> str | None:
        """Only its own route says how it renders, and an old release would generate instead."""
        if tuple(map(int, re.findall(r"\d+", self.info.version or "")[:3])) < _RENDERS_SINCE:
            return None
        original = request.original
        body = original.body if original and original.api == "ollama" else _native_chat(request)
        if original and original.api != "ollama" and not _renders_alike(request):
            return None
        body = body | {"model": self.info.served_name, "stream": False, "_debug_render_only": True}
        answer = self.transport.post_if_offered(OLLAMA.path(body), body) or {}
        return (answer.get("_debug_info") or {}).get("rendered_template")


def _thinks(request: Request) -> bool | None:
    """Ollama has one switch, whatever the model's template calls its own."""
    arguments = (request.chat_template_kwargs or {}).items()
    return next((value for name, value in arguments if name in ("enable_thinking", "thinking")), None)


def _renders_alike(request: Request) -> bool:
    """On its other routes each content part is a message, and reasoning and switches may go unread."""
    return not request.chat_template_kwargs and not any(m.parts or m.reasoning for m in request.messages or ())


def _native_chat(request: Request) -> dict[str, Any]:
    def turn(message: Message) -> dict[str, Any]:
        calls = [call.as_openai(call.values or {}) for call in message.tool_calls or ()]
        fields: dict[str, Any] = {
            "content": message.content,
            "tool_calls": calls or None,
            "name": None,
            "tool_name": message.name,
        }
        fields["images"] = [base64_in(image.url) or image.url for image in message.images or ()] or None
        return {name: value for name, value in (message.as_openai("thinking") | fields).items() if value is not None}

    fields = {"messages": list(map(turn, request.messages or ())), "tools": request.tools, "think": _thinks(request)}
    return {name: value for name, value in fields.items() if value is not None}


def _precision(entry: dict[str, Any]) -> Precision | None:
    count = re.fullmatch(r"([\d.]+)([KMBT])", (entry.get("details") or {}).get("parameter_size") or "")
    if not count or not entry.get("size"):
        return None
    by_size = precision_of_bits(8 * entry["size"] / (float(count[1]) * 1000 ** ("KMBT".index(count[2]) + 1)))
    # The size may include a vision tower and the count is rounded, so the coarser of size and name is the safe one.
    named = re.match(r"I?Q(\d)", entry["details"].get("quantization_level") or "")
    if named and (not by_size.isdigit() or int(named[1]) < int(by_size)):
        return precision_of_bits(int(named[1]) + 0.5)
    return by_size
