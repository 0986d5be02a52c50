"""The two OpenAI routes, for the stand-ins that have them."""

from tests.engines.standins.loopback import event_stream
from tests.engines.standins.models import chatml, pieces_of

ROUTES = ("/v1/completions", "/v1/chat/completions")
MODEL = "model"


def model_list(owner, **card):
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": owner, **card}]}


def prompt_of(body, template=chatml):
    return template(body["messages"]) if "messages" in body else body["prompt"]


def openai_answer(body, result, **in_choice):
    def choice(text, reason, key):
        content = {key: {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        return {"index": 0, **content, "finish_reason": reason}

    usage = {"prompt_tokens": len(result.get("prompt_ids", [])), "completion_tokens": len(result["token_ids"])}
    if not body.get("stream"):
        return {"choices": [choice(result["text"], result["finish_reason"], "message") | in_choice], "usage": usage}
    steps = [*((piece, None) for piece in pieces_of(result)), ("", result["finish_reason"])]
    events = [{"choices": [choice(text, reason, "delta")]} for text, reason in steps]
    if body.get("stream_options", {}).get("include_usage"):
        events.append({"choices": [], "usage": usage})
    return event_stream(events, done=True)
