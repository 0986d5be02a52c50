"""Text Generation Inference: its own route for raw prompts, which gives token ids, and the OpenAI route for chats."""

from itertools import zip_longest
from typing import Any, ClassVar

from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.counted_ids import without_incomplete_ids
from gencheck.engines.servers.openai import OpenAIServer
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.readers.openai_reply import finish_reason, token_logprob
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply
from gencheck.records.precision import precision_of_dtype
from gencheck.records.request import Request

_SHARED = same_names("temperature", "top_p", "seed", "stop")
_NATIVE = _SHARED | same_names("top_k", "repetition_penalty") | {"max_tokens": "max_new_tokens"}
_CHAT = _SHARED | same_names("max_tokens")
_MOST_LOGPROBS = 5  # Its default --max-top-n-tokens.

_REMEDIES = {
    "eos-ignored": "List {end_ids} under eos_token_id in the model's generation_config.json, and restart TGI.",
    "stop-string": "TGI matches a stop string only where a token ends, and leaves it in the text; cut the reply at "
    "the string yourself.",
    "rope-base": "Check that the served config.json has rope_theta {declared:.0f}.",
    "rope-scale": "Start TGI without --rope-scaling and --rope-factor.",
    "bos": "TGI's /generate always adds the tokenizer's special tokens; send the prompt without its BOS.",
    "chat-template": "Start TGI without --tokenizer-config-path, so that it uses the model's own template.",
    "repetition-penalty": 'Send "repetition_penalty": 1.0 to /generate, and no "presence_penalty" in chats.',
    "top-k": 'Send no "top_k"; TGI rejects 0.',
    "top-p": 'Send no "top_p"; TGI rejects 1.0.',
    "prompt-truncated": 'Send no "truncate", and start TGI with a larger --max-input-tokens.',
    "cache": "Start TGI with PREFIX_CACHING=0 until it is mended.",
    "batching": "Start TGI with --max-batch-size 1 until it is mended.",
    "unexplained": "Try TGI with --cuda-graphs 0, and without --quantize and --kv-cache-dtype.",
}


class Tgi(OpenAIServer):
    # TGI's penalties are not OpenAI's, so they are passed on but not offered.
    fields: ClassVar[dict[str, str]] = _CHAT | same_names("presence_penalty", "frequency_penalty")

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        about = transport.look_object("/info")
        # Releases from before the `router` key are told from the embedding server by a limit on generation.
        return {"model_id", "model_sha"} <= set(about) and ("router" in about or "max_stop_sequences" in about)

    def describe(self) -> EngineInfo:
        about = self.transport.look_object("/info")
        name = self.options.served_name
        self._adapter = None if name in ("tgi", about.get("model_id")) else name  # As its chat route reads the name.
        return EngineInfo(
            kind="tgi",
            name="TGI",
            version=about.get("version"),
            served_name=self.options.served_name or about.get("model_id"),
            checkpoint=None if self._adapter else about.get("model_id"),
            dtype=precision_of_dtype(about.get("model_dtype")),
            context_limit=about.get("max_total_tokens"),
            offers={
                "native": ["prompt", "stream", "logprobs", *_NATIVE],
                "openai": ["messages", "images", "stream", "logprobs", *_CHAT],
            },
            remedies=_REMEDIES,
            stops_on_text=False,
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        spelled, most = _without_rejected_values(request), request.settings.top_logprobs
        most = most and min(most, _MOST_LOGPROBS)
        if self.info.route_for(request) == "openai":
            return super().encode(spelled.but(top_logprobs=most))
        settings = spelled.settings
        parameters = {"details": True, **translated(settings, _NATIVE | same_names("frequency_penalty"))}
        if settings.temperature is not None:
            parameters["do_sample"] = settings.temperature > 0
        if settings.temperature == 0:
            del parameters["temperature"]
        if most:
            parameters["top_n_tokens"] = most
        if self._adapter:
            parameters["adapter_id"] = self._adapter
        if settings.json_schema:
            parameters["grammar"] = {"type": "json", "value": settings.json_schema}
        path = "/generate_stream" if settings.stream else "/generate"
        return path, {"inputs": request.prompt, "parameters": parameters}

    def decode(self, request: Request, events: list[Any]) -> Reply:
        if self.info.route_for(request) == "openai":
            return super().decode(request, events)
        details = (events[-1].get("details") if events else None) or {}
        if request.settings.stream:
            tokens = [event["token"] for event in events]
            text = "".join(token["text"] for token in tokens if not token.get("special"))
        else:
            tokens, text = details.get("tokens") or [], events[0]["generated_text"]
        tops = [{rival["text"]: rival["logprob"] for rival in top} for top in details.get("top_tokens") or []]
        pairs = zip_longest(tokens, tops[: len(tokens)])
        logprobs = [token_logprob(token.get("text"), token.get("logprob"), top) for token, top in pairs]
        reply = Reply(
            text=text,
            token_ids=[token["id"] for token in tokens] or None,
            finish_reason=finish_reason(details.get("finish_reason")),
            prompt_tokens=details.get("input_length"),
            completion_tokens=details.get("generated_tokens"),
            logprobs=logprobs if request.settings.logprobs and logprobs else None,
        )
        return without_incomplete_ids(request, reply)


def _without_rejected_values(request: Request) -> Request:
    """TGI rejects the neutral top-k and top-p, and any other value of either turns sampling on."""
    settings = request.settings
    if settings.temperature == 0:
        request = request.but(top_k=None, top_p=None)
    elif settings.top_p == 1:
        request = request.but(top_p=None)
    # Even a presence penalty of 0 becomes a repetition penalty.
    return no_top_k_as(request, None).but(presence_penalty=settings.presence_penalty or None)
