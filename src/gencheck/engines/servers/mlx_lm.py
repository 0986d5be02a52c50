"""mlx_lm.server. It lists its download cache as its models, and loads whichever one a request names."""

from typing import Any, ClassVar

from gencheck.engines.server import same_names
from gencheck.engines.servers.openai import OpenAIServer, model_cards
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.request import Request

_AS_STARTED = "default_model"
_MOST_LOGPROBS = 10


class MlxLm(OpenAIServer):
    fields: ClassVar[dict[str, str]] = same_names(
        "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"
    ) | same_names("repetition_penalty", "presence_penalty", "frequency_penalty")

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        has_its_cards = all(card.keys() == {"id", "object", "created"} for card in model_cards(transport))
        is_a_list = transport.look_object("/v1/models").get("object") == "list"
        is_healthy = is_a_list and has_its_cards and transport.look_object("/health").get("status") == "ok"
        return is_healthy and not transport.look_object("/openapi.json")  # Small FastAPI servers look the same.

    def describe(self) -> EngineInfo:
        # Its penalties look at the last 20 tokens alone, so they are passed on but not offered.
        offered = [name for name in self.fields if not name.endswith("_penalty")]
        return EngineInfo(
            kind="mlx-lm",
            name="mlx_lm.server",
            served_name=self.options.served_name or _AS_STARTED,
            offers={"openai": ["messages", "prompt", "stream", "logprobs", "tools", "chat_template_kwargs", *offered]},
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        path, body = super().encode(no_top_k_as(request, 0))
        if request.settings.logprobs:  # It drops the connection on OpenAI's integer, and on a larger count.
            body |= {"logprobs": True, "top_logprobs": min(request.settings.top_logprobs or 1, _MOST_LOGPROBS)}
        return path, body
