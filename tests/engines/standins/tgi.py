"""Text Generation Inference's /generate, /generate_stream and chat route."""

from itertools import zip_longest

from tests.engines.standins.loopback import Answer, event_stream
from tests.engines.standins.models import END_OF_TURN, only, pieces_of, renamed, scripted
from tests.engines.standins.openai_shape import MODEL, openai_answer, prompt_of

_INFO = {
    "model_id": MODEL,
    "model_sha": None,
    "router": "text-generation-router",
    "version": "3.3.6",
    "max_total_tokens": 8192,
}
_WARPERS = ("temperature", "top_k", "top_p")


def tgi(generate=scripted):
    def respond(method, path, body):
        if method == "GET":
            return {"/info": _INFO, "/health": ""}.get(path)
        if path == "/v1/chat/completions":
            greedy = body.get("temperature") == 0
            fields = only(body, "top_p", "seed", "stop", *([] if greedy else ["temperature"]))
            fields |= {"do_sample": not greedy, "max_new_tokens": body.get("max_tokens")}
            return _rejection(fields) or openai_answer(body, generate(prompt_of(body), _settings(fields)))
        if path not in ("/generate", "/generate_stream"):
            return None
        fields = body.get("parameters", {"do_sample": True})
        return _rejection(fields) or _answer(generate(body["inputs"], _settings(fields)), fields, path != "/generate")

    return respond


def _rejection(fields):
    if fields.get("temperature", 1) <= 0 or fields.get("top_k", 1) <= 0 or not 0 < fields.get("top_p", 0.5) < 1:
        return Answer({"error": "Input validation error: out of range", "error_type": "validation"}, 422)
    return None


def _settings(fields):
    settings = only(fields, *_WARPERS, "repetition_penalty", "seed", "stop")
    samples = fields.get("do_sample") or fields.get("temperature", 1) != 1 or {"top_k", "top_p"} & set(fields)
    return settings | renamed(fields, {"max_new_tokens": "max_tokens"}) | ({} if samples else {"temperature": 0})


def _answer(result, fields, stream):
    tokens = [
        {"id": token, "text": END_OF_TURN if text is None else text, "logprob": -0.5, "special": text is None}
        for token, text in zip_longest(result["token_ids"], pieces_of(result))
    ]
    reason = {"stop": "eos_token", "length": "length"}[result["finish_reason"]]
    details = {"finish_reason": reason, "generated_tokens": len(tokens)}
    whole = {"generated_text": result["text"]}
    if fields.get("details"):
        whole["details"] = details if stream else details | {"tokens": tokens}
    if not stream:
        return whole
    events = [{"index": n + 1, "token": token, "generated_text": None} for n, token in enumerate(tokens)]
    return event_stream([*events[:-1], events[-1] | whole])
