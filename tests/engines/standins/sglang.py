"""SGLang's /generate and OpenAI routes."""

from tests.engines.standins.loopback import Answer, event_stream
from tests.engines.standins.models import only, pieces_of, renamed, scripted
from tests.engines.standins.openai_shape import ROUTES, model_list, openai_answer, prompt_of

_SHARED = ("temperature", "top_p", "min_p", "repetition_penalty", "stop", "stop_token_ids", "ignore_eos")


def sglang(generate=scripted, **started):
    """`started` adds to the server's arguments, as /server_info lists them."""
    about = {"/v1/models": model_list("sglang", max_model_len=8192), "/server_info": {"version": "1.0.1", **started}}

    def respond(method, path, body):
        if method == "GET":
            return about.get(path)
        fields = body.get("sampling_params", body)
        if fields.get("top_k") == 0:
            return Answer({"error": {"message": "top_k is neither -1 nor positive"}}, 400)
        settings = only(fields, *_SHARED) | {"top_k": max(fields.get("top_k", 0), 0)}
        if path in ROUTES:
            result = generate(prompt_of(body), settings | only(body, "max_tokens"))
            ids = {"response_token_ids" if "messages" in body else "token_ids": result["token_ids"]}
            ids["prompt_token_ids"] = result.get("prompt_ids")
            return openai_answer(body, result, **(ids if body.get("return_token_ids") else {}))
        if path != "/generate":
            return None
        settings |= {"max_tokens": 128} | renamed(fields, {"max_new_tokens": "max_tokens", "sampling_seed": "seed"})
        result = generate(body["text"], settings)
        count = len(result["token_ids"])
        if not body.get("stream"):
            return _event(body, result, 0, count)
        incremental = started.get("incremental_streaming_output")
        return event_stream([_event(body, result, n if incremental else 0, n + 1) for n in range(count)], done=True)

    return respond


def _event(body, result, start, end):
    ids, pieces = result["token_ids"], pieces_of(result)
    last = end == len(ids)
    meta = {
        "finish_reason": {"type": result["finish_reason"]} if last else None,
        "prompt_tokens": len(result.get("prompt_ids", [])),
        "completion_tokens": end,
    }
    if body.get("return_logprob"):
        texts = [*pieces, *[""] * len(ids)] if body.get("return_text_in_logprobs") else [None] * len(ids)
        meta["output_token_logprobs"] = [[-0.5, ids[n], texts[n]] for n in range(start, end)]
    return {"text": "".join(pieces[start : None if last else end]), "output_ids": ids[start:end], "meta_info": meta}
