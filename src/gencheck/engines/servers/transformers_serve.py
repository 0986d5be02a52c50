"""`transformers serve`. It rejects unknown fields, and takes further settings as a JSON string."""

import json
from typing import Any, ClassVar

from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.openai import OPENAI_FIELDS, OpenAIServer
from gencheck.engines.servers.openapi import openapi
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.request import Request

_OWN_PATHS = {"/load_model", "/v1/chat/completions", "/v1/responses", "/v1/audio/transcriptions"}
_OFFERED = ("max_tokens", "temperature", "top_p", "seed", "stop")
_IN_CONFIG = same_names("top_k", "min_p", "repetition_penalty") | {
    "min_tokens": "min_new_tokens",
    "stop_token_ids": "eos_token_id",
}
_IN_EITHER = "in the request's \"generation_config\" (a JSON string), or in the model's generation_config.json."
_RESPONSE_TEMPLATE = (
    "transformers serve parses replies by the response_template in the model's tokenizer_config.json; "
    "add one, or correct it."
)

_REMEDIES = {
    "eos-ignored": f'Set "eos_token_id": {{end_ids}} {_IN_EITHER}',
    "stop-string": "transformers serve leaves the stop string in the text; cut the reply at it yourself.",
    "finish-reason": "transformers serve says length whenever the count reaches the limit, even on an end token.",
    "rope-base": "Check that the served config.json has rope_theta {declared:.0f}.",
    "repetition-penalty": f'Send no "frequency_penalty", and set "repetition_penalty": 1.0 {_IN_EITHER}',
    "temperature": f'A temperature alone does not turn sampling on; set "do_sample": true {_IN_EITHER}',
    "top-k": f'Set "top_k": 0 {_IN_EITHER}',
    "top-p": 'Send "top_p": 1.0.',
    "min-p": f'Set "min_p": 0 {_IN_EITHER}',
    "batching": "Start transformers serve without --continuous-batching until it is mended.",
    "unexplained": "Try transformers serve with --attn-implementation eager, and without --quantization and --compile.",
    "tool-call": _RESPONSE_TEMPLATE,
    "reasoning-parser": _RESPONSE_TEMPLATE,
    "tool_choice": "It has no tool_choice. To get one tool, send it alone; to get none, send no tools.",
}


class TransformersServe(OpenAIServer):
    fields: ClassVar[dict[str, str]] = OPENAI_FIELDS

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return set(openapi(transport, "paths")) >= _OWN_PATHS and transport.look("/health") == {"status": "ok"}

    def describe(self) -> EngineInfo:
        raw = ["prompt"] if "/v1/completions" in openapi(self.transport, "paths") else []
        return EngineInfo(
            kind="transformers-serve",
            name="transformers serve",
            served_name=self.served_name(),
            offers={
                "openai": [
                    "messages",
                    "images",
                    *raw,
                    "stream",
                    "tools",
                    "chat_template_kwargs",
                    *_OFFERED,
                    *_IN_CONFIG,
                ]
            },
            remedies=_REMEDIES,
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        settings = no_top_k_as(request, 0).settings
        # The server turns a frequency penalty into the repetition penalty, so even 0 would overwrite that.
        path, body = super().encode(request.but(frequency_penalty=settings.frequency_penalty or None))
        config = translated(settings, _IN_CONFIG) | ({"do_sample": True} if settings.temperature else {})
        if config:
            body["generation_config"] = json.dumps(config)
        if settings.stream:
            body["stream_options"] = {"include_usage": True}
        return path, body
