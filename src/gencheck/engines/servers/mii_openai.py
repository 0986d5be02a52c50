"""DeepSpeed-MII's OpenAI entry point. It always samples, and counts tokens by tokenising the text again."""

from typing import Any, ClassVar

from gencheck.engines.server import same_names
from gencheck.engines.servers.mii_base import MiiServer, mii_info, stop_field
from gencheck.engines.servers.openai import OpenAIServer, owned_by
from gencheck.engines.servers.spelling import greedy_as_top_k, no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.request import Request

_OFFERED = same_names("max_tokens", "temperature", "top_k", "top_p")


class MiiOpenAI(MiiServer, OpenAIServer):
    fields: ClassVar[dict[str, str]] = _OFFERED | same_names("min_tokens", "n", "presence_penalty", "frequency_penalty")

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        return owned_by(transport, "deepspeed-mii")

    def describe(self) -> EngineInfo:
        return mii_info(
            kind="mii-openai",
            name="DeepSpeed-MII's OpenAI server",
            served_name=self.served_name(),
            offers={"openai": ["messages", "prompt", "stream", "stop_tokens", *_OFFERED]},
            counts_are_exact=False,
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        path, body = super().encode(no_top_k_as(greedy_as_top_k(request), None))
        return path, body | stop_field(request)
