"""Triton with the TensorRT-LLM backend: the ensemble, the BLS model and the LLM-API model.

Triton takes an unknown scalar without complaint, and names differ between releases. So each setting goes under the
name that the model's own list of inputs has for it.
"""

from typing import Any, ClassVar
from urllib.parse import quote

from gencheck.engines.server import translated
from gencheck.engines.servers.routed import RoutedServer
from gencheck.engines.servers.spelling import greedy_as_top_k, no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.readers.echo import echo_length
from gencheck.readers.openai_reply import finish_reason
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Reply
from gencheck.records.request import PENALTIES, Request

_INNER = "tensorrt_llm"
_USUAL_MODELS = ("ensemble", "tensorrt_llm_bls", _INNER)
_LLM_API = "sampling_param_"
_SPELLINGS = {
    **{name: (name, _LLM_API + name) for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p", *PENALTIES)},
    "seed": ("seed", "random_seed", _LLM_API + "seed"),
    "min_tokens": ("min_tokens", "min_length"),
    "stop": ("stop_words", _LLM_API + "stop"),
    "stop_token_ids": ("end_id",),
    "stream": ("stream", "streaming"),
}
_NO_ECHO = ("exclude_input_in_output", _LLM_API + "exclude_input_from_output")
_OBSERVING = (*_NO_ECHO, "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")

_REMEDIES = {
    "eos-ignored": 'Send "end_id": {token_id} with every request. It takes one id; put any other end token in '
    '"stop_words".',
    "eos-padding": 'Send "end_id" and "pad_id", and set skip_special_tokens to true in the postprocessing model\'s '
    "config.pbtxt.",
    "stop-string": 'TensorRT-LLM matches a stop word as the tokens that it makes on its own. Add to "stop_words" the '
    "forms that it takes in the text, such as with a leading space.",
    "bos": "Set add_special_tokens to {should_add} in the preprocessing model's config.pbtxt.",
    "tokenizer": "Point tokenizer_dir at the model's own files, in the preprocessing and postprocessing config.pbtxt.",
    "rope-base": "Convert the checkpoint again with rotary_base {declared:.0f}, and build the engine again.",
    "rope-scale": "Convert the checkpoint again with the model's own rotary_scaling, and build the engine again.",
    "attention-window": "Raise or remove max_attention_window_size in the tensorrt_llm model's config.pbtxt.",
    "repetition-penalty": 'Send "repetition_penalty": 1.0.',
    "temperature": 'Send "top_k": 0 and "top_p": 1.0 with the temperature; without them it decodes greedily.',
    "top-k": 'Send "top_k": 0 and "top_p": 1.0; without them it decodes greedily.',
    "top-p": 'Send "top_p": 1.0.',
    "stream-mismatch": "Stream from tensorrt_llm_bls with accumulate_tokens set to true; otherwise each token is "
    "decoded on its own, which loses spaces and splits characters.",
    "cache": "Set enable_kv_cache_reuse to false in the tensorrt_llm model's config.pbtxt.",
}
_LLM_API_REMEDIES = {
    "eos-ignored": 'Send "sampling_param_stop": ["{token}"], or make {token} the eos_token in the served '
    "tokenizer_config.json; this model takes no end_id.",
    "top-k": 'Send "sampling_param_top_k": 0.',
    "top-p": 'Send "sampling_param_top_p": 1.0.',
    "rope-base": "Check that the config.json of the model named in model.yaml has rope_theta {declared:.0f}.",
    "cache": "Set kv_cache_config.enable_block_reuse to false in model.yaml.",
}


class Triton(RoutedServer):
    route: ClassVar[str] = r"/v2/models/([^/]+)(?:/versions/\d+)?(?:/generate(?:_stream)?)?"

    @classmethod
    def recognises_root(cls, transport: Transport) -> bool:
        return transport.look_object("/v2").get("name") == "triton"

    def describe(self) -> EngineInfo:
        name = self._choose_model()
        inputs, config = self._inputs(name), self._config(name)
        self._names = _input_names(inputs)
        llm_api = self._names["max_tokens"].startswith(_LLM_API)
        # The first releases refuse a request without their word lists.
        required = {entry.get("name") for entry in config.get("input", []) if entry.get("optional") is False}
        self._always: dict[str, Any] = dict.fromkeys(sorted(required & {"bad_words", "stop_words"}), "")
        self._always |= {flag: True for flag in _OBSERVING if flag in inputs}
        self._cumulative = llm_api or bool(_switch(config, "accumulate_tokens"))
        # None: the request cannot turn the echo off, and the deployment does not say whether it does.
        self._omits_prompt = bool(inputs & set(_NO_ECHO)) or _switch(self._config(_INNER), "exclude_input_in_output")
        streams = _is_decoupled(config) or ("ensemble_scheduling" in config and _is_decoupled(self._config(_INNER)))
        return EngineInfo(
            kind="triton",
            name="Triton with TensorRT-LLM",
            version=self.transport.look_object("/v2").get("version"),
            served_name=name,
            offers={"native": ["prompt", *(setting for setting in self._names if streams or setting != "stream")]},
            remedies=_LLM_API_REMEDIES if llm_api else _REMEDIES,
            gives_finish_reason="return_finish_reason" in inputs,
            stops_on_text=False,
        )

    def _choose_model(self) -> str:
        asked = self.options.served_name
        usual = next(filter(self._takes_text, [asked] if asked else _USUAL_MODELS), None)
        if usual:
            return usual
        served = list(filter(self._takes_text, dict.fromkeys([*_USUAL_MODELS, *self._listed_models()])))
        if not served:
            raise GencheckError(
                f"{self.transport.url} has no model with TensorRT-LLM's text_input and max_tokens; load its ensemble, "
                "or name the model with --served-name."
            )
        return str(self.choose_served_name(served))

    def _listed_models(self) -> list[str]:
        index = self.transport.post_if_offered("/v2/repository/index", {"ready": True})
        return [str(entry.get("name")) for entry in index if isinstance(entry, dict)] if isinstance(index, list) else []

    def _takes_text(self, model: str) -> bool:
        inputs = self._inputs(model)
        return "text_input" in inputs and "max_tokens" in _input_names(inputs)

    def _inputs(self, model: str) -> set[str]:
        return {entry.get("name") for entry in self.transport.look_object(_path(model)).get("inputs", [])}

    def _config(self, model: str) -> dict[str, Any]:
        return self.transport.look_object(_path(model) + "/config")

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        settings = no_top_k_as(greedy_as_top_k(request), 0).settings
        body = {"text_input": request.prompt, **self._always, **translated(settings, self._names)}
        if ids := body.pop("end_id", None):
            body["end_id"] = ids[0]
        action = "/generate_stream" if settings.stream else "/generate"
        return _path(str(self.info.served_name)) + action, {name: value for name, value in body.items() if value != []}

    def decode(self, request: Request, events: list[Any]) -> Reply:
        last = events[-1] if events else {}
        texts = [_first(event["text_output"]) for event in events]
        text = "".join(texts[-1:] if self._cumulative else texts)
        echo = 0 if self._omits_prompt else echo_length(request.prompt or "", text)
        # A stream may leave the prompt out even where a whole reply holds it.
        if echo is None and self._omits_prompt is False and not request.settings.stream:
            problem = "the echoed prompt cannot be told from the output; set exclude_input_in_output in config.pbtxt"
            return Reply(error=problem, refused=True)
        return Reply(
            text=text[echo or 0 :],
            finish_reason=finish_reason(_first(last.get("finish_reason"))),
            prompt_tokens=last.get("num_input_tokens"),
            completion_tokens=None if request.settings.stream else last.get("num_output_tokens"),
        )


def _path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def _input_names(inputs: set[str]) -> dict[str, str]:
    """For each setting that the model takes, the input that carries it."""
    return {setting: name for setting, names in _SPELLINGS.items() for name in reversed(names) if name in inputs}


def _is_decoupled(config: dict[str, Any]) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def _switch(config: dict[str, Any], name: str) -> bool | None:
    """A true-or-false parameter of config.pbtxt; None if it is not listed."""
    entry = config.get("parameters", {}).get(name)
    return None if entry is None else entry.get("string_value", "").lower() in ("true", "1", "yes", "t")


def _first(output: Any) -> Any:
    """An output is a scalar, or a list with one entry a beam."""
    return (output[0] if output else "") if isinstance(output, list) else output
