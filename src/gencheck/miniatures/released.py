"""A config.json for a model type, as a released model of that type has it."""

import json
import tomllib
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

from gencheck.model.card import require_model
from gencheck.model.gguf_file import is_gguf
from gencheck.model.hub import is_path, quieten_libraries
from gencheck.records.errors import GencheckError

_NO_SETTINGS = ("like", "unset", "_sentencepiece")
_ROPE = "rope_parameters"
_INFINITY = "__float__"  # As transformers alone writes it, and only in defaults.


@cache
def released() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("released.toml").read_text())


def is_a_model_type(name: str) -> bool:
    """A folder of that name comes first."""
    quieten_libraries()
    from transformers import CONFIG_MAPPING

    return not is_path(name) and name in CONFIG_MAPPING


def require_a_source(name: str) -> None:
    if is_gguf(name):
        raise GencheckError("A miniature is made from a config.json; give the model that the GGUF file was made from.")
    if not is_a_model_type(name):
        require_model(name)


def needs_sentencepiece(model_type: str) -> bool:
    return model_type.startswith("gemma") or "_sentencepiece" in released().get(model_type, {})


def config_for(model_type: str) -> dict[str, Any]:
    """With every field spelled out, since most engines do not know transformers' defaults."""
    from gencheck.reference.loading import model_without_weights
    from gencheck.reference.miniature.narrowing import config_of

    entry = released().get(model_type, {})
    own = {name: value for name, value in entry.items() if name not in _NO_SETTINGS}
    own |= dict.fromkeys(entry.get("unset", ())) | {"model_type": model_type}
    if isinstance(kinds := own.get("layer_types"), dict):
        own["layer_types"] = list(islice(cycle(kinds["repeat"]), own["num_hidden_layers"]))
    config = config_of(own)
    whole = {name: value for name, value in json.loads(config.to_json_string()).items() if _INFINITY not in str(value)}
    whole |= own
    whole |= {"architectures": [type(model_without_weights(config).model).__name__], "torch_dtype": "bfloat16"}
    with suppress(Exception):
        if getattr(config_of(older := _in_the_older_layout(whole)), _ROPE, None) == getattr(config, _ROPE, None):
            return older
    return whole


def _in_the_older_layout(config: dict[str, Any]) -> dict[str, Any]:
    """Nearly all released models have RoPE's settings at the top level."""
    others, rope = {name: value for name, value in config.items() if name != _ROPE}, dict(config.get(_ROPE) or {})
    lifted = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaling = {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    return lifted | scaling | others
