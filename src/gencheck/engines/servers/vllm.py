"""vLLM's OpenAI server. Old releases reject unknown fields, so each newer one is sent only where it exists."""

import re
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from gencheck.engines.prompt_logprobs import as_logprobs, vllm_request, vllm_rows
from gencheck.engines.servers.counted_ids import add_prompt_ids, without_incomplete_ids
from gencheck.engines.servers.openai import OPENAI_FEATURES, TOOL_FEATURES, OpenAIServer, model_cards, owned_by
from gencheck.engines.servers.openapi import request_fields
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo, declared_by
from gencheck.records.exchange import Reply
from gencheck.records.request import Request

_SINCE = {
    "seed": (0, 3, 2),
    "min_tokens": (0, 4, 0),
    "stream_options": (0, 5, 0),
    "prompt_logprobs": (0, 5, 5),
    "return_tokens_as_token_ids": (0, 8, 0),
    "cache_salt": (0, 9, 0),
    "return_token_ids": (0, 10, 2),
    "structured_outputs": (0, 11, 0),
}
_IN_THE_PROMPT = ("model", "prompt", "messages", "tools", "chat_template_kwargs")
_SECTIONS = ("model_config", "structured_outputs_config")
_JSON_SCHEMA_SINCE = (0, 6, 0)
_OWN_DEFAULTS = "or start vLLM with --generation-config vllm, so that the model's generation_config.json sets none."

_REMEDIES = {
    "eos-ignored": 'Send "stop_token_ids": {end_ids} and no "ignore_eos", or list {token_id} under eos_token_id in '
    "the model's generation_config.json.",
    "eos-suppressed": 'Send neither "min_tokens" nor a "logit_bias" on the end token.',
    "rope-base": "Start vLLM without a rope_theta in --hf-overrides or --rope-theta, and check that the served "
    "config.json has rope_theta {declared:.0f}.",
    "rope-scale": "Start vLLM without RoPE scaling in --hf-overrides or --rope-scaling, and compare the served "
    "config.json with the model's.",
    "config-field": "Start vLLM with --hf-overrides '{{\"{field}\": {as_json}}}' and no other value for it. "
    "If that does not cure it, this version does not read the field.",
    "kv-cache": "If the quality matters more than the memory, start vLLM with --kv-cache-dtype bfloat16.",
    "bos": 'Send "add_special_tokens": {should_add}, or send the prompt as token ids.',
    "chat-template": "Start vLLM without --chat-template, or with the model's own.",
    "tokenizer": "Start vLLM with --tokenizer-mode hf and no --tokenizer, so that it loads the model's tokenizer.json.",
    "repetition-penalty": f'Send "repetition_penalty": 1.0, {_OWN_DEFAULTS}',
    "temperature": f'Send "temperature" with every request, {_OWN_DEFAULTS}',
    "top-k": f'Send "top_k": -1, {_OWN_DEFAULTS}',
    "top-p": f'Send "top_p": 1.0, {_OWN_DEFAULTS}',
    "min-p": f'Send "min_p": 0, {_OWN_DEFAULTS}',
    "prompt-truncated": 'Send no "truncate_prompt_tokens", and start vLLM with a larger --max-model-len.',
    "prefill-decode": "Try vLLM with --enforce-eager, with --kv-cache-dtype bfloat16, and another --attention-backend.",
    "cache": "Start vLLM with --no-enable-prefix-caching until it is mended.",
    "batching": "Start vLLM with --max-num-seqs 1 until it is mended.",
    "unexplained": "Try vLLM with --enforce-eager, with --kv-cache-dtype bfloat16, and with the model's own --dtype.",
    "constant-token": "Try vLLM with --dtype bfloat16 or float32, since float16 overflows in some models, "
    "and with --enforce-eager.",
    "tool-parser": "Start vLLM with --enable-auto-tool-choice and this model's --tool-call-parser.",
    "reasoning-parser": "Start vLLM with this model's --reasoning-parser.",
}


