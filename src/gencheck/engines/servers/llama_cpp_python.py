"""llama-cpp-python's server, which lists its fields and their defaults in /openapi.json."""

from typing import Any, ClassVar

from gencheck.engines.server import same_names
from gencheck.engines.servers.counted_ids import add_prompt_ids
from gencheck.engines.servers.openai import OPENAI_FIELDS, OpenAIServer, model_cards
from gencheck.engines.servers.openapi import openapi, request_fields
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply
from gencheck.records.request import Request

_SAMPLER = same_names("temperature", "top_k", "top_p", "min_p") | {"repetition_penalty": "repeat_penalty"}
_OTHER_BUILD = "Try --n_gpu_layers 0 and --flash_attn false, then a wheel built for the CPU alone; pass the GGUF file "

_REMEDIES = {
    "eos-ignored": "Set tokenizer.ggml.eot_token_id to {token_id} in the GGUF file, and use release 0.2.64 or later; "
    "earlier ones stop on the EOS id alone.",
    "eos-suppressed": 'Send neither "min_tokens" nor a "logit_bias" on the end token.',
    "rope-base": "Start the server without --rope_freq_base, or with --rope_freq_base {declared:.0f}; "
    "if it has no such flag, correct rope.freq_base in the GGUF file.",
    "rope-scale": "Start the server without --rope_freq_scale and --rope_scaling_type; "
    "if it has neither, correct the rope.scaling keys in the GGUF file.",
    "bos": "Correct tokenizer.ggml.add_bos_token in the GGUF file, or start the server with "
    "--kv_overrides tokenizer.ggml.add_bos_token=bool:{should_add}.",
    "chat-template": "Start the server without --chat_format, so that it uses the GGUF file's own template.",
    "tokenizer": "Convert the model again with a current convert_hf_to_gguf.py, which sets tokenizer.ggml.pre.",
    "repetition-penalty": 'Send "repeat_penalty": 1.0 with every request; the server\'s default is 1.1.',
    "top-k": 'Send "top_k": 0; the default is 40.',
    "top-p": 'Send "top_p": 1.0; the default is 0.95.',
    "min-p": 'Send "min_p": 0; the default is 0.05.',
    "early-stop": "Start the server with a larger --n_ctx, and with --interrupt_requests false.",
    "batching": "Start the server with --interrupt_requests false; by default a new request cuts off a running stream.",
    "stream-mismatch": 'Stream without "logprobs", which drops characters that span tokens.',
    "cache": "Start the server with --cache false.",
    "unexplained": _OTHER_BUILD + "as --weights to tell a damaged file from wrong arithmetic.",
    "constant-token": _OTHER_BUILD + "as --weights to look for NaN.",
    "tool-parser": "The server parses calls only under a --chat_format that is made for them, such as functionary-v2.",
}


class LlamaCppPythonServer(OpenAIServer):
    fields: ClassVar[dict[str, str]] = OPENAI_FIELDS | _SAMPLER | same_names("min_tokens")

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return "llama.cpp Python API" in str(openapi(transport, "info").get("title"))

    def describe(self) -> EngineInfo:
        known = request_fields(self.transport, "CreateCompletionRequest")
        # `n` is listed, but dropped. A schema is not offered, since only chats take one.
        settings = [name for name, field in self.fields.items() if field in known and name != "n"]
        defaults = {name: known.get(field, {}).get("default") for name, field in _SAMPLER.items()}
        served = [str(card["id"]) for card in model_cards(self.transport)]
        return EngineInfo(
            kind="llama-cpp-python",
            name="llama-cpp-python's server",
            version=openapi(self.transport, "info").get("version"),
            served_name=self.choose_served_name(served, any_name_works=len(served) == 1),
            defaults={name: value for name, value in defaults.items() if value is not None},
            offers={
                "openai": ["messages", "images", "prompt", "stream", "logprobs", "tools", "tool_choice", *settings]
            },
            remedies=_REMEDIES,
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        path, body = super().encode(no_top_k_as(request, 0))
        if request.settings.json_schema:
            body["response_format"] = {"type": "json_object", "schema": request.settings.json_schema}
        return path, body

    def generate(self, request: Request) -> Reply:
        reply = super().generate(request)
        if request.prompt and not request.messages:
            asked = {"model": self.info.served_name, "input": request.prompt}
            add_prompt_ids(reply, self.transport, "/extras/tokenize", asked)
        return reply
