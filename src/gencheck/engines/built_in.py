"""gencheck's own server."""

from gencheck.engines.openai import OpenAIServer, model_cards, owned_by
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.precision import precision_of_dtype


class BuiltIn(OpenAIServer):
    """It is judged from its text alone, as the least helpful server would be."""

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
