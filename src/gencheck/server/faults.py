"""Faults that the built-in engine can be told to have. They prove plumbing, not accuracy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gencheck.records.errors import GencheckError


class Kind(NamedTuple):
    default: Any
    effect: str


FAULTS: dict[str, Kind] = {
    "eos-ignored": Kind("hidden", "goes on after the end token, which is hidden or visible; stop_token_ids fixes it"),
    "eos-suppressed": Kind(True, "masks the end token"),
    "eos-padding": Kind(True, "fills the text with the end token up to the limit"),
    "early-stop": Kind(9, "stops after this many tokens"),
    "finish-reason": Kind(True, "always reports stop"),
    "stop-string": Kind(True, "never flushes the text that it held back"),
    "bos": Kind(True, "adds a BOS token"),
    "chat-template": Kind(True, "leaves the generation prompt out"),
    "prompt-truncated": Kind(256, "keeps this many tokens of a prompt"),
    "rope-base": Kind(10_000.0, "uses this RoPE base"),
    "rope-scale": Kind(2.0, "divides positions by this; 1 drops the declared scaling"),
    "attention-window": Kind(32, "attends to this many tokens"),
    "wrong-position": Kind(True, "reads the logits of a padding slot"),
    "temperature": Kind(1.0, "samples at this temperature whenever it samples"),
    "top-k": Kind(5, "has this default"),
    "top-p": Kind(0.7, "has this default"),
    "min-p": Kind(0.1, "has this default"),
    "repetition-penalty": Kind(1.1, "has this default"),
    "parameter-ignored": Kind("frequency_penalty", "drops this parameter"),
    "cache": Kind(True, "loses the part of a prompt that it had cached"),
    "batching": Kind(True, "answers a neighbour's prompt"),
    "stream-mismatch": Kind(True, "drops characters that span tokens from streams"),
    "constant-token": Kind(True, "has NaN logits"),
    "salad": Kind(True, "picks tokens at random after a sound start"),
}


def parse_faults(specifications: Sequence[str]) -> dict[str, Any]:
    """Each is NAME or NAME=VALUE."""
    faults = {}
    for specification in specifications:
        name, _, value = specification.partition("=")
        if name not in FAULTS:
            raise GencheckError(f"There is no fault named {name}; choose from {', '.join(FAULTS)}.")
        default = FAULTS[name].default
        try:
            faults[name] = type(default)(value) if value else default
        except ValueError:
            raise GencheckError(f"{value} is no value for {name}; give a number such as {default}.") from None
    return faults
