"""What a maintainer does with a report: adds its bug to a baseline, or sends its curl line."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gencheck
from benchmarks.gate.light import Light, baseline_of, in_words
from benchmarks.speed.measuring import Figure
from gencheck.engines.launching import free_port
from rig.ggufs import gguf_file
from rig.known_setups import ADD_BOS
from rig.paths import CONDA_FORGE, SMOLLM
from rig.servers import llama_server

_CURL_LINE = re.compile(r"^curl .*?(?=\n```)", re.M | re.S)


def regression(folder: Path, seed: int) -> Iterator[Figure]:
    """Build 8646 shipped the fault, and 9222 has the fix. A quick gate does not reach it until it is added."""
    light, baseline, found = Light(folder, seed), folder / "baseline.json", folder / "run.json"
    shutil.copyfile(baseline_of(SMOLLM, seed), baseline)

    def gate(url: str) -> str:
        return in_words(light.gate("regression", url, "--depth", "quick", baseline=baseline))

    with llama_server(gguf_file(), build=8646) as url:
        yield Figure("Build 8646: a quick gate", gate(url))
        run = gencheck.run(url, SMOLLM, only="parameters", seed=seed, out=found)
        yield Figure("… `run --model --only parameters`", in_words(run))
        light.command("add", found, "--baseline", baseline)
        yield Figure("… the quick gate after `gencheck add`", gate(url))
    with llama_server(gguf_file(), build=CONDA_FORGE) as url:
        yield Figure("… on build 9222, which has the fix", gate(url))


def _text_from(line: str) -> str:
    answer = json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)
    choice = answer.get("choices", [answer])[0]
    return str(choice.get("text", choice.get("message", choice).get("content")))


def curl_lines(folder: Path, seed: int) -> Iterator[Figure]:
    """Each line is run as the Markdown report gives it, and the healthy builds take the broken one's port."""
    light, port = Light(folder, seed), free_port()
    for name, damage, flags, build in (
        ("RoPE scale 2", "", ("--rope-scale", "2"), None),
        ("end of turn is no stop", "no-stop", (), None),
        ("a NaN", "nan", (), CONDA_FORGE),
        ("Gemma's template", "", ("--no-jinja", "--chat-template", "gemma"), None),
        ("a penalty of 1.3", "", ("--repeat-penalty", "1.3"), None),
        ("layers swapped", "swapped", (), None),
        ("an extra BOS", "", ADD_BOS, None),
    ):
        with llama_server(gguf_file(damage=damage), *flags, build=build, port=port) as url:
            found = light.gate(name, url, "--depth", "quick", "--precision", "8").findings
            if not (first := next(iter(found), None)):
                yield Figure(f"`curl` for {name}", "**missed**")
                continue
            lines, shown = _CURL_LINE.findall(light.report(name)), first.reproduction
            if not (shown and shown.call):
                yield Figure(f"`curl` for {name}", f"`{first.id}`: no line is given")
                continue
            is_as_reported, healthy = _text_from(lines[0]) == shown.seen, []
        for healthy_build in (8646, CONDA_FORGE):
            with llama_server(gguf_file(), build=healthy_build, port=port):
                healthy.append(shown.is_exact and _text_from(lines[0]).strip() == (shown.expected or "").strip())
        said = "the reported text" if is_as_reported else "**another text**"
        yield Figure(
            f"`curl` for {name}", f"`{first.id}`: {said}; the expected text on {sum(healthy)} of 2 healthy builds"
        )
