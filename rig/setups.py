"""Real engines, healthy and faulty, each with what gencheck should say of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from rig.ggufs import gguf_file
from rig.paths import GPT2, SMOLLM, llama_cpp_program, ollama_program, python_of
from rig.python_servers import llama_cpp_python_server
from rig.servers import THREADS, llama_server, ollama, rewriting

OWN_TEMPLATE = '''TEMPLATE """{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face
'''
SOUND_MODELFILE = OWN_TEMPLATE + "PARAMETER repeat_penalty 1.0\n"


@dataclass(frozen=True)
class Setup:
    start: Callable[[], AbstractContextManager[str]]
    needs: Path
    expect: str | None = None
    """The finding id. None for a healthy engine."""
    value: float | None = None
    model: str = SMOLLM
    options: Callable[[], dict[str, Any]] = field(default=dict)


def llama(
    quantisation: str,
    *flags: str,
    expect: str | None = None,
    value: float | None = None,
    damage: str = "",
    model: str = SMOLLM,
    build: int = 9222,
    own_weights: bool = False,
    **options: Any,
) -> Setup:
    def file() -> Path:
        return gguf_file(quantisation, damage, model)

    return Setup(
        lambda: llama_server(file(), *flags, build=build),
        llama_cpp_program("llama-server", build),
        expect,
        value,
        model,
        lambda: options | ({"weights": str(file())} if own_weights else {}),
    )


def _ollama(modelfile: str, expect: str | None, env: dict[str, str] | None = None, **options: Any) -> Setup:
    return Setup(lambda: ollama(gguf_file(), modelfile, env), ollama_program(), expect, options=lambda: options)


def transformers(dtype: str, model: str = SMOLLM, expect: str | None = None, python: str = "", **more: Any) -> Setup:
    options = {"engine_options": {"dtype": dtype, **more}, "python": str(python_of(python)) if python else None}
    needs = python_of(python) if python else Path()
    return Setup(lambda: nullcontext(f"transformers:{model}"), needs, expect, model=model, options=lambda: options)


def in_process(
    quantisation: str, expect: str | None = None, value: float | None = None, model: str = SMOLLM, **constructor: Any
) -> Setup:
    """llama-cpp-python, which is built for this processor and so is several times faster than llama-server."""
    python = python_of("llama-cpp-python")
    threads = {"n_threads": int(THREADS), "n_threads_batch": int(THREADS)}
    options = {"python": str(python), "engine_options": threads | constructor}
    return Setup(
        lambda: nullcontext(f"llama-cpp:{gguf_file(quantisation, model=model)}"),
        python,
        expect,
        value,
        model,
        options.copy,
    )


def _python_server(expect: str, **options: Any) -> Setup:
    return Setup(
        lambda: llama_cpp_python_server(gguf_file()), python_of("llama-cpp-python"), expect, options=options.copy
    )


def overridden_temperature(asked: float, served: float) -> Setup:
    @contextmanager
    def start() -> Iterator[str]:
        with llama_server(gguf_file()) as url, rewriting(url, "temperature", asked, served) as front:
            yield front

    return Setup(start, llama_cpp_program("llama-server"), "temperature", served, options={"only": ["sampler"]}.copy)


def rope_base(quantisation: str, value: float, **options: Any) -> Setup:
    return llama(quantisation, "--rope-freq-base", str(value), expect="rope-base", value=value, **options)


def rope_scale(quantisation: str, value: float) -> Setup:
    return llama(quantisation, "--rope-scale", str(value), expect="rope-scale", value=value)


def penalty(quantisation: str, value: float, **options: Any) -> Setup:
    return llama(quantisation, "--repeat-penalty", str(value), expect="repetition-penalty", value=value, **options)


_ADD_BOS = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")

HEALTHY = {
    "f16": llama("f16"),
    "q8": llama("Q8_0"),
    "q4km": llama("Q4_K_M"),
    "q4": llama("Q4_0"),
    "q8-4-slots": llama("Q8_0", "-np", "4", "-c", "16384"),
    "gpt2-q8": llama("Q8_0", model=GPT2),
    "gpt2-q4": llama("Q4_0", model=GPT2),
    "hf-f32": transformers("float32"),
    "hf-bf16": transformers("bfloat16"),
    "hf-gpt2": transformers("float32", GPT2),
    **{f"lib-{name.lower()}": in_process(name) for name in ("f16", "Q8_0", "Q4_K_M", "Q4_0")},
    "ollama": _ollama(SOUND_MODELFILE, None),
}

FAULTY = {
    "no-stop": llama("Q8_0", damage="no-stop", expect="eos-ignored"),
    "masked": llama("Q8_0", "--ignore-eos", expect="eos-suppressed"),
    "nan": llama("Q8_0", damage="nan", expect="constant-token"),
    "scale-2": rope_scale("Q8_0", 2),
    "unpermuted": llama("Q8_0", damage="unpermuted", expect="unexplained", precision="8"),
    "swapped": llama("Q8_0", damage="swapped", expect="unexplained", precision="8"),
    "zeroed": llama("Q8_0", damage="zeroed", expect="unexplained", precision="8"),
    "swapped-weights": llama("Q8_0", damage="swapped", expect="weights", own_weights=True),
    "base-10k": rope_base("Q8_0", 10_000),
    "f16-base-70k": rope_base("f16", 70_000),
    "f16-base-10k": rope_base("f16", 10_000),
    "f16-bos": llama("f16", *_ADD_BOS, expect="bos"),
    "f16-no-system": llama("f16", "--no-jinja", expect="chat-template"),
    "f16-penalty": penalty("f16", 1.1),
    "f16-scale-2": rope_scale("f16", 2),
    "q4km-no-system": llama("Q4_K_M", "--no-jinja", expect="chat-template"),
    "q4km-penalty": penalty("Q4_K_M", 1.1),
    "q4km-base-50k": rope_base("Q4_K_M", 50_000, own_weights=True),
    "gemma": llama("Q8_0", "--no-jinja", "--chat-template", "gemma", expect="chat-template"),
    "hot": overridden_temperature(0.7, 1.0),
    "shift": llama("Q8_0", "-c", "256", "-np", "1", "--context-shift", expect="context-shift", only=["length"]),
    "8646": llama("Q8_0", build=8646, expect="parameter-ignored", only=["parameters"]),
    "ollama-penalty": _ollama(OWN_TEMPLATE, "repetition-penalty"),
    "ollama-bare": _ollama("", "chat-template"),
    "ollama-256": _ollama(SOUND_MODELFILE + "PARAMETER num_ctx 256", "prompt-truncated", only=["length"]),
    "ollama-run": _ollama(SOUND_MODELFILE, "early-stop", only=["limits"]),
    "ollama-new": _ollama(SOUND_MODELFILE, "parameter-ignored", {"OLLAMA_NEW_ENGINE": "1"}, only=["parameters"]),
    "python-server": _python_server("repetition-penalty"),
    "python-server-stream": _python_server("stream-mismatch", only=["streams"]),
    "python-server-batching": _python_server("batching", only=["concurrency"]),
    "lookup": transformers("float32", expect="eos-ignored", python="transformers-4", prompt_lookup_num_tokens=10),
}


def drawn_at_random(seed: int) -> dict[str, Setup]:
    random = Random(seed)
    base, scale = round(10 ** random.choice([random.uniform(3.7, 4.6), random.uniform(5.4, 6)])), random.uniform(1.2, 4)
    return {
        f"drawn-base-{seed}": in_process("Q8_0", "rope-base", base, rope_freq_base=base),
        f"drawn-scale-{seed}": in_process("Q4_K_M", "rope-scale", scale, rope_freq_scale=1 / scale),
        f"drawn-penalty-{seed}": penalty("Q8_0", round(random.uniform(1.03, 1.4), 3)),
    }


FAULTY |= drawn_at_random(1) | drawn_at_random(2)
SETUPS = HEALTHY | FAULTY
