"""Engines that this project did not write: a few live, their saved replies, and all of them behind `long`."""

import json
import re
import shlex
import subprocess

import pytest

import gencheck
from rig.ggufs import gguf_file
from rig.known_setups import FAULTY, HEALTHY, SETUPS
from rig.paths import SAVED_RUNS, SMOLLM, require
from rig.save_runs import judge_again
from rig.servers import llama_server
from tests.playback import RECORDED
from tests.tiny import problems

SAVED = sorted(path.name.removesuffix(".json.gz") for path in SAVED_RUNS.glob("*.json.gz"))
# What fits in CI's time, beside a healthy live run.
JUDGED_IN_CI = {
    "q4km.2.quick",
    "q4km-base-50k.0.quick",
    "gpt2-mlp.0.quick",
}
# True of healthy llama.cpp and Ollama too, beyond the quick depth, and only ever warnings.
DEFAULTS_AND_QUIRKS = {"top-k", "top-p", "min-p", "parameter-ignored", "stop-string"}


def assert_as_expected(run, setup):
    if setup.expect is None:
        assert run.verdict == "pass"
        assert set(problems(run)) <= (set() if run.depth == "quick" else DEFAULTS_AND_QUIRKS)
        assert not any("e+0" in finding.summary for finding in run.findings)
        return
    assert setup.expect in problems(run)
    if setup.expect.startswith("rope"):
        assert not {"unexplained", "prompt-truncated", "attention-window"} & set(problems(run))
    if setup.expect in ("layer", "constant-token"):
        assert [finding.id for finding in run.findings if finding.severity == "error"] == [setup.expect]
    if run.depth == "quick" and not setup.options().get("only"):
        assert problems(run)[0] == setup.expect
    assert setup.params.items() <= run.finding(setup.expect).params.items()
    if setup.value:
        tolerance = {"abs": 0.02} if setup.expect == "repetition-penalty" else {"rel": 0.2}
        assert run.finding(setup.expect).params["value"] == pytest.approx(setup.value, **tolerance)


def run_live(name, **options):
    setup = SETUPS[name]
    require(setup.needs)
    with setup.start() as target:
        run = gencheck.run(target, setup.model, **{"depth": "quick", **setup.options(), **options})
    assert_as_expected(run, setup)


def test_a_healthy_llama_server_passes():
    require(HEALTHY["q8"].needs)
    with HEALTHY["q8"].start() as url:
        run = gencheck.run(
            url, SMOLLM, prompts=["Name three rivers.", "What is a tide?"], only="case", temperature=0, max_tokens=32
        )
    assert (run.verdict, problems(run), run.noise.limit_for) == ("pass", [], "own")
    assert run.exchanges[0].rendering.prompt.startswith("<|im_start|>system\n")  # That token is also its BOS.


@pytest.mark.long
def test_the_snippet_in_a_bug_report_shows_the_fault(tmp_path):
    setup = FAULTY["scale-2"]
    require(setup.needs)
    with setup.start() as url:
        run = gencheck.run(url, SMOLLM, depth="quick", markdown=tmp_path / "report.md")
        snippet = re.search(r"```sh\n(curl .*?)\n```", (tmp_path / "report.md").read_text(), re.S)[1]
        reply = json.loads(subprocess.run(["sh", "-c", snippet], capture_output=True, check=True).stdout)
    assert_as_expected(run, setup)
    shown = run.findings[0].reproduction
    text = reply["content"] if "content" in reply else reply["choices"][0]["message"]["content"]
    assert shown.shrunk
    assert text == shown.seen != shown.expected


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n in JUDGED_IN_CI else pytest.mark.long) for n in SAVED]
)
def test_saved_replies(name):
    setup = SETUPS[name.partition(".")[0]]
    assert_as_expected(judge_again(SAVED_RUNS / f"{name}.json.gz", setup), setup)


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTY)
def test_every_fault(name):
    run_live(name)


@pytest.mark.long
@pytest.mark.parametrize("layer", [0, 7, 15, 22, 29])
def test_a_zeroed_tensor_does_not_pass(command, layer):
    require(HEALTHY["q8"].needs)
    with llama_server(gguf_file(damage=f"zeroed.{layer}")) as url:
        runs = [gencheck.run(url, SMOLLM, depth="quick"), gencheck.run(url, baseline=RECORDED)]
    assert not any(run.passed for run in runs)
    assert runs[0].findings[0].params["tensors"] == [f"blk.{layer}.ffn_down.weight"]
    for next_command in {run.next_command for run in runs if run.verdict == "inconclusive"}:
        status, out, _ = command(*shlex.split(next_command)[1:])
        assert (status, f"blk.{layer}.ffn_down.weight" in out) == (1, True)


@pytest.mark.long
@pytest.mark.parametrize(("seed", "depth"), [(0, "quick"), (1, "quick"), (2, "standard"), (3, "deep")])
@pytest.mark.parametrize("name", [name for name in HEALTHY if name != "ollama"])
def test_every_healthy_engine(name, seed, depth):
    run_live(name, seed=seed, depth=depth)
