"""Baselines, the matrix and bisection on the real llama-server."""

import json
from pathlib import Path

import pytest

import gencheck
from gencheck.cli import exit_status_of
from rig.ggufs import gguf_file
from rig.known_setups import FAULTY
from rig.paths import SMOLLM, llama_cpp_program, require
from rig.servers import THREADS, llama_server
from tests.tiny import problems

pytestmark = pytest.mark.long

CONDA_FORGE_BUILDS = "5649,6191,6402,6441,6800,6999,7126,7327,7423,7700,7880,8224,8606,8646"
INSTALL = Path(__file__).parent.parent / "rig" / "install-programs.sh"


@pytest.fixture(scope="module")
def real_baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "baseline.json"
    assert exit_status_of(["record", "--model", SMOLLM, "--out", str(path)]) == 0
    return path


def launch(build):
    return f"{llama_cpp_program('llama-server', build)} -m {gguf_file()} -t {THREADS} --port {{port}}"


@pytest.mark.parametrize(("build", "ignored"), [(8646, ["ignore_eos"]), (9222, [])])
@pytest.mark.parametrize("quantisation", ["Q8_0", "Q4_K_M"])
def test_a_baseline_fails_a_build_only_for_its_own_bug(real_baseline, quantisation, build, ignored):
    require(llama_cpp_program("llama-server", build))
    with llama_server(gguf_file(quantisation), build=build) as url:
        for _ in ("with an empty prompt cache", "with a full one"):
            run = gencheck.run(url, baseline=real_baseline)
            errors = [finding.params.get("parameter") for finding in run.findings if finding.severity == "error"]
            assert (run.verdict, errors) == ("fail" if ignored else "pass", ignored)


@pytest.mark.parametrize(
    ("name", "precision"), [("no-stop", None), ("nan", None), ("scale-2", None), ("base-10k", "8")]
)
def test_a_baseline_fails_real_faults(real_baseline, name, precision):
    require(FAULTY[name].needs)
    with FAULTY[name].start() as url:
        run = gencheck.run(url, baseline=real_baseline, precision=precision)
    assert (run.verdict, problems(run)[0]) == ("fail", FAULTY[name].expect)


def test_the_matrix_finds_one_bad_flag_among_four_axes(real_baseline, command, tmp_path):
    require(llama_cpp_program("llama-server"))
    (tmp_path / "flags.toml").write_text(f"""
        baseline = {json.dumps(str(real_baseline))}
        launch = {json.dumps(launch(9222) + " {flags}")}
        [axes]
        attention = ["-fa off", "-fa on"]
        batch = ["", "-ub 64"]
        end = ["", "--ignore-eos"]
        slots = ["", "-np 2"]
    """)
    status, *_ = command("matrix", tmp_path / "flags.toml", "--out", tmp_path / "run.json")
    run = gencheck.load_run(tmp_path / "run.json")
    assert (status, run.culprit, problems(run)[0]) == (1, ["--ignore-eos"], "eos-suppressed")
    assert all((trial.outcome == "fail") == bool(trial.values["end"]) for trial in run.trials)


def test_bisection_finds_the_first_build_that_ignores_ignore_eos(command, tmp_path):
    arguments = ["--versions", CONDA_FORGE_BUILDS, "--setup", f"{INSTALL} llama.cpp-{{version}}", "--model", SMOLLM]
    arguments += ["--launch", launch("{version}"), "--finding", "parameter-ignored:ignore_eos"]
    assert command("bisect", *arguments, "--out", tmp_path / "run.json")[0] == 1
    run = gencheck.load_run(tmp_path / "run.json")
    assert (run.culprit, run.findings[0].params["parameter"]) == (["7700"], "ignore_eos")
