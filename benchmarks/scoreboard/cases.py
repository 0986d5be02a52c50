"""The set-ups of the scoreboard. One seed draws the prompts and the value of every fault."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random

from rig.known_setups import ADD_BOS, FAULTY, SOUND_MODELFILE
from rig.paths import GPT2, SMOLLM
from rig.setups import (
    Setup,
    ctranslate2,
    in_process,
    llama,
    ollama,
    penalty,
    rope_base,
    rope_scale,
    transformers,
)

# The peers need the reference's own replies to each set of prompts, so the sets are shared.
PROMPT_SETS = {SMOLLM: 6, GPT2: 4}

_Q4_0_TYPE, _Q8_0_TYPE = 2, 8
_WITH_BOS = {"kv_overrides": {"tokenizer.ggml.add_bos_token": True}}


@dataclass(frozen=True)
class Case:
    name: str
    setup: Setup
    prompt_seed: int

    @property
    def is_faulty(self) -> bool:
        return self.setup.expect is not None

    @cached_property
    def is_quick(self) -> bool:
        """Whether the quick depth reaches it. The others get the one check that does, with --only."""
        return not self.setup.options().get("only")

    @cached_property
    def precision(self) -> str:
        """A peer is told what gencheck is told."""
        return "Q4_0" if self.setup.options().get("precision") == "4" else self.setup.weights


# Each with its number of runs.
_HEALTHY: dict[str, tuple[Setup, int]] = {
    "llama-cpp-python f16": (in_process("f16"), 4),
    "llama-cpp-python Q8_0": (in_process("Q8_0"), 5),
    "llama-cpp-python Q8_0, 8-bit K cache": (in_process("Q8_0", {"type_k": _Q8_0_TYPE}), 2),
    "llama-cpp-python Q8_0, 4-bit K cache, --precision 4": (
        in_process("Q8_0", {"type_k": _Q4_0_TYPE}, precision="4"),
        1,
    ),
    "llama-cpp-python Q5_0": (in_process("Q5_0"), 4),
    "llama-cpp-python Q4_K_M": (in_process("Q4_K_M"), 5),
    "llama-cpp-python Q4_K_M, --weights": (in_process("Q4_K_M", own_weights=True), 2),
    "llama-cpp-python Q4_0": (in_process("Q4_0"), 6),
    "llama-server Q8_0": (llama("Q8_0"), 3),
    "llama-server 8646 Q8_0": (llama("Q8_0", build=8646), 1),
    "Ollama Q8_0": (ollama(SOUND_MODELFILE), 3),
    "transformers float32": (transformers("float32"), 1),
    "CTranslate2 int8": (ctranslate2("int8"), 1),
    "GPT-2, llama-cpp-python f16": (in_process("f16", model=GPT2), 4),
    "GPT-2, llama-cpp-python Q8_0": (in_process("Q8_0", model=GPT2), 4),
    "GPT-2, llama-cpp-python Q5_0": (in_process("Q5_0", model=GPT2), 3),
    "GPT-2, llama-cpp-python Q4_K_M": (in_process("Q4_K_M", model=GPT2), 4),
    "GPT-2, llama-cpp-python Q4_0": (in_process("Q4_0", model=GPT2), 4),
    "GPT-2, llama-server Q8_0": (llama("Q8_0", model=GPT2), 1),
    "GPT-2, transformers float32": (transformers("float32", GPT2), 1),
    "GPT-2, CTranslate2 float32": (ctranslate2("float32", GPT2), 1),
}


def _base(random: Random, low: float = 3.7, high: float = 4.7) -> float:
    return round(10 ** random.uniform(low, high), -2)


def _library_base(quantisation: str, value: float, *, own_weights: bool = False) -> Setup:
    return in_process(quantisation, {"rope_freq_base": value}, expect="rope-base", value=value, own_weights=own_weights)


def _library_scale(quantisation: str, value: float) -> Setup:
    return in_process(quantisation, {"rope_freq_scale": 1 / value}, expect="rope-scale", value=value)


def _damage(kind: str, random: Random, layers: int = 30) -> str:
    return ".".join([kind, *map(str, sorted(random.sample(range(1, layers), 2 if kind == "swapped" else 1)))])


def _yarn_and_shift(factor: float) -> Setup:
    flags = ("-c", "256", "-np", "1", "--context-shift", "--rope-scaling", "yarn", "--rope-scale", str(factor))
    return llama("Q8_0", *flags, expect="rope-scale", value=factor)


def _drawn(random: Random, low: float, high: float) -> float:
    return round(random.uniform(low, high), 2)


_FAULTY: dict[str, Callable[[Random], Setup]] = {
    "llama-server Q8_0, end of turn is no stop": lambda _: FAULTY["no-stop"],
    "llama-server Q8_0, end token masked": lambda _: FAULTY["masked"],
    "llama-server Q8_0, a NaN": lambda r: llama("Q8_0", damage=_damage("nan", r), expect="constant-token"),
    "llama-server Q8_0, RoPE base": lambda r: rope_base("Q8_0", _base(r)),
    "llama-server Q8_0, RoPE scale": lambda r: rope_scale("Q8_0", _drawn(r, 1.2, 4)),
    "llama-server Q8_0, no system prompt": lambda _: llama("Q8_0", "--no-jinja", expect="chat-template"),
    "llama-server Q8_0, Gemma's template": lambda _: FAULTY["gemma"],
    "llama-server Q8_0, penalty": lambda r: penalty("Q8_0", _drawn(r, 1.05, 1.3)),
    "llama-server Q8_0, context shift": lambda _: FAULTY["shift"],
    "llama-server Q8_0, YaRN (its context shift is not reached)": lambda r: _yarn_and_shift(_drawn(r, 2, 4)),
    "llama-server 8646, ignore_eos has no effect": lambda _: FAULTY["8646"],
    "llama-server Q8_0, top-level schema ignored": lambda _: llama(
        "Q8_0", expect="parameter-ignored", only=["structured"]
    ),
    "llama-cpp-python f16, RoPE base a little off": lambda r: _library_base("f16", _base(r, 4.7, 4.88)),
    "llama-cpp-python Q8_0, RoPE base too high": lambda r: _library_base("Q8_0", _base(r, 5.4, 6)),
    "llama-cpp-python Q4_0, RoPE base": lambda r: _library_base("Q4_0", _base(r, 3.7, 4.2)),
    "llama-cpp-python Q4_K_M, RoPE base, --weights": lambda r: _library_base(
        "Q4_K_M", _base(r, 4.4, 4.75), own_weights=True
    ),
    "llama-cpp-python Q4_K_M, RoPE scale": lambda r: _library_scale("Q4_K_M", _drawn(r, 1.2, 4)),
    "llama-cpp-python f16, extra BOS": lambda _: in_process("f16", _WITH_BOS, expect="bos"),
    "llama-cpp-python Q4_K_M, no system prompt": lambda _: in_process(
        "Q4_K_M", {"chat_format": "chatml"}, expect="chat-template"
    ),
    "llama-cpp-python Q4_0, Q and K not interleaved": lambda _: in_process(
        "Q4_0", damage="unpermuted", expect="rope-pairing"
    ),
    "llama-cpp-python Q8_0, layers swapped": lambda r: in_process("Q8_0", damage=_damage("swapped", r), expect="layer"),
    "llama-cpp-python Q4_K_M, a tensor zeroed, --weights": lambda r: in_process(
        "Q4_K_M", damage=_damage("zeroed", r), expect="weights", own_weights=True
    ),
    "llama-cpp-python's server, default penalty": lambda _: FAULTY["python-server"],
    "llama-cpp-python's server, a second request cuts a stream": lambda _: FAULTY["python-server-batching"],
    "llama-cpp-python's server, streams drop characters": lambda _: FAULTY["python-server-stream"],
    "Ollama, default penalty": lambda _: FAULTY["ollama-penalty"],
    "Ollama, generic template": lambda _: FAULTY["ollama-bare"],
    "Ollama, long prompt cut": lambda _: FAULTY["ollama-256"],
    "Ollama, a run of one token aborts": lambda _: FAULTY["ollama-run"],
    "Ollama's new engine, penalties have no effect": lambda _: FAULTY["ollama-new"],
    "transformers 4.43.4, prompt lookup runs past the end": lambda _: FAULTY["lookup"],
    "GPT-2, llama-server Q8_0, penalty": lambda r: penalty("Q8_0", _drawn(r, 1.05, 1.3), model=GPT2),
    "GPT-2, llama-server Q8_0, extra BOS": lambda _: llama("Q8_0", *ADD_BOS, expect="bos", model=GPT2),
    "GPT-2, llama-cpp-python Q4_0, a NaN": lambda r: in_process(
        "Q4_0", damage=_damage("nan", r, 12), expect="unexplained", model=GPT2
    ),
    "GPT-2, llama-cpp-python f16, layers swapped": lambda r: in_process(
        "f16", damage=_damage("swapped", r, 12), expect="layer", model=GPT2
    ),
}


def draw_cases(seed: int) -> list[Case]:
    """A case depends on its own name and the seed alone, so adding one changes no other."""

    def prompt_seeds(name: str, setup: Setup, count: int) -> list[int]:
        shared = Random(seed).sample(range(1000, 1_000_000), PROMPT_SETS[setup.model])
        return Random(f"{seed}:{name}").sample(shared, count)

    faulty = {name: (draw(Random(f"{seed}:{name}:value")), 1) for name, draw in _FAULTY.items()}
    return [
        Case(name, setup, prompt_seed)
        for name, (setup, runs) in (faulty | _HEALTHY).items()
        for prompt_seed in prompt_seeds(name, setup, runs)
    ]
