"""Default runs against a standard baseline: of healthy engines, and of releases that shipped a fault."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from benchmarks.gate.light import Light, in_words
from benchmarks.speed.measuring import Figure
from gencheck.records.run import Run
from rig.ggufs import gguf_file
from rig.known_setups import OWN_TEMPLATE, SOUND_MODELFILE
from rig.paths import CONDA_FORGE, GRANITE, SMOLLM, model_folder, python_of
from rig.python_servers import llama_cpp_python_server
from rig.servers import llama_server, ollama_server

Server = AbstractContextManager[str]
Faults = Mapping[str, dict[str, Any]]
"""For each, the finding's `id` and some of its params."""

# Every Ollama 0.24.0 aborts a run of one token, and so rightly fails the check `limits`.
_ALL_BUT_LIMITS = "stops,parameters,streams,structured,cache,concurrency,length"


def _on(light: Light, name: str, server: Server, model: str = SMOLLM) -> Run:
    with server as url:
        return light.gate(name, url, model=model)


def _on_transformers(light: Light, name: str, python: object, *options: str) -> Run:
    words = [word for option in options for word in ("--engine-option", option)]
    return light.gate(name, f"transformers:{model_folder(SMOLLM)}", "--python", python, *words)


def cost(folder: Path, seed: int) -> Iterator[Figure]:
    light = Light(folder, seed)
    sizes = {file: file.lstat().st_blocks * 512 / 1e6 for file in light.home.rglob("*")}
    whole, bytecode = sum(sizes.values()), sum(size for file, size in sizes.items() if file.suffix == ".pyc")
    yield Figure(
        "The light install with `--no-compile`; with pip's bytecode", f"{whole - bytecode:.0f} MB; {whole:.0f} MB"
    )
    run = _on(light, "cost", llama_server(gguf_file()))
    engine, tokens = run.seconds["engine"], sum(exchange.reply.completion_tokens or 0 for exchange in run.exchanges)
    own = light.seconds - engine
    measured = f"{own:.1f} s against {engine:.0f} s for {tokens:,} tokens: {own / engine:.3f} ({run.verdict})"
    yield Figure("gencheck's own time, with start-up, against llama-server's at Q8_0", measured)


def healthy(folder: Path, seed: int) -> Iterator[Figure]:
    light = Light(folder, seed)
    servers = {
        **{f"llama-server {name}": llama_server(gguf_file(name)) for name in ("f16", "Q8_0", "Q4_K_M", "Q4_0")},
        "llama-server Q5_K_M, one slot": llama_server(gguf_file("Q5_K_M"), "-np", "1"),
        "llama-server Q8_0, 8-bit KV cache": llama_server(gguf_file(), "-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on"),
        "llama-server 9222 Q8_0": llama_server(gguf_file(), build=CONDA_FORGE),
    }
    for name, server in servers.items():
        yield Figure(f"Healthy: {name}", in_words(_on(light, name, server)))
    for name in ("Q8_0", "Q4_K_M"):
        with ollama_server(gguf_file(name), SOUND_MODELFILE) as url:
            run = light.gate(f"Ollama {name}", url, "--only", _ALL_BUT_LIMITS)
        yield Figure(f"Healthy: Ollama {name}, without `limits`", in_words(run))
    yield Figure(
        "Healthy: transformers float32", in_words(_on_transformers(light, "hf", sys.executable, "dtype=float32"))
    )


def _caught(engine: str, run: Run, faults: Faults) -> Iterator[Figure]:
    for fault, expected in faults.items():
        found = [
            f for f in run.findings if f.severity != "info" and expected.items() <= {"id": f.id, **f.params}.items()
        ]
        said = f"`{found[0].id}` ({found[0].severity}); {run.verdict}" if found else f"**missed**: {in_words(run)}"
        yield Figure(f"{engine}: {fault}", said)


def _ignored(parameter: str) -> dict[str, str]:
    return {"id": "parameter-ignored", "parameter": parameter}


def shipped_in_ollama(folder: Path, seed: int) -> Iterator[Figure]:
    light = Light(folder, seed)
    for fault, expected, modelfile, environment in (
        ("default penalty", "repetition-penalty", OWN_TEMPLATE, {}),
        ("generic template", "chat-template", "", {}),
        ("long prompt cut", "prompt-truncated", SOUND_MODELFILE + "PARAMETER num_ctx 256", {}),
        ("a run of one token aborts", "early-stop", SOUND_MODELFILE, {}),
        ("the new engine ignores penalties", "parameter-ignored", SOUND_MODELFILE, {"OLLAMA_NEW_ENGINE": "1"}),
    ):
        run = _on(light, f"Ollama {fault}", ollama_server(gguf_file(), modelfile, environment))
        yield from _caught("Ollama 0.24.0", run, {fault: {"id": expected}})


def shipped_in_llama_cpp(folder: Path, seed: int) -> Iterator[Figure]:
    light = Light(folder, seed)
    for build, faults in (
        (8646, {"`ignore_eos` has no effect": _ignored("ignore_eos")}),
        (9222, {"a top-level schema is ignored": _ignored("response_format")}),
    ):
        yield from _caught(
            f"llama-server {build}", _on(light, str(build), llama_server(gguf_file(), build=build)), faults
        )


def shipped_in_libraries(folder: Path, seed: int) -> Iterator[Figure]:
    light = Light(folder, seed)
    faults = {
        "default penalty": {"id": "repetition-penalty"},
        "a second request cuts a stream": {"id": "batching"},
        "streams drop characters": {"id": "stream-mismatch"},
    }
    yield from _caught("llama-cpp-python 0.3.38", _on(light, "python", llama_cpp_python_server(gguf_file())), faults)
    run = _on_transformers(light, "lookup", python_of("transformers-4"), "dtype=float32", "prompt_lookup_num_tokens=10")
    yield from _caught("transformers 4.43.4", run, {"prompt lookup runs past the end": {"id": "eos-ignored"}})


def shipped_with_tools(folder: Path, seed: int) -> Iterator[Figure]:
    run = _on(Light(folder, seed), "tools", llama_server(gguf_file(model=GRANITE), "-c", "8192"), GRANITE)
    faults = {
        "a call stays in `content`": {"id": "tool-call"},
        "a named `tool_choice` is ignored": _ignored("tool_choice"),
    }
    yield from _caught("llama-server, Granite", run, faults)
