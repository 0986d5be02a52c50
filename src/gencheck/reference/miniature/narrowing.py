"""A config.json with narrow layers and few heads, and all else as it was."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import product
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from gencheck.records.errors import GencheckError, first_line
from gencheck.reference.loading import model_without_weights

Config = dict[str, Any]

_WIDTH = re.compile(
    r"intermediate|hidden_(size|dim)|ffn?_(dim|size)|(n|d)_(inner|ff|ssm|model|embd|embed)$|q_lora_rank|latent_size"
    r"|(embed|embedding|block|conv|proj|projection)_(dim|size)(_out)?$|lru_width"
)
_HEADS, _KV = re.compile(r"heads$|^n_head(_kv)?$"), re.compile("key_value|kv")
_HEAD_SIZE, _GROUPS = re.compile(r"head_(\w_)?(dim|size)$|d_head$"), re.compile(r"n_groups$")
# transformers builds no layers for drafting further tokens, so the checkpoint has none.
_DRAFT_LAYERS = re.compile(r"(nextn|mtp).*(layers|modules)$")
_NOT_OF_A_MINIATURE = ("quantization_config", "quantization", "auto_map")
_OF_AN_INNER_WIDTH = 0.25  # MLPs and experts hold most of the weights, and nothing is chosen by their width.
_FEWEST_HEADS, _K_BLOCK, _WIDTHS_TRIED = 2, 256, 16


def config_of(settings: Config) -> Any:
    return AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(deepcopy(settings)))


def narrowed(source: Config, least_width: int) -> Config:
    """The first width at which the model can be built with its own head sizes."""
    source = {name: value for name, value in source.items() if name not in _NOT_OF_A_MINIATURE}
    whole, step, problem = config_of(source), math.gcd(least_width, _K_BLOCK), "its head size would change"
    sizes, text = _head_sizes(whole), whole.get_text_config()
    for width in (least_width + step * number for number in range(_WIDTHS_TRIED)):
        if _keeps_the_heads_as_wide(text, width):
            try:
                if _head_sizes(config_of(made := _at_width(source, whole, width, step))) == sizes:
                    return made
            except Exception as error:  # A config checks how its sizes fit together.
                problem = first_line(error, 120)
    raise GencheckError(f"{source['model_type']} cannot be made narrow ({problem}); try another --width.")


def _head_sizes(config: Any) -> dict[object, int]:
    modules = model_without_weights(config).text_modules
    named = ((path, name, value) for path, module in modules.items() for name, value in vars(module).items())
    return {(path, name): value for path, name, value in named if _HEAD_SIZE.search(name)}


def _keeps_the_heads_as_wide(config: Any, width: int) -> bool:
    """As the model. Some engines take that for granted."""
    with suppress(AttributeError, TypeError):
        size = config.to_dict().get("head_dim") or config.hidden_size // config.num_attention_heads
        if size * config.num_attention_heads == config.hidden_size:
            return not width % size and width >= _FEWEST_HEADS * size
    return True


def _at_width(source: Config, whole: Any, width: int, step: int) -> Config:
    text, made = whole.get_text_config(), deepcopy(source)
    for name in whole.sub_configs:
        if isinstance(made.get(name), dict) and (part := getattr(whole, name)) is not text:
            made[name] |= _changes(part.to_dict() | made[name], part, {text.hidden_size: width}, step)
    section = made.get("text_config") or made
    if section is not made:
        made |= _changes(made, text, {text.hidden_size: width}, step)
    section |= _changes(text.to_dict() | section, text, {text.hidden_size: width}, step)
    return made


def _changes(settings: Config, config: Any, known: dict[int, int], step: int) -> Config:
    """`known` holds the text's width, before and after. A tower is as narrow as can be."""
    before = getattr(config, "hidden_size", None) or next(iter(known))
    known = {before: step} | known
    ratio, block = known[before] / before, step if step == _K_BLOCK else step // 2
    heads = dict(_heads(settings, ratio))
    for count, size in product(heads, filter(_HEAD_SIZE.search, settings)):  # Such as a recurrent block's width.
        for name in filter(_WIDTH.search, settings):
            if _family(name) == _family(count) == _family(size) and settings[name] == settings[count] * settings[size]:
                heads[name] = heads[count] * settings[size]

    def narrow(value: Any) -> Any:
        if type(value) is not int:
            return list(map(narrow, value)) if isinstance(value, list) else value
        is_implied = value == before * settings.get("expand", 4)  # Some converters compute it so.
        if value in known or is_implied:
            return known.get(value) or round(value * ratio)
        return min(value, block * max(1, round(_OF_AN_INNER_WIDTH * value * ratio / block)))

    changes = {name: narrow(value) for name, value in settings.items() if _WIDTH.search(name)} | heads
    changes |= {name: 0 for name, value in settings.items() if _DRAFT_LAYERS.search(name) and type(value) is int}
    return {name: value for name, value in changes.items() if value != settings[name]}


def _family(name: str) -> str:
    first = name.partition("_")[0]
    return "" if first in ("num", "n") else first


def _heads(settings: Config, ratio: float) -> Iterator[tuple[str, int]]:
    """Heads that share keys, or a group of a recurrent block, go on doing so."""
    counts = {name: value for name, value in settings.items() if _HEADS.search(name) and type(value) is int and value}
    groups = max((value for name, value in settings.items() if _GROUPS.search(name) and value), default=1)
    for name, count in counts.items():
        own = {other: each for other, each in counts.items() if _family(other) == _family(name)}
        smallest = min((each for other, each in own.items() if not _KV.search(other)), default=count)
        is_attention = bool({"num_attention_heads", "n_head"} & own.keys())
        scaled, least = smallest * ratio, _FEWEST_HEADS * (1 if is_attention else groups)
        is_whole = math.isclose(scaled, round(scaled))
        fewer = min(smallest, max(least, round(scaled) if is_whole else 2 ** round(math.log2(scaled))))
        if count >= smallest:
            yield name, count * fewer // smallest
        else:
            shared = [each for each in range(1, min(count + 1, fewer)) if not fewer % each] or [1]
            yield name, next((each for each in shared[1:] if each * smallest >= count * fewer), shared[-1])
