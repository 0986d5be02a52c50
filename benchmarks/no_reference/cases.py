"""The runs, in groups. Runs of one set-up share its server."""

import json
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.no_reference.light import Measured, command, measured
from benchmarks.scoreboard.faults import Fault, ignored
from gencheck.miniatures.making import make_miniature
from gencheck.miniatures.released import config_for
from gencheck.records.events import Listener
from gencheck.records.miniature import Recipe
from rig import port_engines
from rig.known_setups import FAULTY, OWN_TEMPLATE, SOUND_MODELFILE
from rig.loopback import gateway, proxy
from rig.paths import CONDA_FORGE, GPT2, GRANITE, HOME, SMOLLM, llama_cpp_program
from rig.setups import Setup, behind, llama, ollama, rope_base, vllm

SHIPPED, HEALTHY, DRIFT, LONG, SWEEPS = "shipped", "healthy", "drift", "long context", "sweeps"

_QUICK, _SHORT, _WITH_MODEL = ("--depth", "quick"), ("-c", "1024"), ("--model", SMOLLM)
_SHORT_OLLAMA = {"OLLAMA_CONTEXT_LENGTH": "1024"}
_WINDOW = 300


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    setup: Setup
    runs: Sequence[Sequence[object]] = ((),)
    """The further arguments of each."""
    faults: Sequence[Fault] = ()
    culprit: str | None = None
    make: Callable[["Case", str, str, Path], Measured] | None = None

    def key(self, number: int) -> str:
        return f"{self.group}: {self.name}, run {number}"

    def measure(self, number: int, target: str, file: Path) -> Measured:
        if self.make:
            return self.make(self, self.key(number), target, file)
        options = self.setup.options()
        flags = [word for pair in options.get("engine_options", {}).items() for word in ("-o", "{}={}".format(*pair))]
        flags += ["--python", options["python"]] if options.get("python") else []
        words = "run", target, "--no-reference", *flags, *self.runs[number]
        return measured(self.key(number), file, *words, is_offline="://" in target)


def _shipped() -> Iterator[Case]:
    def case(name: str, setup: Setup, *faults: Fault, flags: Sequence[object] = ()) -> Case:
        return Case(SHIPPED, name, setup, (flags,), faults)

    stock = Fault("repetition-penalty"), Fault("prompt-truncated"), Fault("early-stop")
    yield case("Ollama 0.24.0", ollama(OWN_TEMPLATE, env=_SHORT_OLLAMA), *stock)
    bare = ollama("PARAMETER repeat_penalty 1.0")
    yield case("Ollama, a bare FROM, with `--model`", bare, Fault("chat-template"), flags=(*_WITH_MODEL, *_QUICK))
    new = ollama(SOUND_MODELFILE, env=_SHORT_OLLAMA | {"OLLAMA_NEW_ENGINE": "1"})
    yield case("Ollama's new engine", new, ignored("repetition_penalty"))
    faults = Fault("repetition-penalty"), Fault("batching"), Fault("stream-mismatch")
    yield case("llama-cpp-python's server", FAULTY["python-server"], *faults)
    yield case("llama-server 6191", llama("Q8_0", *_SHORT, build=6191), Fault("stream-mismatch"), Fault("stop-string"))
    yield case("llama-server 8646", llama("Q8_0", *_SHORT, build=8646), ignored("ignore_eos"))
    yield case("llama-server 9222", llama("Q8_0", *_SHORT, build=CONDA_FORGE), ignored("response_format"))
    granite = llama("Q8_0", *_SHORT, model=GRANITE)
    yield case("Granite on llama-server", granite, Fault("tool-call"), ignored("tool_choice"))
    yield case("transformers 4.43.4, prompt lookup", FAULTY["lookup"], Fault("eos-ignored"), flags=_QUICK)


def _healthy() -> Iterator[Case]:
    def case(name: str, setup: Setup, *, default: int, quick: int) -> Case:
        runs = [("--seed", seed, *_QUICK * (seed > default)) for seed in range(1, 1 + default + quick)]
        return Case(HEALTHY, name, setup, runs)

    cache = "-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on"
    yield case("llama-server Q8_0", llama("Q8_0"), default=1, quick=2)
    yield case("llama-server Q4_K_M", llama("Q4_K_M", *_SHORT), default=1, quick=2)
    yield case("llama-server f16", llama("f16", *_SHORT), default=1, quick=1)
    yield case("llama-server Q8_0, 4-bit KV cache", llama("Q8_0", *_SHORT, *cache), default=1, quick=2)
    yield case("llama-server Q8_0 behind a gateway", behind(gateway, llama("Q8_0", *_SHORT)), default=1, quick=2)
    yield case("GPT-2, llama-server Q4_0", llama("Q4_0", model=GPT2), default=1, quick=2)
    yield case("Granite, llama-server Q4_K_M", llama("Q4_K_M", *_SHORT, model=GRANITE), default=0, quick=1)
    yield case("Ollama Q8_0", ollama(SOUND_MODELFILE), default=0, quick=6)
    yield case("vLLM bfloat16", vllm(), default=1, quick=5)


