"""python -m benchmarks.interfaces: each interface as a whole process, on a small and a large input."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import click

from benchmarks.kept import CHECKOUT, Outcome, source_commit
from benchmarks.page import table, write_section
from benchmarks.speed.measuring import GENCHECK, Cost, process_cost
from benchmarks.speed.processes import logged
from gencheck.engines.launching import free_port
from rig.paths import HOME, llama_cpp_program
from rig.port_engines import llama_server
from rig.servers import THREADS, serving

OUTCOMES = Path(__file__).with_suffix(".jsonl")
_ACTION = CHECKOUT / "action" / "gate.sh"
_MODEL, _OUT = "HuggingFaceTB/SmolLM2-360M-Instruct", Path("latest.json")
_FAULT = "--rope-freq-base 30000"


class Size(NamedTuple):
    model: str
    replies: int
    model_types: tuple[str, ...]


SIZES = {
    "Small": Size("./miniature", 10, ("starcoder2",)),
    "Large": Size(_MODEL, 30_000, ("seed_oss", "minimax_m2", "exaone4")),
}


class Timed(Outcome):
    seconds: float
    gigabytes: float
    engine_seconds: float = 0

    def __str__(self) -> str:
        waited = f" ({self.engine_seconds:.0f})" * bool(self.engine_seconds)
        return f"{self.seconds:.1f} s{waited}" + f", {self.gigabytes:.1f} GB" * bool(self.gigabytes)


def _command(line: str) -> Callable[[], Cost]:
    return partial(process_cost, *GENCHECK, *shlex.split(line))


def _until_it_serves(model: str) -> Cost:
    started, port = time.monotonic(), free_port()
    with serving([*GENCHECK, "serve", model, "--port", port], port, "/v1/models"):
        return Cost(time.monotonic() - started, 0)


def _interfaces(size: Size) -> Iterator[tuple[str, Callable[[], Cost]]]:
    """Later ones read the files of earlier ones."""
    converting = sys.executable, "-m", "benchmarks.speed.jobs", "gguf_file", "Q8_0", "", size.model
    process_cost("env", f"PYTHONPATH={CHECKOUT}", *converting, statuses=(0,))
    file, model = HOME / "gguf" / f"{Path(size.model).name}-Q8_0.gguf", f"--model {size.model}"
    launch = f"{llama_cpp_program('llama-server')} -m {file} -t {THREADS} -c 4096 --port {{port}}"
    quick, out = f"--launch '{launch}' --depth quick", f"--out {_OUT}"
    scaled = f"--launch '{launch} --rope-scale 4' --depth quick"
    keywords = f"launch={launch!r}, baseline='baseline.json', depth='quick', out='{_OUT}'"
    random = Random(0)
    Path("log.jsonl").write_text("".join(json.dumps(logged(n + 1, random)) + "\n" for n in range(size.replies)))
    Path("test_engine.py").write_text(f"def test_it(gencheck):\n    gencheck.run({keywords})\n")
    axes = '[axes]\nattention = ["", "-fa off"]\ncache = ["", "-ctk q8_0"]'
    Path("flags.toml").write_text(f'baseline = "baseline.json"\nlaunch = "{launch} {{flags}}"\n{axes}\n')
    versions = f"--versions 100000,100001,30000 --launch '{launch} --rope-freq-base {{version}}'"
    conform = " ".join(f"--{name} {shlex.quote(str(command))}" for name, command in llama_server().items())
    commands = {
        "`run`": f"run {quick} {model} {out}",
        "`run`, with a fault": f"run --launch '{launch} {_FAULT}' --depth quick {model} --out bad.json",
        "`run --no-reference`": f"run {quick} --no-reference {out}",
        "`record`": f"record {model} --depth quick --out baseline.json",
        "`run --baseline`": f"run {quick} --baseline baseline.json {out}",
        "`run --baseline`, with a fault": f"run {scaled} --baseline baseline.json --out scaled.json",
        "`matrix`, four combinations": "matrix flags.toml",
        "`bisect`, three versions": f"bisect {versions} --baseline baseline.json",
        "`report`, as a page": "report bad.json --html bad.html",
        "`audit`": "audit log.jsonl",
        "`lint`": f"lint {file} {model}",
        "`generate`, 32 tokens": f"generate 'Why is the sea salty?' {model} --max-tokens 32",
        "`miniature`": f"miniature {size.model_types[0]} --out {size.model_types[0]}",
        "`conform`": f"conform {' '.join(size.model_types)} {conform}",
    }
    yield from ((name, _command(line)) for name, line in commands.items())
    yield "`watch -`", partial(process_cost, "sh", "-c", f"exec {shlex.join(GENCHECK)} watch - <log.jsonl")
    yield "`serve`, until it answers", partial(_until_it_serves, size.model)
    for name, arguments in (("run", keywords), ("audit", "'log.jsonl'"), ("check", "'Hello.', 'Hello to you.'")):
        code = f"import gencheck; gencheck.{name}({arguments})"
        yield f"`gencheck.{name}`", partial(process_cost, sys.executable, "-c", code, statuses=(0,))
    yield "The pytest fixture", partial(process_cost, sys.executable, "-m", "pytest", "test_engine.py", statuses=(0,))
    inputs = {"LAUNCH": launch, "BASELINE": "baseline.json", "PRECISION": "8", "DEPTH": "quick"}
    action = ["env", "-u", "PYTHONPATH", *(f"INPUT_{name}={value}" for name, value in inputs.items()), _ACTION]
    yield "The Action's script, with its install", partial(process_cost, *action, statuses=(0,))
    yield "`add`", _command("add scaled.json --baseline baseline.json")
    once = {"`demo`": "demo", "`check-device`": "check-device --device cpu", "`explain`": "explain rope-base"}
    yield from ((name, _command(line)) for name, line in once.items() if size.model != _MODEL)


def _time(name: str, size: Size) -> None:
    (folder := HOME / "interfaces" / name).mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        if size.model != _MODEL and not Path(size.model).exists():
            _command(f"miniature {_MODEL} --out {size.model}")()
        for interface, job in _interfaces(size):
            if (key := f"{name}: {interface}") not in Timed.kept_in(OUTCOMES):
                _OUT.unlink(missing_ok=True)
                cost, run = job(), json.loads(_OUT.read_text()) if _OUT.exists() else {}
                waited = run.get("seconds", {}).get("engine", 0)
                (timed := Timed(key=key, commit=source_commit(), engine_seconds=waited, **cost._asdict())).add_to(
                    OUTCOMES
                )
                click.echo(f"{key} | {timed} {run.get('verdict', '')}")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SIZES)))
def main(names: tuple[str, ...]) -> None:
    """Times what is not kept yet, then writes the table."""
    for name in names or SIZES:
        _time(name, SIZES[name])
    kept = Timed.kept_in(OUTCOMES)
    interfaces = dict.fromkeys(key.partition(": ")[2] for key in kept)
    rows = [(each, *(kept.get(f"{name}: {each}", "not run") for name in SIZES)) for each in interfaces]
    text = f"Cores: {len(os.sched_getaffinity(0))}.\n\n{table(('Interface', *SIZES), rows)}"
    write_section("interfaces", text, [each.commit for each in kept.values()])


if __name__ == "__main__":
    main()