class Vllm(OpenAIServer):
    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return owned_by(transport, "vllm")

    def describe(self) -> EngineInfo:
        version, name = self.transport.look_object("/version").get("version"), self.served_name()
        release = tuple(map(int, re.findall(r"\d+", str(version))[:3]))
        self._lacks = {field for field, since in _SINCE.items() if release < since}
        if self._lacks:  # A build from source may call itself 0.1.dev1, so its own list of fields has the last word.
            self._lacks -= set(request_fields(self.transport, "CompletionRequest"))
        if release < _JSON_SCHEMA_SINCE and "return_token_ids" in self._lacks:
            self._lacks.add("json_schema")
        card = next((card for card in model_cards(self.transport) if card["id"] == name), {})
        forced = [] if "structured_outputs" in self._lacks else ["forced"]
        features = [*OPENAI_FEATURES, "prompt_ids", "prompt_logprobs", *self.fields, *TOOL_FEATURES, *forced]
        cache = dict(re.findall(r'[{,](cache_dtype|block_size)="(\w+)"', str(self.transport.look("/metrics"))))
        return EngineInfo(
            kind="vllm-server",
            name="vLLM",
            version=version,
            served_name=name,
            checkpoint=card.get("root"),
            batches_continuously=True,
            renders_in_code="return_token_ids" not in self._lacks,
            cache_block=int(block) if (block := cache.get("block_size", "")).isdecimal() else None,
            context_limit=card.get("max_model_len"),
            offers={"openai": [name for name in features if name not in self._lacks]},
            remedies=_REMEDIES,
            **declared_by(cache | self._options()),
        )

    def _options(self) -> dict[str, Any]:
        """It shows them only under VLLM_SERVER_DEV_MODE=1."""
        config = self.transport.look_object("/server_info?config_format=json").get("vllm_config")
        parts = [config.get(name) or {} for name in _SECTIONS] if isinstance(config, dict) else []
        return {name: value for part in parts for name, value in part.items()}

    @property
    def without_its_cache(self) -> Mapping[str, Any]:
        return {} if "cache_salt" in self._lacks else {"cache_salt": uuid4().hex}

    def cache_counts(self) -> tuple[float, float] | None:
        metrics = str(self.transport.look("/metrics", fresh=True))
        hits, queries = (
            re.findall(rf"^vllm:(?:gpu_)?prefix_cache_{name}(?:_total)?(?:{{.*}})? ([\d.e+]+)", metrics, re.M)
            for name in ("hits", "queries")
        )
        return (sum(map(float, hits)), sum(map(float, queries))) if hits and queries else None

    def score(self, request: Request) -> Reply:
        return self.generate(request)

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        if given := request.given_ids:
            return vllm_request(self.info.served_name, (request.prompt_ids or []) + given, self.logprobs_for(request))
        path, body = super().encode(no_top_k_as(request, -1))
        body["return_token_ids"] = True
        if request.wants_ids and request.settings.logprobs:
            body["return_tokens_as_token_ids"] = True
        if request.forced:
            body["structured_outputs"] = {"choice": [request.forced.answer]}
        if request.settings.stream:
            body["stream_options"] = {"include_usage": True}
        return path, {name: value for name, value in body.items() if name not in self._lacks}

    def decode(self, request: Request, events: list[Any]) -> Reply:
        if given := request.given_ids:
            return Reply(token_ids=given, logprobs=as_logprobs(vllm_rows(events[0], given), given))
        return without_incomplete_ids(request, super().decode(request, events))

    def generate(self, request: Request) -> Reply:
        reply = super().generate(request)
        is_other_api = request.original and request.original.api not in ("chat", "completions")
        if reply.call and not request.prompt_ids and not is_other_api:
            asked = {name: value for name, value in reply.call.body.items() if name in _IN_THE_PROMPT}
            add_prompt_ids(reply, self.transport, "/tokenize", asked)
        return reply
