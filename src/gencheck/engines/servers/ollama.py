"""Ollama: chats go to its OpenAI route, as an application's would, and raw prompts to its own."""

import re
from typing import Any, ClassVar

from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.openai import OpenAIServer, model_cards
from gencheck.engines.transport import Transport
from gencheck.readers.openai_reply import entry_logprob, finish_reason
from gencheck.records.engine_info import EngineInfo, names_in_metadata
from gencheck.records.exchange import Reply
from gencheck.records.precision import Precision, precision_of_bits
from gencheck.records.request import Request

_SHARED = same_names("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_OPTIONS = (
    _SHARED | same_names("top_k", "min_p") | {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
)
_FEATURES = ["messages", "stream", "logprobs", "json_schema"]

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
}


class Ollama(OpenAIServer):
    fields: ClassVar[dict[str, str]] = _SHARED | same_names("max_tokens")

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return transport.look("/") == "Ollama is running"

    def describe(self) -> EngineInfo:
        name = self.served_name()
        entry, shown = (
            self._entry("/api/tags", name),
            self.transport.post_if_offered("/api/show", {"model": name}) or {},
        )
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
            offers={"openai": [*_FEATURES, *self.fields], "native": [*_FEATURES, "prompt", *_OPTIONS]},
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

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        if self.info.route_for(request) == "openai":
            return super().encode(request)
        settings = request.settings
        body: dict[str, Any] = {"model": self.info.served_name, "stream": bool(settings.stream)}
        body |= {"options": translated(settings, _OPTIONS)}
        body |= translated(settings, same_names("logprobs", "top_logprobs") | {"json_schema": "format"})
        if request.messages:
            return "/api/chat", body | {"messages": [message.model_dump() for message in request.messages]}
        return "/api/generate", body | {"prompt": request.prompt, "raw": True}

    def decode(self, request: Request, events: list[Any]) -> Reply:
        if self.info.route_for(request) == "openai":
            return super().decode(request, events)
        last = events[-1] if events else {}
        messages = [event.get("message") or event for event in events]
        entries = [entry for event in events for entry in event.get("logprobs") or []]
        return Reply(
            text="".join(message.get("content") or message.get("response") or "" for message in messages),
            reasoning="".join(message.get("thinking") or "" for message in messages) or None,
            finish_reason=finish_reason(last.get("done_reason")),
            prompt_tokens=last.get("prompt_eval_count"),
            completion_tokens=last.get("eval_count"),
            logprobs=list(map(entry_logprob, entries)) or None,
        )

    def generate(self, request: Request) -> Reply:
        reply = super().generate(request)
        if self.info.context_limit is None and reply.error is None:  # It is known only once the model is loaded.
            self.info.context_limit = self._entry("/api/ps", self.info.served_name).get("context_length")
        return reply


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
