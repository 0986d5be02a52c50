"""gencheck's own server."""

from typing import Any

from gencheck.engines.servers.openai import OpenAIServer, model_cards, owned_by
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.precision import precision_of_dtype
from gencheck.records.request import Request


class BuiltIn(OpenAIServer):
    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return owned_by(transport, "gencheck")

    def describe(self) -> EngineInfo:
        card = next(iter(model_cards(self.transport)), {})
        return EngineInfo(
            kind="gencheck",
            name="gencheck serve",
            served_name=self.served_name(),
            precision=precision_of_dtype(card.get("dtype")),
            context_limit=card.get("max_model_len"),
            offers={"openai": ["messages", "prompt", "prompt_ids", "stream", "logprobs", *self.fields]},
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        path, body = super().encode(request)
        # A stream is judged by its text, since that is what a client sees of it.
        return path, body | {"return_token_ids": not request.settings.stream}
