"""llama.cpp's llama-server: its own routes for raw prompts, which give token ids, and the OpenAI routes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.counted_ids import add_prompt_ids, without_incomplete_ids
from gencheck.engines.servers.openai import (
    OPENAI_FEATURES,
    OPENAI_FIELDS,
    TOOL_FEATURES,
    OpenAIServer,
    model_cards,
    owned_by,
)
from gencheck.engines.transport import Transport
from gencheck.readers.openai_reply import entry_logprob, finish_reason
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import EngineLost
from gencheck.records.exchange import Reply
from gencheck.records.message import Message
from gencheck.records.precision import precision_of_bits
from gencheck.records.request import PENALTIES, ForcedText, Request
from gencheck.records.texts import shared_length

_OWN_FIELDS = same_names("top_k", "min_p", "ignore_eos") | {"repetition_penalty": "repeat_penalty"}
_NATIVE_FIELDS = (
    same_names("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop", "stream", "json_schema")
    | _OWN_FIELDS
    | {"max_tokens": "n_predict"}
)
_SAMPLER = ("temperature", "top_k", "top_p", "min_p")
_STOCK_MARKER = "<|im_start|>"  # It falls back to ChatML.

_REMEDIES = {
    "eos-ignored": "Set tokenizer.ggml.eot_token_id to {token_id} in the GGUF file, or start llama-server with "
    "--override-kv tokenizer.ggml.eot_token_id=int:{token_id}.",
    "eos-suppressed": "Start llama-server without --ignore-eos and without a --logit-bias on the end token.",
    "rope-base": "Start llama-server without --rope-freq-base, or with --rope-freq-base {declared:.0f}; "
    "if it has no such flag, correct rope.freq_base in the GGUF file.",
    "rope-scale": "Start llama-server without --rope-scale, --rope-freq-scale and --rope-scaling; "
    "if it has none of them, correct the rope.scaling keys in the GGUF file.",
    "config-field": "Start llama-server with --override-kv {gguf_key}={gguf_value} and no other value for that key; "
    "if that cures it, correct the key in the GGUF file.",
    "layer": "Compare the tensors blk.{layer}.* with gencheck lint {weight_file} --model {model}. If they are sound, "
    "try llama-server with -ngl 0 and -fa off.",
    "kv-cache": "If the quality matters more than the memory, start llama-server without -ctk and -ctv.",
    "bos": "Correct tokenizer.ggml.add_bos_token in the GGUF file, or start llama-server with "
    "--override-kv tokenizer.ggml.add_bos_token=bool:{should_add}.",
    "chat-template": "Start llama-server with --jinja and without --chat-template; if the GGUF file's own template "
    "is wrong, pass the model's with --chat-template-file.",
    "tokenizer": "Convert the model again with a current convert_hf_to_gguf.py, which sets tokenizer.ggml.pre.",
    "repetition-penalty": 'Send "repeat_penalty": 1.0, or start llama-server with --repeat-penalty 1.0.',
    "frequency_penalty": 'Send "frequency_penalty": 0, or start llama-server without --frequency-penalty.',
    "presence_penalty": 'Send "presence_penalty": 0, or start llama-server without --presence-penalty.',
    "top-k": 'Send "top_k": 0, or start llama-server with --top-k 0.',
    "top-p": 'Send "top_p": 1.0, or start llama-server with --top-p 1.0.',
    "min-p": 'Send "min_p": 0, or start llama-server with --min-p 0.',
    "context-shift": "Start llama-server with --no-context-shift and a larger -c.",
    "prompt-truncated": "Start llama-server with a larger -c and with --no-context-shift.",
    "cache": 'Send "cache_prompt": false, and start llama-server without --cache-reuse.',
    "batching": "Start llama-server with -np 1 until it is fixed.",
    "unexplained": "Look for damaged tensors with gencheck lint {weight_file} --model {model}. If there are none, "
    "try llama-server with -ngl 0, -fa off and no -ctk or -ctv.",
    "constant-token": "Pass the GGUF file as --weights to look for NaN, and try llama-server with -ngl 0 and -fa off.",
    "reasoning-parser": "Start llama-server with --jinja and --reasoning-format deepseek, and without "
    "--skip-chat-parsing.",
    "images": "start llama-server with --mmproj",
    "image-ignored": 'Send the same request straight to llama-server, with "cache_prompt": false. If the image '
    "counts then, the fault is in the cache or in the gateway.",
    "image-preprocessing": "Correct {gguf_key} in the projector file, or convert it again with "
    "convert_hf_to_gguf.py --mmproj.",
    "earlier reasoning": "Start llama-server with --no-reasoning-preserve.",
    "tool_choice": 'llama-server takes only auto, none and required. To get one tool, send it alone, with "required".',
}
_TOOL_PARSER_OFF = {"tool-parser": "Start llama-server with --jinja, and without --skip-chat-parsing."}
_NO_TOOL_PARSER = {
    "tool-call": "llama-server builds its parser from how the chat template renders a call, and this one renders none. "
    "Pass a template that does with --chat-template-file."
}


class LlamaServer(OpenAIServer):
    fields: ClassVar[dict[str, str]] = OPENAI_FIELDS | _OWN_FIELDS

    @property
    def without_its_cache(self) -> Mapping[str, Any]:
        return {"cache_prompt": False}

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return owned_by(transport, "llamacpp") or "default_generation_settings" in transport.look_object("/props")

    def describe(self) -> EngineInfo:
        props, cards = self.transport.look_object("/props"), model_cards(self.transport)
        generation = props.get("default_generation_settings") or {}
        params = generation.get("params") or {}
        meta = (cards[0].get("meta") or {}) if len(cards) == 1 else {}
        size, parameters = meta.get("size"), meta.get("n_params")
        sampler = (*_SAMPLER, *(PENALTIES if params.get("repeat_last_n") != 0 else ()))
        adapters = self.transport.look("/lora-adapters")
        has_tool_parser = (props.get("chat_template_caps") or {}).get("supports_tool_calls") is not False
        lacks = ["images"] * ((props.get("modalities") or {}).get("vision") is False)
        features = [name for name in OPENAI_FEATURES if name not in lacks]
        return EngineInfo(
            kind="llama-server",
            name="llama-server",
            version=props.get("build_info"),
            served_name=self.served_name(),
            precision=precision_of_bits(8 * size / parameters) if size and parameters else None,
            has_adapter=isinstance(adapters, list) and any(isinstance(a, dict) and a.get("scale") for a in adapters),
            weight_file=props.get("model_path") or None,
            weight_bytes=size,
            parameters=parameters,
            context_limit=generation.get("n_ctx") or None,
            defaults={n: round(params[_NATIVE_FIELDS[n]], 4) for n in sampler if _NATIVE_FIELDS[n] in params},
            offers={
                "native": ["prompt", "prompt_ids", "logprobs", "logit_bias", *_NATIVE_FIELDS],
                "openai": [*features, "top_level_schema", *self.fields, *TOOL_FEATURES, "forced", "prefill"],
            },
            remedies=_REMEDIES | (_TOOL_PARSER_OFF if has_tool_parser else _NO_TOOL_PARSER),
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        if self.info.route_for(request) == "openai":
            path, chat = super().encode(request)
            if request.forced:
                return path, chat | self._prefilled(request, request.forced)
            wants_tokens = request.wants_details and not request.settings.stream
            return path, chat | ({"verbose": True, "return_tokens": True} if wants_tokens else {})
        settings = request.settings
        body: dict[str, Any] = {
            "model": self.info.served_name,
            "prompt": self.raw_prompt(request),
            "return_tokens": True,
        }
        body |= translated(settings, _NATIVE_FIELDS)
        if settings.logit_bias:
            body["logit_bias"] = [list(pair) for pair in settings.logit_bias.items()]
        if settings.logprobs:
            body["n_probs"] = settings.top_logprobs or 1
        return "/completion", body

    def takes_model_name(self, name: object) -> bool:
        return len(model_cards(self.transport)) == 1 or super().takes_model_name(name)

    def has_a_foreign_template(self) -> bool:
        template = str(self.transport.look_object("/props").get("chat_template"))
        return _STOCK_MARKER in template and len(self._tokens(_STOCK_MARKER)) > 1

    def _prefilled(self, request: Request, forced: ForcedText) -> dict[str, Any]:
        """The parser reads a last assistant message as the start of the output. One token ends it, or cuts it off."""
        turn = Message(role="assistant", content=forced.answer, reasoning=forced.reasoning)
        body = self.chat_fields(request.but(messages=[*(request.messages or ()), turn]))
        bias = {str(token): 100 for token in self._tokens("a" if forced.is_cut else self._end_token)[-1:]}
        return body | {"max_tokens": 1, "logit_bias": bias} | ({"echo": True} if request.settings.stream else {})

    @cached_property
    def _end_token(self) -> str:
        return str(self.transport.look_object("/props").get("eos_token") or "")

    def _tokens(self, text: str) -> list[int]:
        answer = self.transport.post_if_offered("/tokenize", {"model": self.info.served_name, "content": text})
        return list((answer or {}).get("tokens") or [])

    def decode(self, request: Request, events: list[Any]) -> Reply:
        reply = self._reply(request, events)
        computed = (events[-1].get("timings") or {}).get("prompt_n") if events else None
        if reply.prompt_tokens and isinstance(computed, int):
            reply.cached_tokens = max(0, reply.prompt_tokens - computed)
        return reply

    def _reply(self, request: Request, events: list[Any]) -> Reply:
        if self.info.route_for(request) == "openai":
            reply = super().decode(request, events)
            if request.wants_details and not request.forced and events:
                reply.token_ids = (events[-1].get("__verbose") or {}).get("tokens")
            return without_incomplete_ids(request, reply)
        last = events[-1] if events else {}
        entries = [entry for event in events for entry in event.get("completion_probabilities") or []]
        return Reply(
            text="".join(event["content"] for event in events),
            # A stream leaves out the tokens that end inside a character.
            token_ids=None if request.settings.stream else last.get("tokens") or None,
            finish_reason=finish_reason(last.get("stop_type")),
            prompt_tokens=last.get("tokens_evaluated"),
            completion_tokens=last.get("tokens_predicted"),
            logprobs=list(map(entry_logprob, entries)) or None,
        )

    def generate(self, request: Request) -> Reply:
        reply = super().generate(request)
        if reply.error_status == 503:
            raise EngineLost(f"{self.transport.url} is not ready ({reply.error}); wait until it has loaded the model.")
        if request.forced:
            reply.raw_text = self._prefill_as_rendered(request, request.forced)
        elif not (request.prompt_ids or request.images) and (reply.prompt_tokens or request.wants_details):
            self._add_prompt(request, reply)
        return reply

    def _add_prompt(self, request: Request, reply: Reply) -> None:
        original = request.original
        own_body = original.body if original and original.api == "chat" else None
        text = self._rendered(own_body or self.chat_fields(request)) if request.messages else request.prompt
        if text is not None:
            body = {"model": self.info.served_name, "content": text, "add_special": True}
            add_prompt_ids(reply, self.transport, "/tokenize", body)
        # The route takes only chat bodies. Another API's may render otherwise, so there the count has to agree.
        if request.wants_details and request.messages and (own_body or not original or reply.prompt_ids):
            reply.rendered_prompt = text

    def _prefill_as_rendered(self, request: Request, forced: ForcedText) -> str | None:
        before, after = self._rendered(self.chat_fields(request)), self._rendered(self._prefilled(request, forced))
        if before is None or after is None:
            return None
        fork = shared_length(before, after)
        tag = after.rfind("<", 0, fork)
        return after[tag if fork < len(before) and tag > after.rfind(">", 0, fork) else fork :]

    def _rendered(self, body: dict[str, Any]) -> str | None:
        answer = self.transport.post_if_offered("/apply-template", {"model": self.info.served_name} | body)
        return (answer or {}).get("prompt")
