"""mlx_lm.server. It lists its download cache as its models, and loads whichever one a request names."""

from itertools import zip_longest
from typing import Any, ClassVar

from gencheck.engines.server import same_names
from gencheck.engines.servers.counted_ids import without_incomplete_ids
from gencheck.engines.servers.openai import OpenAIServer, model_cards
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.readers.openai_reply import token_logprob
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply, TokenLogprob, numbered
from gencheck.records.request import Request

_AS_STARTED = "default_model"
_MOST_LOGPROBS = 10


class MlxLm(OpenAIServer):
    fields: ClassVar[dict[str, str]] = same_names(
        "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"
    ) | same_names("repetition_penalty", "presence_penalty", "frequency_penalty")
    _has_older_logprobs = False
    """Their number is asked for in `logprobs`, and they come as lists of ids. Only a reply shows that."""

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        has_its_cards = all(card.keys() == {"id", "object", "created"} for card in model_cards(transport))
        is_a_list = transport.look_object("/v1/models").get("object") == "list"
        is_healthy = is_a_list and has_its_cards and transport.look_object("/health").get("status") == "ok"
        return is_healthy and not transport.look_object("/openapi.json")  # Small FastAPI servers look the same.

    def describe(self) -> EngineInfo:
        # Its penalties look at the last 20 tokens alone, so they are passed on but not offered.
        offered = [name for name in self.fields if not name.endswith("_penalty")]
        folders = [card["id"] for card in model_cards(self.transport) if str(card["id"]).startswith("/")]
        return EngineInfo(
            kind="mlx-lm",
            name="mlx_lm.server",
            served_name=self.options.served_name or _AS_STARTED,
            checkpoint=self.options.served_name or next(iter(folders), None),
            offers={"openai": ["messages", "prompt", "stream", "logprobs", "tools", "chat_template_kwargs", *offered]},
            remedies={"eos-ignored": "Add {token_id} to eos_token_id in the model's generation_config.json."},
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        path, body = super().encode(no_top_k_as(request, 0))
        # Asked for rivals, it no longer says which token it chose. It drops the connection on OpenAI's integer.
        rivals = min(self.logprobs_for(request), _MOST_LOGPROBS) if _wants_rivals(request) else -1
        return path, body | {"logprobs": rivals if self._has_older_logprobs else True, "top_logprobs": rivals}

    def generate(self, request: Request) -> Reply:
        was_known, reply = self._has_older_logprobs, super().generate(request)
        got_no_rivals = self._has_older_logprobs and not was_known and _wants_rivals(request)
        return super().generate(request) if got_no_rivals else reply

    def decode(self, request: Request, events: list[Any]) -> Reply:
        last = events[-1] if events else {}
        block = (last.get("choices") or [{}])[0].pop("logprobs", None) or {}
        reply = super().decode(request, events)
        self.info.version = str(last.get("system_fingerprint") or "").partition("-")[0] or None
        self._has_older_logprobs |= "token_logprobs" in block
        rows = (
            _older_rows(block, request) if "token_logprobs" in block else list(map(_ranked, block.get("content") or ()))
        )
        reply.token_ids = [row[0]["id"] for row in rows if "id" in row[0]] or None
        reply.logprobs = [_logprob(row, request) for row in rows] if rows and request.settings.logprobs else None
        return without_incomplete_ids(request, reply)


def _wants_rivals(request: Request) -> bool:
    settings = request.settings
    return bool(settings.logprobs and settings.greedy and not (settings.penalised or settings.constrained))


def _ranked(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """They come in no order. Of equal ones it chooses the lowest id."""
    return sorted(entry.get("top_logprobs") or [entry], key=lambda each: (-(each.get("logprob") or 0), each.get("id")))


def _older_rows(block: dict[str, Any], request: Request) -> list[list[dict[str, Any]]]:
    """The chosen token, and then its rivals."""
    tops = block["top_logprobs"] if _wants_rivals(request) else []
    rows = zip_longest(zip(block.get("tokens") or (), block["token_logprobs"], strict=True), tops)
    return [[{"id": token, "logprob": value} for token, value in (chosen, *(top or ()))] for chosen, top in rows]


def _logprob(row: list[dict[str, Any]], request: Request) -> TokenLogprob:
    by_id = request.wants_ids or "token" not in row[0]
    best = {numbered(each.get("id")) if by_id else each["token"]: each.get("logprob") for each in row}
    return token_logprob(*next(iter(best.items())), best)
