"""DeepSpeed-MII's REST gateway and OpenAI server.

`eos` is the tokenizer's EOS, the one token on which MII stops. Name another than the one that ends the model's turns
(END_OF_TEXT for SmolLM2), and the reply never stops.
"""

from tests.engines.standins.loopback import Answer
from tests.engines.standins.models import END_OF_TURN, chatml, only, pieces_of, renamed, scripted
from tests.engines.standins.openai_shape import MODEL, ROUTES, model_list, openai_answer, prompt_of

DEPLOYMENT = "deployment"
_CRASH = Answer({"message": "Internal Server Error"}, 500)


def mii_gateway(generate=scripted, eos=END_OF_TURN, deployment=DEPLOYMENT):
    def respond(method, path, body):
        if method == "GET":
            return "ok" if path == "/healthz" else None
        if path != f"/mii/{deployment}":
            return None
        fields = {name: value for name, value in body.items() if name != "prompts"}
        if _fails(fields):
            return _CRASH
        return [
            {
                "generated_text": result["text"],
                "prompt_length": len(result.get("prompt_ids", [])),
                "generated_length": len(result["token_ids"]),
                "finish_reason": result["finish_reason"],
            }
            for result in (generate(prompt, _settings(fields, eos)) for prompt in body["prompts"])
        ]

    return respond


def mii_openai(generate=scripted, eos=END_OF_TURN, template=chatml):
    """`template` renders a list of messages."""

    def respond(method, path, body):
        if method == "GET":
            return {"/v1/models": model_list("deepspeed-mii"), "/health": {"status": "ok"}}.get(path)
        if path not in ROUTES:
            return None
        if body.get("model") != MODEL:
            return Answer({"object": "error", "message": "Model not found.", "code": 40301}, 400)
        fields = {"temperature": 0.7, "max_new_tokens": body.get("max_tokens", 128)}
        fields |= only(body, "temperature", "top_p", "top_k", "stop")
        if isinstance(fields.get("stop"), list):
            fields["stop"] = fields["stop"][0]
        if _fails(fields):
            return _CRASH
        result = generate(prompt_of(body, template), _settings(fields, eos))
        if result["finish_reason"] == "stop":
            result = result | {"pieces": [*pieces_of(result), fields.get("stop", eos)]}
        return openai_answer(body, result)

    return respond


def _fails(fields):
    too_low = any(fields.get(name, 1) <= 0 for name in ("temperature", "top_k", "top_p"))
    return too_low or any(value is None or isinstance(value, list) for value in fields.values())


def _settings(fields, eos):
    settings = {"temperature": 1.0, "top_p": 0.9, "ignore_eos": True, "skip_special_tokens": False}
    settings |= only(fields, "temperature", "top_k", "top_p") | renamed(fields, {"max_new_tokens": "max_tokens"})
    if not fields.get("ignore_eos"):
        settings["stop_tokens"] = [fields.get("stop", eos)]
    return settings if fields.get("do_sample", True) else settings | {"temperature": 0}
