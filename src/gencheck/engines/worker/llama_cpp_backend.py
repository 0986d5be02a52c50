"""llama-cpp-python's `Llama` class: `create_completion` is the native route, `create_chat_completion` the other."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp

from .common import refuse_if_too_long, rejections_as_refusals, same_names, taken_by, translated

_CONTEXT = 4096  # Its own default, 512, is too short for the probes.
_SAMPLER = {**same_names("temperature", "top_k", "top_p", "min_p"), "repetition_penalty": "repeat_penalty"}
_FIELDS = {
    **_SAMPLER,
    **same_names("max_tokens", "presence_penalty", "frequency_penalty", "seed", "stop", "stream", "logit_bias"),
}
_SNIPPET = """from llama_cpp import Llama

print(Llama(model).create_completion(prompt, max_tokens=max_tokens, temperature=0)["choices"][0])"""
_REMEDIES = {
    "eos-ignored": "Create Llama with tokenizer.ggml.eot_token_id set to {token_id} in kv_overrides, "
    "or correct that key in the GGUF file.",
    "rope-base": "Create Llama without rope_freq_base, or with rope_freq_base={declared:.0f}.",
    "rope-scale": "Create Llama without rope_freq_scale and rope_scaling_type; "
    "if it has neither, correct the rope.scaling keys in the GGUF file.",
    "bos": "Set tokenizer.ggml.add_bos_token to {should_add} in the GGUF file, or in Llama's kv_overrides.",
    "chat-template": "Create Llama without chat_format, so that the GGUF file's own template is used.",
    "tokenizer": "Convert the model again with a current convert_hf_to_gguf.py, which sets tokenizer.ggml.pre.",
    "repetition-penalty": "Pass repeat_penalty=1.0; before 0.2.83 the default is 1.1.",
    "top-k": "Pass top_k=0; the default is 40.",
    "top-p": "Pass top_p=1.0; the default is 0.95.",
    "min-p": "Pass min_p=0.0; the default is 0.05.",
    "cache": "Call Llama.reset() before each request, and do not call set_cache().",
    "unexplained": "Pass the GGUF file as --weights to tell a damaged file from wrong arithmetic, "
    "and create Llama with n_gpu_layers=0, flash_attn=False and no type_k or type_v.",
    "constant-token": "Pass the GGUF file as --weights to look for NaN, and create Llama with n_gpu_layers=0. "
    "A GPU build still uses the GPU then, so also try a build made without CMAKE_ARGS.",
}


def load(argument: str, options: dict[str, Any]) -> Backend:
    llama = llama_cpp.Llama(str(Path(argument).expanduser()), **{"n_ctx": _CONTEXT, **options})
    backend = Backend(llama)
    if "n_ctx" not in options:  # A context that the user did not ask for must not outrun the model.
        trained = backend.metadata.get(f"{backend.metadata.get('general.architecture')}.context_length")
        backend.context = min(backend.context, int(trained or _CONTEXT))
    return backend


def adopt(loaded: Any) -> Backend:
    return Backend(loaded)


class Backend:
    def __init__(self, llama: Any) -> None:
        self.llama, self.context, self.metadata = llama, llama.n_ctx(), getattr(llama, "metadata", {})
        self.raw_fields = taken_by(llama.create_completion, _FIELDS)
        self.chat_fields = taken_by(llama.create_chat_completion, _FIELDS)

    def describe(self) -> dict[str, Any]:
        size = llama_cpp.llama_model_size(self.llama.model)
        offers = {"native": ["prompt", "prompt_ids", "stop_token_ids", *self.raw_fields]}
        # With no template in the file and none chosen, it falls back on Llama 2's, whatever the model.
        if "tokenizer.chat_template" in self.metadata or self.llama.chat_format != "llama-2":
            offers["openai"] = ["messages", *self.chat_fields]
        raw, chat = _defaults(self.llama.create_completion), _defaults(self.llama.create_chat_completion)
        return {
            "name": "llama-cpp-python",
            "version": llama_cpp.__version__,
            "served_name": self.llama.model_path,
            "bits": 8 * size / llama_cpp.llama_model_n_params(self.llama.model),
            "weight_file": self.llama.model_path,
            "weight_bytes": size,
            "context_limit": self.context,
            "defaults": {name: value for name, value in raw.items() if chat.get(name) == value},
            "offers": offers,
            "snippet": _SNIPPET,
            "remedies": _REMEDIES,
            "takes_concurrent_requests": False,
        }

    def generate(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._generate_one(request) for request in requests]

    def _generate_one(self, request: dict[str, Any]) -> dict[str, Any]:
        with rejections_as_refusals(), self._watching(request["settings"].get("max_tokens")) as (prompt, ids):
            answer = self._call(request, ids)
            choices = [event["choices"][0] for event in ([answer] if isinstance(answer, dict) else answer)]
        pieces = [
            each.get("text") or (each.get("message") or each.get("delta") or {}).get("content") for each in choices
        ]
        reply = {"text": "".join(filter(None, pieces)), "finish_reason": choices[-1]["finish_reason"]}
        if not ids:  # A custom chat handler need not go through `generate`.
            return reply
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        return {**reply, **counts, "prompt_ids": prompt, "token_ids": ids}

    def _call(self, request: dict[str, Any], ids: list[int]) -> Any:
        settings, ends = request["settings"], request["settings"].get("stop_token_ids")
        if request.get("messages") and not request.get("prompt_ids"):
            if ends:
                raise NotImplementedError("create_chat_completion takes no end tokens")
            arguments = translated(settings, self.chat_fields)
            return self.llama.create_chat_completion(request["messages"], **{**arguments, **request["extra"]})
        arguments = translated(settings, self.raw_fields)
        if ends:
            arguments["stopping_criteria"] = llama_cpp.StoppingCriteriaList([lambda *_: bool(ids) and ids[-1] in ends])
        prompt = request.get("prompt_ids") or request["prompt"]
        return self.llama.create_completion(prompt, **{**arguments, **request["extra"]})

    @contextlib.contextmanager
    def _watching(self, new_tokens: int | None) -> Iterator[tuple[list[int], list[int]]]:
        """The completion methods return no ids, but draw each token from `generate`, where they can be read."""
        prompt: list[int] = []
        ids: list[int] = []
        generate, was_replaced = self.llama.generate, "generate" in vars(self.llama)

        def watched(tokens: list[int], *arguments: Any, **options: Any) -> Iterator[int]:
            refuse_if_too_long(len(tokens), new_tokens, self.context)
            prompt[:] = tokens
            for token in generate(tokens, *arguments, **options):
                ids.append(int(token))
                yield token

        self.llama.generate = watched
        try:
            yield prompt, ids
        finally:
            if was_replaced:
                self.llama.generate = generate
            else:
                del self.llama.generate


def _defaults(method: Any) -> dict[str, float]:
    parameters = inspect.signature(method).parameters
    return {ours: parameters[theirs].default for ours, theirs in taken_by(method, _SAMPLER).items()}
