"""vLLM's offline `LLM` class."""

from __future__ import annotations

from typing import Any

import vllm

from .common import in_batches, refuse_if_too_long, rejections_as_refusals, same_names, taken_by, translated
from .request_outputs import reply_of, sampling_params

_FIELDS = same_names(
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "n", "logprobs", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "min_tokens"),
)
_SNIPPET = """from vllm import LLM, SamplingParams

print(LLM(model).generate(prompt, SamplingParams(max_tokens=max_tokens, temperature=0))[0].outputs[0])"""
_REMEDIES = {
    "eos-ignored": "Pass stop_token_ids={end_ids} to SamplingParams, or list them as eos_token_id in "
    "generation_config.json.",
    "repetition-penalty": "Pass repetition_penalty=1.0 to SamplingParams.",
    "top-k": "Pass top_k=-1 to SamplingParams.",
    "top-p": "Pass top_p=1.0 to SamplingParams.",
    "min-p": "Pass min_p=0.0 to SamplingParams.",
    "bos": "Use LLM.chat() for chats, or pass prompt_token_ids: LLM.generate() adds special tokens to text.",
    "chat-template": "Pass the model's template to LLM.chat() as chat_template.",
    "rope-base": "Correct rope_theta in config.json to {declared:.0f}, and do not change it through hf_overrides.",
    "rope-scale": "Create LLM without a RoPE scaling in hf_overrides, and check the one in config.json.",
    "attention-window": "Create LLM with disable_sliding_window=True.",
    "cache": "Create LLM with enable_prefix_caching=False.",
    "batching": "Create LLM with max_num_seqs=1 until it is mended.",
    "unexplained": 'Create LLM with enforce_eager=True, kv_cache_dtype="auto" and no quantization, '
    "then put them back one at a time.",
    "constant-token": 'Create LLM with dtype="bfloat16" or "float32": float16 overflows in some models.',
}


def load(argument: str, options: dict[str, Any]) -> Backend:
    return Backend(vllm.LLM(model=argument, **{"trust_remote_code": False, **options}))


def adopt(loaded: Any) -> Backend:
    return Backend(loaded)


class Backend:
    def __init__(self, llm: Any) -> None:
        self.llm, self.config, self.tokenizer = llm, llm.llm_engine.model_config, llm.get_tokenizer()
        self.fields = taken_by(vllm.SamplingParams, _FIELDS)

    def describe(self) -> dict[str, Any]:
        chats = hasattr(self.llm, "chat") and getattr(self.tokenizer, "chat_template", None)
        return {
            "name": "vLLM",
            "version": vllm.__version__,
            "served_name": self.config.model,
            "dtype": str(self.config.dtype),
            "quantization": self._quantization(),
            "context_limit": self.config.max_model_len,
            "offers": {"native": [*(["messages"] if chats else []), "prompt", "prompt_ids", *self.fields]},
            "snippet": _SNIPPET,
            "remedies": _REMEDIES,
        }

    def _quantization(self) -> Any:
        declared = getattr(getattr(self.config, "hf_config", None), "quantization_config", None)
        return declared if isinstance(declared, dict) else self.config.quantization

    def generate(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return in_batches(requests, self._generate_batch, _is_chat)

    def _generate_batch(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        # Beforehand, since old releases keep the rest of a rejected batch and return it with the next one.
        for request in requests:
            new_tokens = request["settings"].get("max_tokens")
            refuse_if_too_long(self._prompt_length(request), new_tokens, self.config.max_model_len)
        with rejections_as_refusals():
            params = [self._params(request) for request in requests]
            if _is_chat(requests[0]):
                results = self.llm.chat([request["messages"] for request in requests], params, use_tqdm=False)
            else:
                results = self.llm.generate([_prompt(request) for request in requests], params, use_tqdm=False)
        return [reply_of(result) for result in results]

    def _prompt_length(self, request: dict[str, Any]) -> int:
        if not _is_chat(request):
            return len(request.get("prompt_ids") or self.tokenizer.encode(request["prompt"]))
        text = self.tokenizer.apply_chat_template(request["messages"], tokenize=False, add_generation_prompt=True)
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _params(self, request: dict[str, Any]) -> Any:
        arguments = translated(request["settings"], self.fields)
        if arguments.get("top_k") == 0:
            arguments["top_k"] = -1  # Old releases reject 0.
        if arguments.pop("logprobs", None):
            arguments["logprobs"] = request["settings"].get("top_logprobs") or 1
        return sampling_params(vllm.SamplingParams, {**arguments, **request["extra"]})


def _is_chat(request: dict[str, Any]) -> bool:
    return bool(request.get("messages")) and not request.get("prompt_ids")


def _prompt(request: dict[str, Any]) -> Any:
    return {"prompt_token_ids": request["prompt_ids"]} if request.get("prompt_ids") else request["prompt"]
