"""mlx_lm.server, which lists its download cache and is strict about types."""

from tests.engines.standins.loopback import Answer
from tests.engines.standins.models import only, scripted
from tests.engines.standins.openai_shape import openai_answer, prompt_of


def mlx_lm(cached, generate=scripted):
    models = {"object": "list", "data": [{"id": name, "object": "model", "created": 1} for name in cached]}

    def respond(method, path, body):
        if method == "GET":
            return {"/v1/models": models, "/health": {"status": "ok"}}.get(path)
        if (
            not isinstance(body.get("logprobs", False), bool)
            or body.get("top_logprobs", 0) > 11
            or body.get("top_k", 0) < 0
        ):
            return Answer("the real one drops the connection", 500)
        return openai_answer(body, generate(prompt_of(body), only(body, "max_tokens", "temperature")))

    return respond
