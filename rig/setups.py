"""Ways to start a real engine, healthy or faulty, each with what gencheck should say of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rig.exports import exported
from rig.ggufs import gguf_file, projector_file
from rig.loopback import proxy, rewriting
from rig.paths import SMOLLM, SMOLVLM, llama_cpp_program, ollama_program, python_of
from rig.python_servers import llama_cpp_python_server, vllm_server
from rig.random_ggufs import DENSE_8B, path_of, random_gguf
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
    params: dict[str, Any] = field(default_factory=dict)
    """Those that the finding has to have."""
    lasting_copy: Callable[[], Path] | None = None
    """Of a weight file that is deleted when the engine stops."""
    has_a_reference: bool = True


def llama(
    quantisation: str,
    *flags: str,
    expect: str | None = None,
    value: float | None = None,
    damage: str = "",
    model: str = SMOLLM,
    build: int | None = None,
    sound_weights: bool = False,
    projector: dict[str, list[float]] | None = None,
    **options: Any,
) -> Setup:
    """`projector` holds other values for the keys of SmolVLM's projector file.

    With `sound_weights`, gencheck reads the file without the damage, which then stands for a fault of the engine.
    """

    def file() -> Path:
        return gguf_file(quantisation, damage, model)

    @contextmanager
    def start() -> Iterator[str]:
        tower = ("--mmproj", str(projector_file(model, **projector or {}))) if model == SMOLVLM else ()
        with llama_server(served := file(), *tower, *flags, build=build) as url:
            yield url
        if "." in damage:  # Drawn values seldom come again, and would fill the disk.
            served.unlink(missing_ok=True)

    return Setup(
        start,
        llama_cpp_program("llama-server", build),
        quantisation,
        expect,
        value,
        model,
        lambda: options | ({"weights": str(gguf_file(quantisation, "", model))} if sound_weights else {}),
    )


def in_process(
    quantisation: str,
    constructor: dict[str, Any] | None = None,
    *,
    expect: str | None = None,
    value: float | None = None,
    damage: str = "",
    model: str = SMOLLM,
    sound_weights: bool = False,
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
        lambda: options | ({"weights": str(gguf_file(quantisation, "", model))} if sound_weights else {}),
    )


def python_server(expect: str, **options: Any) -> Setup:
    python = python_of("llama-cpp-python")
    return Setup(lambda: llama_cpp_python_server(gguf_file()), python, "Q8_0", expect, options=options.copy)


def ollama(
    modelfile: str | Callable[[], str],
    expect: str | None = None,
    env: dict[str, str] | None = None,
    *,
    quantisation: str = "Q8_0",
    model: str = SMOLLM,
    **options: Any,
) -> Setup:
    def start() -> AbstractContextManager[str]:
        lines = modelfile if isinstance(modelfile, str) else modelfile()
        return ollama_server(gguf_file(quantisation, model=model), lines, env)

    file = partial(gguf_file, quantisation, model=model)
    return Setup(start, ollama_program(), quantisation, expect, None, model, options.copy, lasting_copy=file)


def vllm(*flags: str, expect: str | None = None, value: float | None = None, model: str = SMOLLM) -> Setup:
    weights = "float32" if "float32" in flags else "bfloat16"
    return Setup(partial(vllm_server, model, *flags), python_of("vllm"), weights, expect, value, model)


def random_8b(*flags: str, expect: str | None = None, value: float | None = None) -> Setup:
    """Its file is its model."""

    def start() -> AbstractContextManager[str]:
        return llama_server(random_gguf(DENSE_8B), "-c", "2048", "-np", "1", "--no-repack", *flags)

    return Setup(start, llama_cpp_program("llama-server"), "Q4_K_M", expect, value, str(path_of(DENSE_8B)))


def without_a_reference(setup: Setup) -> Setup:
    return replace(setup, options=lambda: setup.options() | {"no_reference": True}, has_a_reference=False)


def transformers(dtype: str, model: str = SMOLLM, expect: str | None = None, python: str = "", **more: Any) -> Setup:
    options = {"engine_options": {"dtype": dtype, **more}, "python": str(python_of(python)) if python else None}
    needs = python_of(python) if python else Path()
    return Setup(lambda: nullcontext(f"transformers:{model}"), needs, dtype, expect, model=model, options=options.copy)


def function(library: str, weights: str, model: str = SMOLLM, expect: str | None = None, **added: object) -> Setup:
    """A library of rig/functions. `added` are settings that it gets with every request."""
    python, script = python_of(library), Path(__file__).with_name("functions") / f"on_{library.replace('-', '_')}.py"

    def options() -> dict[str, Any]:
        arguments = {"folder": str(exported(library, weights, model)), "threads": int(THREADS), "added": added}
        return {"python": str(python), "engine_options": arguments}

    return Setup(lambda: nullcontext(f"python:{script}:generate"), python, weights, expect, None, model, options)


def behind(front: Callable[[str], AbstractContextManager[str]], setup: Setup) -> Setup:
    """`front` is a proxy for the engine's URL."""

    @contextmanager
    def start() -> Iterator[str]:
        with setup.start() as url, front(url) as front_url:
            yield front_url

    return replace(setup, start=start)


def one_bad_replica(sound: Setup, bad: Setup, among: int) -> Setup:
    @contextmanager
    def start() -> Iterator[str]:
        with sound.start() as sound_url, bad.start() as bad_url:
            urls = [sound_url] * (among - 1) + [bad_url]
            with proxy({f"replica-{number}": url for number, url in enumerate(urls)}) as url:
                yield url

    return replace(sound, start=start, expect="intermittent")


def overridden_temperature(asked: float, served: float) -> Setup:
    engine = llama("Q8_0", expect="temperature", value=served, only=["sampler"])
    return behind(lambda url: rewriting(url, "temperature", asked, served), engine)


def rope_base(quantisation: str, value: float, **options: Any) -> Setup:
    return llama(quantisation, "--rope-freq-base", str(value), expect="rope-base", value=value, **options)


def scaled_block(quantisation: str, part: str, layer: int, gain: float, *flags: str, model: str = SMOLLM) -> Setup:
    damage = f"{part}.{layer}.{1000 * gain:.0f}"
    setup = llama(quantisation, *flags, expect="layer", value=gain, damage=damage, model=model, sound_weights=True)
    return replace(setup, params={"layer": layer, "part": part})


def config_field(quantisation: str, name: str, key: str, value: float, *flags: str, model: str = SMOLLM) -> Setup:
    flags += "--override-kv", f"{key}={type(value).__name__}:{value}"
    return replace(llama(quantisation, *flags, expect="config-field", value=value, model=model), params={"field": name})


def rope_scale(quantisation: str, value: float) -> Setup:
    return llama(quantisation, "--rope-scale", str(value), expect="rope-scale", value=value)


def penalty(quantisation: str, value: float, **options: Any) -> Setup:
    return llama(quantisation, "--repeat-penalty", str(value), expect="repetition-penalty", value=value, **options)
