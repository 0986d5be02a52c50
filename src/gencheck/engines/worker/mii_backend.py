"""DeepSpeed-MII's pipeline, or the client of a deployment."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import mii

from .common import in_batches, refuse_if_too_long, rejections_as_refusals, same_names, translated

_FIELDS = {**same_names("temperature", "top_k", "top_p", "ignore_eos"), "max_tokens": "max_new_tokens"}
_PIPELINE_CURE = (
    "Pass stop={end_tokens} with the prompts: MII knows only the tokenizer's end token, which `stop` replaces."
)
_CLIENT_CURE = 'Pass stop="{token}" to generate(): a client can send only one, and it replaces the usual end token.'
_SNIPPET = """import mii

print(mii.pipeline(model)([prompt], max_new_tokens=max_tokens, do_sample=False)[0])"""
_REMEDIES = {
    "top-p": "Pass top_p=1.0 with the prompts; MII's default is 0.9.",
    "rope-scale": "MII skips some kinds of rope_scaling, LongRoPE among them: use a variant of the model "
    "that has none, or another engine.",
    "bos": "Leave the BOS token out of the prompt's text: MII always adds the tokenizer's special tokens.",
}


def load(argument: str, options: dict[str, Any]) -> Backend:
    with _remote_code(options.pop("trust_remote_code", False)), _on_loopback():
        return Backend(mii.pipeline(argument, **options))


def adopt(loaded: Any) -> Backend:
    return Backend(loaded)


@contextlib.contextmanager
def _remote_code(trusted: bool) -> Iterator[None]:
    """MII always runs a model's own code, and has no option to turn that off."""
    import transformers

    def overruled(original: Any) -> Any:
        return lambda *names, **options: original(*names, **{**options, "trust_remote_code": trusted})

    with contextlib.ExitStack() as stack:
        for loader in (transformers.AutoConfig, transformers.AutoTokenizer):
            stack.enter_context(mock.patch.object(loader, "from_pretrained", overruled(loader.from_pretrained)))
        yield


def _on_loopback() -> Any:
    """Its pipeline publishes every prompt on all interfaces, though only ranks on this machine subscribe."""
    if not (zmq := sys.modules.get("zmq")):
        return contextlib.nullcontext()
    bind = zmq.Socket.bind
    return mock.patch.object(zmq.Socket, "bind", lambda self, url: bind(self, url.replace("//*:", "//127.0.0.1:")))


class Backend:
    def __init__(self, engine: Any) -> None:
        self.engine, self.is_client = engine, hasattr(engine, "mii_config")
        self.config = engine.mii_config.model_conf if self.is_client else engine.model_config
        self.context = self.config.max_length if self.is_client else engine.max_length

    def describe(self) -> dict[str, Any]:
        return {
            "name": "DeepSpeed-MII",
            "version": mii.__version__.strip(),
            "served_name": self.config.model_name_or_path,
            "context_limit": self.context,
            "offers": {"native": ["prompt", "stop_tokens", *_FIELDS]},
            "snippet": _SNIPPET,
            "remedies": {"eos-ignored": _CLIENT_CURE if self.is_client else _PIPELINE_CURE, **_REMEDIES},
            "stops_on_text": False,
            "takes_mixed_settings": False,
        }

    def generate(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return in_batches(requests, self._generate_batch)

    def _generate_batch(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        prompts, settings = [request["prompt"] for request in requests], requests[0]["settings"]
        if not self.is_client:  # A pipeline keeps the rest of a rejected batch, and mixes it into the next one.
            longest = max(len(self.engine.tokenizer.encode(prompt)) for prompt in prompts)
            refuse_if_too_long(longest, settings.get("max_tokens"), self.context)
        with rejections_as_refusals():
            responses = self.engine(prompts, **{**self._arguments(settings), **requests[0]["extra"]})
        return [self._reply(response, settings) for response in responses]

    def _arguments(self, settings: dict[str, Any]) -> dict[str, Any]:
        arguments = translated(settings, _FIELDS)
        if arguments.get("top_k", 1) <= 0:
            del arguments["top_k"]
        if arguments.get("temperature") == 0:
            del arguments["temperature"]
            arguments["do_sample"] = False
        if settings.get("stop_tokens"):  # gRPC carries no lists.
            arguments["stop"] = settings["stop_tokens"][0] if self.is_client else settings["stop_tokens"]
        return arguments

    def _reply(self, response: Any, settings: dict[str, Any]) -> dict[str, Any]:
        reason = getattr(response.finish_reason, "value", response.finish_reason)
        if reason == "length" and response.generated_length < settings.get("max_tokens", 0):
            refuse_if_too_long(response.prompt_length, settings["max_tokens"], self.context)
        return {
            "text": response.generated_text,
            "finish_reason": reason,
            "prompt_tokens": response.prompt_length,
            "completion_tokens": response.generated_length,
        }
