"""Ways to start a real engine, healthy or faulty, each with what gencheck should say of it."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rig.ggufs import gguf_file
from rig.loopback import rewriting
from rig.paths import HOME, SMOLLM, llama_cpp_program, model_folder, ollama_program, python_of
from rig.python_servers import llama_cpp_python_server
from rig.servers import THREADS, llama_server, ollama_server


@dataclass(frozen=True)
class Setup:
    start: Callable[[], AbstractContextManager[str]]
    needs: Path
    weights: str
    """How the engine stores them, such as Q8_0 or float32."""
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
    build: int | None = None,
    own_weights: bool = False,
    **options: Any,
) -> Setup:
    def file() -> Path:
        return gguf_file(quantisation, damage, model)

    return Setup(
        lambda: llama_server(file(), *flags, build=build),
        llama_cpp_program("llama-server", build),
        quantisation,
        expect,
        value,
        model,
        lambda: options | ({"weights": str(file())} if own_weights else {}),
    )


def in_process(
    quantisation: str,
    constructor: dict[str, Any] | None = None,
    *,
    expect: str | None = None,
    value: float | None = None,
    damage: str = "",
    model: str = SMOLLM,
    own_weights: bool = False,
    **options: Any,
) -> Setup:
    """llama-cpp-python, which is built for this CPU."""

    def file() -> Path:
        return gguf_file(quantisation, damage, model)

    python = python_of("llama-cpp-python")
    threads = {"n_threads": int(THREADS), "n_threads_batch": int(THREADS)}
    options |= {"python": str(python), "engine_options": threads | (constructor or {})}
    return Setup(
        lambda: nullcontext(f"llama-cpp:{file()}"),
        python,
        quantisation,
        expect,
        value,
        model,
        lambda: options | ({"weights": str(file())} if own_weights else {}),
    )


def python_server(expect: str, **options: Any) -> Setup:
    python = python_of("llama-cpp-python")
    return Setup(lambda: llama_cpp_python_server(gguf_file()), python, "Q8_0", expect, options=options.copy)


def ollama(modelfile: str, expect: str | None = None, env: dict[str, str] | None = None, **options: Any) -> Setup:
    return Setup(
        lambda: ollama_server(gguf_file(), modelfile, env), ollama_program(), "Q8_0", expect, options=options.copy
    )


def transformers(dtype: str, model: str = SMOLLM, expect: str | None = None, python: str = "", **more: Any) -> Setup:
    options = {"engine_options": {"dtype": dtype, **more}, "python": str(python_of(python)) if python else None}
    needs = python_of(python) if python else Path()
    return Setup(lambda: nullcontext(f"transformers:{model}"), needs, dtype, expect, model=model, options=options.copy)


def ctranslate2(compute_type: str, model: str = SMOLLM) -> Setup:
    python, script = python_of("ctranslate2"), Path(__file__).with_name("ctranslate2_function.py")

    def options() -> dict[str, Any]:
        folder = HOME / "models" / f"{Path(model).name}-ctranslate2"
        if not (folder / "tokenizer.json").exists():
            convert = [python.with_name("ct2-transformers-converter"), "--model", model_folder(model), "--force"]
            subprocess.run([*convert, "--output_dir", folder, "--copy_files", "tokenizer.json"], check=True)
        arguments = {"folder": str(folder), "compute_type": compute_type, "threads": int(THREADS)}
        return {"python": str(python), "engine_options": arguments}

    return Setup(lambda: nullcontext(f"python:{script}:generate"), python, compute_type, model=model, options=options)


def overridden_temperature(asked: float, served: float) -> Setup:
    @contextmanager
    def start() -> Iterator[str]:
        with llama_server(gguf_file()) as url, rewriting(url, "temperature", asked, served) as front:
            yield front

    needs = llama_cpp_program("llama-server")
    return Setup(start, needs, "Q8_0", "temperature", served, options={"only": ["sampler"]}.copy)


def rope_base(quantisation: str, value: float, **options: Any) -> Setup:
    return llama(quantisation, "--rope-freq-base", str(value), expect="rope-base", value=value, **options)


def rope_scale(quantisation: str, value: float) -> Setup:
    return llama(quantisation, "--rope-scale", str(value), expect="rope-scale", value=value)


def penalty(quantisation: str, value: float, **options: Any) -> Setup:
    return llama(quantisation, "--repeat-penalty", str(value), expect="repetition-penalty", value=value, **options)
