"""OpenAI servers that reject unknown fields: trtllm-serve, and vLLM as of 0.6.3."""

from tests.engines.standins.loopback import Answer
from tests.engines.standins.models import only, scripted
from tests.engines.standins.openai_shape import ROUTES, model_list, openai_answer, prompt_of

_SETTINGS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
    *("min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_FIELDS = {"model", "prompt", "messages", "stream", "n", *_SETTINGS}


def trtllm_serve(generate=scripted):
    def respond(method, path, body):
        if method == "GET":
            return {"/v1/models": model_list("tensorrt_llm"), "/version": {"version": "0.20.0"}, "/health": ""}.get(
                path
            )
        if path not in ROUTES:
            return None
        if unknown := set(body) - _FIELDS - {"detokenize"}:
            return Answer({"error": f"Extra inputs are not permitted: {sorted(unknown)}"}, 400)
        if body.get("top_k", 0) < 0:
            return _flat_error("top_k is negative")
        return openai_answer(body, generate(prompt_of(body), only(body, *_SETTINGS)), token_ids=None)

    return respond


def old_vllm(generate=scripted, version="0.6.3"):
    def respond(method, path, body):
        if method == "GET":
            return {"/v1/models": model_list("vllm", max_model_len=8192), "/version": {"version": version}}.get(path)
        if path == "/tokenize":
            return {"tokens": generate(prompt_of(body), {"max_tokens": 1}).get("prompt_ids")}
        if path not in ROUTES:
            return None
        if unknown := set(body) - _FIELDS - {"stream_options", "logprobs", "top_logprobs", "logit_bias"}:
            return _flat_error(f"Extra inputs are not permitted: {sorted(unknown)}")
        if body.get("top_k") == 0:
            return _flat_error("top_k is neither -1 nor positive")
        settings = only(body, *_SETTINGS) | {"top_k": max(body.get("top_k", 0), 0)}
        return openai_answer(body, generate(prompt_of(body), settings))

    return respond


def _flat_error(message):
    return Answer({"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": 400}, 400)