def _drift() -> Iterator[Case]:
    def from_a_baseline(name: str, before: Setup, after: Setup, *faults: Fault) -> Case:
        def make(case: Case, key: str, _: str, file: Path) -> Measured:
            if not (baseline := file.with_name(f"{name.partition(',')[0]}.baseline.json")).exists():
                with before.start() as url:
                    command("record", "--from", url, *_QUICK, "--out", baseline)
            with after.start() as url:
                return measured(key, file, "run", url, "--baseline", baseline, *_QUICK)

        return Case(DRIFT, name, replace(before, start=lambda: nullcontext("")), faults=faults, make=make)

    sound, drift = llama("Q4_K_M"), Fault("drift")
    yield from_a_baseline("llama-server, restarted", sound, sound)
    yield from_a_baseline("llama-server, RoPE base 20% low", sound, rope_base("Q4_K_M", 80_000), drift)
    yield from_a_baseline("llama-server, `-fa off`", sound, llama("Q4_K_M", "-fa", "off"), drift)
    yield from_a_baseline("llama-server, RoPE scale 2", sound, llama("Q4_K_M", "--rope-scale", "2"), drift)
    yield from_a_baseline("Ollama, restarted", *[ollama(SOUND_MODELFILE)] * 2)


def _keeping_the_end(body: dict[str, object]) -> None:
    if isinstance(prompt := body.get("prompt"), str):
        body["prompt"] = prompt[-4 * _WINDOW :]


def _long() -> Iterator[Case]:
    only = [("--only", "length", *_QUICK)]
    yield Case(LONG, "llama-server, a context shift at 256", FAULTY["shift"], only, [Fault("context-shift")])
    yield Case(LONG, "Ollama, `num_ctx` 256", FAULTY["ollama-256"], only, [Fault("prompt-truncated")])
    cutting = behind(lambda url: proxy(url, _keeping_the_end), llama("Q8_0", "-c", "2048", "-np", "1"))
    yield Case(LONG, "A proxy keeps the last 1,200 characters", cutting, only, [Fault("prompt-truncated")])


def _miniature() -> tuple[Path, Path]:
    """DeepSeek-V3 with groups of experts, which llama.cpp ignores up to build 6441."""
    home = HOME / "no-reference"
    if not (file := home / "deepseek.gguf").exists():
        (home / "source").mkdir(parents=True, exist_ok=True)
        changes = {"num_hidden_layers": 4, "q_lora_rank": 1536, "n_routed_experts": 16, "n_group": 4, "topk_group": 2}
        (home / "source" / "config.json").write_text(json.dumps(config_for("deepseek_v3") | changes))
        make_miniature(Recipe(source=str(home / "source")), home / "deepseek", Listener())
        converting = port_engines.llama_server()["prepare"].format(model=home / "deepseek", file=file)
        subprocess.run(shlex.split(converting), check=True, capture_output=True)
    return home / "deepseek", file


def _sweeps() -> Iterator[Case]:
    def launch(build: str | None) -> str:
        return f"{llama_cpp_program('llama-server', build)} -m {_miniature()[1]} --port {{port}} -t 1 -c 4096"

    def matrix(_case: Case, key: str, _: str, file: Path) -> Measured:
        axes = {"attention": ["", "-fa off"], "batch": ["", "-ub 64"], "rope": ["", "--rope-freq-base 1000"]}
        lines = [f'launch = "{launch(None)} {{flags}}"', f'model = "{_miniature()[0]}"', "[axes]"]
        (toml := file.with_suffix(".toml")).write_text("\n".join([*lines, *(f"{n} = {v}" for n, v in axes.items())]))
        return measured(key, file, "matrix", toml, "--no-reference")

    def bisect(_case: Case, key: str, _: str, file: Path) -> Measured:
        words = "--versions", "9222,8646,6999,6441,6402", "--launch", launch("{version}"), "--model", _miniature()[0]
        return measured(key, file, "bisect", *words, "--no-reference", *_QUICK)

    nothing = replace(llama("f16"), start=lambda: nullcontext(""))
    yield Case(SWEEPS, "`matrix`, three axes", nothing, culprit="--rope-freq-base 1000", make=matrix)
    yield Case(SWEEPS, "`bisect`, five builds, newest first", nothing, culprit="6441", make=bisect)


def cases() -> list[Case]:
    return [*_shipped(), *_healthy(), *_drift(), *_long(), *_sweeps()]
