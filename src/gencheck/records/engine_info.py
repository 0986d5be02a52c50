"""What is known about the engine under test."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.precision import Precision, precision_of_dtype, precision_of_scheme
from gencheck.records.request import Request, Route

_CACHE_OPTIONS = {
    **dict.fromkeys(("ctk", "cache_type_k", "type_k"), ("keys",)),
    **dict.fromkeys(("ctv", "cache_type_v", "type_v"), ("values",)),
    **dict.fromkeys(("kv_cache_dtype", "cache_dtype", "ollama_kv_cache_type"), ("keys", "values")),
}
_GGML_TYPES = {"2": "q4_0", "3": "q4_1", "6": "q5_0", "7": "q5_1", "8": "q8_0"}
_QUANTISED = re.compile(r"[a-z_][2-8](?!\d)(?<!32)")  # As in nvfp4, q5_0 and turboquant_k8v4.
_PARSERS = {"tool": "tool_call_parser", "reasoning": "reasoning_parser"}


class EngineInfo(Record):
    kind: str = "unknown"
    name: str = "the engine"
    version: str | None = None
    target: str = ""
    served_name: str | None = None
    precision: Precision | None = None
    """As the engine reports it, or as its size implies."""
    checkpoint: str | None = None
    """The folder or Hugging Face name that it loaded, if it says."""
    quantisation: str | None = None
    """The method that it was started with, or found in the checkpoint."""
    dtype: Precision | None = None
    """The type that it was started with. A quantised checkpoint overrides that."""
    parsers: dict[str, str] = Field(default_factory=dict)
    """For `tool` and `reasoning`: the name of its parser, if it says."""
    kv_cache: dict[str, str] = Field(default_factory=dict)
    """For `keys` and `values`: the type to which it says that it quantises them, such as `q4_0` or `fp8`."""
    model_names: list[str] = Field(default_factory=list)
    """What the metadata of its weight file calls the model."""
    has_adapter: bool = False
    """A LoRA adapter is applied, so its names and its weight file are only the base model's."""
    weight_file: str | None = None
    """The GGUF file that it serves, if it says."""
    weight_bytes: int | None = None
    parameters: int | None = None
    context_limit: int | None = None
    cache_block: int | None = None
    """In tokens. A shorter prefix is never cached."""
    defaults: dict[str, float] = Field(default_factory=dict)
    """Sampling defaults that the engine itself reports."""
    offers: dict[Route, list[str]] = Field(default_factory=dict)
    """For each route, the preferred one first: `messages`, `prompt`, `prompt_ids`, `tools`, `images` and settings.

    `forced` means that a given text can be put through its parser, and `prefill` that this costs no generation.
    """
    remedies: dict[str, str] = Field(default_factory=dict)
    """For a finding id, what to do on this engine. `{name}` stands for one of the finding's params.

    `tool-parser` and `reasoning-parser` say how to turn those on, if the engine can run without them.
    """
    constructor: list[str] = Field(default_factory=list)
    """The options that a library engine was made with."""
    snippet: str | None = None
    """Python that prints a greedy reply from this library, given `model`, `prompt` and `max_tokens`."""
    gives_finish_reason: bool = True
    counts_are_exact: bool = True
    """False where the usage counts are known not to come from the tokens that the model saw."""
    stops_on_text: bool = True
    """False where stop strings are matched as token sequences, so that some cannot match."""
    takes_mixed_settings: bool = True
    """False where requests in flight together must all have the same settings."""
    takes_concurrent_requests: bool = True
    batches_continuously: bool = False
    """Requests that are in flight together take hardly longer than one."""
    renders_in_code: bool = False
    """For some models it has a program that stands in for the chat template. It reports the prompt's ids."""
    slow_to_launch: bool = False
    """Each batch of requests starts the engine anew."""
    largest_batch: int | None = None
    """How many prompts one launch can take."""
    was_launched: bool = False
    """By gencheck, which has read its flags."""
    needs_key: bool = False
    headers: list[str] = Field(default_factory=list)
    """The names of the user's own headers."""

    def can(self, *features: str, route: Route | None = None) -> bool:
        return any(set(features) <= set(offered) for name, offered in self.offers.items() if route in (None, name))

    def route_for(self, request: Request) -> Route:
        """The route that the request names, else the one that can take most of it."""
        if request.route:
            return request.route
        form = "messages" if request.messages else "prompt"
        wanted = request.features | ({"prompt_ids"} if request.prompt_ids else set())
        return min(self.offers, key=lambda name: (form not in self.offers[name], len(wanted - set(self.offers[name]))))


def names_in_metadata(header: Mapping[str, Any]) -> list[str]:
    """What a GGUF header calls its model. `general.base_model` is left out, since it names a fine-tune's parent."""
    keys = ("source.huggingface.repository", "source.repo_url", "repo_url", "name")
    parts = [header.get(f"general.{key}") for key in ("basename", "size_label", "finetune", "version")]
    names = [
        *(header.get(f"general.{key}") for key in keys),
        "-".join(map(str, filter(None, parts))) if parts[0] else "",
    ]
    return [str(name).removeprefix("https://huggingface.co/") for name in names if name]


def declared_by(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of an EngineInfo, from an engine's options or from the flags that it was launched with."""
    named = {name.lstrip("-").replace("-", "_").lower(): value for name, value in options.items() if value}
    scheme = named.get("quantization")
    fields = {
        "precision": precision_of_scheme(scheme) if isinstance(scheme, str) else None,
        "quantisation": scheme if isinstance(scheme, str) else None,
        "dtype": precision_of_dtype(named.get("dtype")),
        "kv_cache": _kv_cache_of(named),
        "parsers": {part: str(named[name]) for part, name in _PARSERS.items() if name in named},
    }
    return {name: value for name, value in fields.items() if value}


def _kv_cache_of(options: Mapping[str, Any]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in options.items():
        kind = _GGML_TYPES.get(str(value), str(value).lower())
        if _QUANTISED.search(kind):
            found |= dict.fromkeys(_CACHE_OPTIONS.get(name, ()), "fp8" if kind.startswith("fp8") else kind)
    return found
