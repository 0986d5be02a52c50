"""trtllm-serve. It rejects unknown fields, and gives token ids only in place of the text, so none are asked for."""

from typing import Any

from gencheck.engines.servers.openai import TOOL_FEATURES, OpenAIServer, owned_by
from gencheck.engines.servers.spelling import greedy_as_top_k, no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.request import Request

# Like logprobs and schemas, these depend on the release and on how the server was started.
_UNCERTAIN = ("logit_bias", "n")

_REMEDIES = {
    "eos-ignored": 'Send "stop_token_ids": {end_ids}; on its own, trtllm-serve may stop on the tokenizer\'s EOS alone.',
    "eos-suppressed": 'Send no "min_tokens".',
    "stop-string": 'TensorRT-LLM matches a stop string as the tokens that it makes on its own. Add to "stop" the '
    "forms that it takes in the text, such as with a leading space.",
    "rope-base": "Check that the served config.json has rope_theta (in a built engine, rotary_base) {declared:.0f}; "
    "if not, convert the checkpoint and build the engine again.",
    "rope-scale": "Compare rope_scaling (in a built engine, rotary_scaling) in the served config with the model's.",
    "bos": 'Send "add_special_tokens": {should_add}, or send the prompt as token ids.',
    "tokenizer": "Start trtllm-serve with the model's own --tokenizer.",
    "repetition-penalty": 'Send "repetition_penalty": 1.0.',
    "temperature": 'Send "top_k": 0 and "top_p": 1.0 with the temperature; the C++ sampler is greedy without them.',
    "top-k": 'Send "top_k": 0 and "top_p": 1.0.',
    "top-p": 'Send "top_p": 1.0.',
    "min-p": 'Send "min_p": 0.',
    "cache": "Set kv_cache_config.enable_block_reuse to false in the file of --extra_llm_api_options.",
    "batching": "Start trtllm-serve with --max_batch_size 1 until it is mended.",
    "tool-parser": "Start trtllm-serve with this model's --tool_parser.",
    "reasoning-parser": "Start trtllm-serve with this model's --reasoning_parser.",
}


class TrtllmServe(OpenAIServer):
    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return owned_by(transport, "tensorrt_llm")

    def describe(self) -> EngineInfo:
        settings = [name for name in self.fields if name not in _UNCERTAIN]
        return EngineInfo(
            kind="trtllm-serve",
            name="trtllm-serve",
            version=self.transport.look_object("/version").get("version"),
            served_name=self.served_name(),
            offers={"openai": ["messages", "images", "prompt", "prompt_ids", "stream", *settings, *TOOL_FEATURES]},
            remedies=_REMEDIES,
            stops_on_text=False,
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        return super().encode(no_top_k_as(greedy_as_top_k(request), 0))
