"""TensorRT-LLM's `LLM` class."""

from __future__ import annotations

from typing import Any

import tensorrt_llm

from .common import refuse_if_too_long, rejections_as_refusals, same_names, taken_by, translated
from .request_outputs import reply_of, sampling_params

_FIELDS = same_names(
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "min_tokens"),
)
_SNIPPET = """from tensorrt_llm import LLM, SamplingParams

print(LLM(model).generate(prompt, SamplingParams(max_tokens=max_tokens, top_k=1)).outputs[0])"""
_REMEDIES = {
    "eos-ignored": "Pass stop_token_ids={end_ids} to SamplingParams, or end_id={token_id}, which takes one id only.",
    "temperature": "Pass top_k=0 and top_p=1.0 to SamplingParams: with neither, a built engine is greedy "
    "at every temperature.",
    "repetition-penalty": "Pass repetition_penalty=1.0 to SamplingParams.",
    "top-k": "Pass top_k=0 and top_p=1.0 to SamplingParams.",
    "top-p": "Pass top_p=1.0 to SamplingParams.",
    "min-p": "Pass min_p=0.0 to SamplingParams.",
    "bos": "Pass add_special_tokens=False to SamplingParams with templated text, or pass token ids.",
    "rope-base": "Correct rope_theta in config.json to {declared:.0f}; a built engine must be converted again.",
    "cache": "Create LLM with kv_cache_config=KvCacheConfig(enable_block_reuse=False).",
    "batching": "Create LLM with max_batch_size=1 until it is mended.",
}


def load(argument: str, options: dict[str, Any]) -> Backend:
    return Backend(tensorrt_llm.LLM(model=argument, **{"trust_remote_code": False, **options}))


def adopt(loaded: Any) -> Backend:
    return Backend(loaded)


class Backend:
    def __init__(self, llm: Any) -> None:
        self.llm, self.fields = llm, taken_by(tensorrt_llm.SamplingParams, _FIELDS)
        self.context = self._argument("max_seq_len")

    def _argument(self, name: str) -> Any:
        return getattr(getattr(self.llm, "args", None), name, None)

    def describe(self) -> dict[str, Any]:
        # `dtype` is left out: it says nothing of a checkpoint's or a built engine's quantisation.
        return {
            "name": "TensorRT-LLM",
            "version": tensorrt_llm.__version__,
            "served_name": str(self._argument("model") or "") or None,
            "context_limit": self.context,
            "offers": {"native": ["prompt", "prompt_ids", *self.fields]},
            "snippet": _SNIPPET,
            "remedies": _REMEDIES,
            "stops_on_text": False,
        }

    def generate(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        prompts = [request.get("prompt_ids") or request["prompt"] for request in requests]
        with rejections_as_refusals():
            results = self.llm.generate(prompts, [self._params(request) for request in requests], use_tqdm=False)
        replies = [reply_of(result) for result in results]
        for request, reply in zip(requests, replies):
            if reply["finish_reason"] == "length":
                refuse_if_too_long(reply["prompt_tokens"], request["settings"].get("max_tokens"), self.context)
        return replies

    def _params(self, request: dict[str, Any]) -> Any:
        arguments = translated(request["settings"], self.fields)
        if arguments.get("top_k") == -1:
            arguments["top_k"] = 0
        if arguments.get("temperature") == 0:  # top_k 1 is the one way to be greedy that both samplers know.
            arguments = {name: value for name, value in arguments.items() if name not in ("temperature", "top_p")}
            arguments["top_k"] = 1
        return sampling_params(tensorrt_llm.SamplingParams, {**arguments, **request["extra"]})
