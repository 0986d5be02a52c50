"""SGLang: its own route for raw prompts, and the OpenAI routes."""

import json
from itertools import zip_longest
from typing import Any

from gencheck.engines.prompt_logprobs import as_logprobs, sglang_request, sglang_rows
from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.counted_ids import without_incomplete_ids
from gencheck.engines.servers.openai import OPENAI_FEATURES, TOOL_FEATURES, OpenAIServer, model_cards, owned_by
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.readers.openai_reply import finish_reason, token_logprob
from gencheck.records.engine_info import EngineInfo, declared_by
from gencheck.records.exchange import Reply, numbered
from gencheck.records.request import NEUTRAL, Request

_NATIVE_FIELDS = same_names("temperature", *NEUTRAL, "stop", "stop_token_ids", "ignore_eos", "logit_bias") | {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}
_OWN_DEFAULTS = "or start SGLang with --sampling-defaults openai, so that generation_config.json sets none for chats."

_REMEDIES = {
    "eos-ignored": 'Send "stop_token_ids": {end_ids} and no "ignore_eos", or list {token_id} under eos_token_id in '
    "the model's generation_config.json.",
    "rope-base": "Start SGLang without a rope_theta in --json-model-override-args, and check that the served "
    "config.json has rope_theta {declared:.0f}.",
    "rope-scale": "Start SGLang without RoPE scaling in --json-model-override-args, and compare the served "
    "config.json with the model's.",
    "config-field": "Start SGLang with --json-model-override-args '{{\"{field}\": {as_json}}}' and no other "
    "value for it. If that does not cure it, this version does not read the field.",
    "kv-cache": "If the quality matters more than the memory, start SGLang with --kv-cache-dtype bfloat16.",
    "bos": 'Send the prompt as "input_ids", to which nothing is added.',
    "chat-template": "Start SGLang without --chat-template, or with the model's own.",
    "tokenizer": "Start SGLang without --tokenizer-path, so that it loads the model's own tokenizer.",
    "repetition-penalty": f'Send "repetition_penalty": 1.0, {_OWN_DEFAULTS}',
    "temperature": f'Send "temperature" with every request, {_OWN_DEFAULTS}',
    "top-k": f'Send "top_k": -1, {_OWN_DEFAULTS}',
    "top-p": f'Send "top_p": 1.0, {_OWN_DEFAULTS}',
    "min-p": f'Send "min_p": 0, {_OWN_DEFAULTS}',
    "prompt-truncated": "Start SGLang without --allow-auto-truncate, and with a larger --context-length.",
    "cache": "Start SGLang with --disable-radix-cache until it is mended.",
    "batching": "Start SGLang with --max-running-requests 1 until it is mended.",
    "unexplained": "Try SGLang with --disable-cuda-graph, --kv-cache-dtype bfloat16 and another --attention-backend.",
    "tool-parser": "Start SGLang with this model's --tool-call-parser.",
    "reasoning-parser": "Start SGLang with this model's --reasoning-parser.",
}


class Sglang(OpenAIServer):
    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return owned_by(transport, "sglang")

    def describe(self) -> EngineInfo:
        started = self.transport.look_object("/server_info") or self.transport.look_object("/get_server_info")
        name, now = self.served_name(), self.transport.look_object("/model_info")  # Weights can be updated.
        card = next((card for card in model_cards(self.transport) if card["id"] == name), {})
        self._cumulative = not started.get("incremental_streaming_output")
        # A seed acts only in this mode, and releases from before it fail on the field.
        seeded = bool(started.get("enable_deterministic_inference"))
        self._native_fields = _NATIVE_FIELDS | ({"seed": "sampling_seed"} if seeded else {})
        # In that mode, a request with min-p ends the server.
        lacks = "min_p" if seeded else "seed"
        self._adapter = name if card.get("parent") else None
        return EngineInfo(
            kind="sglang",
            name="SGLang",
            version=started.get("version"),
            served_name=name,
            checkpoint=None if self._adapter else now.get("model_path") or started.get("model_path"),
            batches_continuously=True,
            renders_in_code=True,
            context_limit=card.get("max_model_len") or started.get("context_length"),
            offers={
                "native": [
                    "prompt",
                    "prompt_ids",
                    "stream",
                    "logprobs",
                    "prompt_logprobs",
                    "json_schema",
                    *(n for n in self._native_fields if n != lacks),
                ],
                "openai": [
                    *OPENAI_FEATURES,
                    "prompt_ids",
                    *(n for n in self.fields if n != lacks),
                    *TOOL_FEATURES,
                    "forced",
                ],
            },
            remedies=_REMEDIES,
            **declared_by(started),
        )

    def generate(self, request: Request) -> Reply:
        if request.settings.min_p and not self.info.can("min_p"):
            return Reply(error="min_p would end SGLang under --enable-deterministic-inference", refused=True)
        return super().generate(request)

    def score(self, request: Request) -> Reply:
        return self.generate(request)

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        if given := request.given_ids:
            path, body = sglang_request((request.prompt_ids or []) + given, len(given), self.logprobs_for(request))
            return path, body | ({"lora_path": self._adapter} if self._adapter else {})
        spelled = no_top_k_as(request, -1)
        settings = spelled.settings
        if self.info.route_for(request) == "openai":
            path, body = super().encode(spelled)
            # Some releases refuse to return ids in a stream.
            asked = {"stream_options": {"include_usage": True}} if settings.stream else {"return_token_ids": True}
            text = request.forced and json.dumps(request.forced.answer, ensure_ascii=False)  # It joins no surrogates.
            forced = {"ebnf": f"root ::= {text}"} if text else {}
            return path, body | asked | forced
        prompt, sampling = self.raw_prompt(request), translated(settings, self._native_fields)
        if settings.json_schema:
            sampling["json_schema"] = json.dumps(settings.json_schema)
        body = {"input_ids" if isinstance(prompt, list) else "text": prompt, "sampling_params": sampling}
        if self._adapter:
            body["lora_path"] = self._adapter
        if settings.logprobs:
            body |= {"return_logprob": True, "return_text_in_logprobs": True}
            body |= translated(settings, {"top_logprobs": "top_logprobs_num"})
        return "/generate", body | translated(settings, same_names("stream"))

    def decode(self, request: Request, events: list[Any]) -> Reply:
        if given := request.given_ids:
            return Reply(token_ids=given, logprobs=as_logprobs(sglang_rows(events[0], given), given))
        if self.info.route_for(request) == "openai":
            return without_incomplete_ids(request, super().decode(request, events))
        meta = events[-1]["meta_info"] if events else {}
        parts = events[-1:] if self._cumulative else events
        entries = [entry for part in parts for entry in part["meta_info"].get("output_token_logprobs") or []]
        tops = [top for part in parts for top in part["meta_info"].get("output_top_logprobs") or []]

        def name_of(entry: list[Any]) -> object:
            return numbered(entry[1]) if request.wants_ids else entry[2]

        bests = [[{"token": name_of(entry), "logprob": entry[0]} for entry in top or ()] for top in tops]
        reply = Reply(
            text="".join(part["text"] for part in parts),
            token_ids=[token for part in parts for token in part.get("output_ids") or []] or None,
            finish_reason=finish_reason((meta.get("finish_reason") or {}).get("type")),
            prompt_tokens=meta.get("prompt_tokens"),
            cached_tokens=meta.get("cached_tokens"),
            completion_tokens=meta.get("completion_tokens"),
            logprobs=[token_logprob(name_of(e), e[0], best) for e, best in zip_longest(entries, bests[: len(entries)])]
            or None,
        )
        return without_incomplete_ids(request, reply)
