"""Baselines, the pytest plugin, launching, the matrix and bisection."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import gencheck
from gencheck.cli import exit_status_of
from gencheck.records.errors import GencheckError
from gencheck.sweep import matrix
from gencheck.sweep.specification import Specification
from tests.tiny import built_in, make_model, problems, reference_of

pytest_plugins = ["pytester"]

RELAY = f"{shlex.quote(sys.executable)} -S {shlex.quote(str(Path(__file__).with_name('relay.py')))}"


@pytest.fixture(scope="module")
def baseline(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "baseline.json"
    assert exit_status_of(["record", "--model", tiny, "--out", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def healthy(tiny_reference):
    with built_in(tiny_reference) as url:
        yield url


@pytest.fixture(scope="module")
def relay(tiny_reference, healthy):
    with built_in(tiny_reference, "wrong-position") as broken:
        yield f"{RELAY} {{port}} {healthy} {broken}"


def test_a_baseline_is_small_and_the_same_bytes_again(baseline, tiny, command, tmp_path):
    command("record", "--model", tiny, "--out", tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == baseline.read_bytes()
    assert baseline.stat().st_size < 500_000


@pytest.mark.parametrize("kind", ["", "openai:"])
def test_the_whole_path_is_checked(baseline, tiny_reference, healthy, kind):
    run = gencheck.run(kind + healthy, baseline=baseline)
    assert (run.verdict, run.noise.agreement) == ("pass", 1)
    assert run.noise.tokens > 800
    with built_in(tiny_reference, "rope-base=10000") as url:
        assert problems(gencheck.run(kind + url, baseline=baseline, precision="8"))[0] == "rope-base"


def test_a_baseline_needs_neither_torch_nor_transformers(baseline, healthy):
    code = f"import gencheck, sys; gencheck.run({healthy!r}, baseline={str(baseline)!r}); print(sorted(sys.modules))"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not any(f"'{name}'" in imported for name in ("torch", "transformers", "huggingface_hub"))


def test_a_baseline_of_another_model_is_an_error(baseline, healthy):
    with pytest.raises(GencheckError, match="record one for this model"):
        gencheck.run(healthy, "openai-community/gpt2", baseline=baseline)


def test_a_baseline_from_a_trusted_engine(command, tmp_path):
    path, base_model = tmp_path / "baseline.json", make_model(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    reference = reference_of(base_model)
    with built_in(reference) as url:
        assert command("record", "--from", url, "--out", path)[0] == 0
        assert gencheck.run(url, baseline=path).verdict == "pass"
    with built_in(reference, "rope-scale=2") as url:
        assert gencheck.run(url, baseline=path).verdict == "fail"


@pytest.mark.parametrize(("faults", "why"), [(["constant-token"], "repeats '!'"), ([], "it never stops")])
def test_a_broken_engine_is_not_trusted(tiny_reference, command, tmp_path, faults, why):
    with built_in(tiny_reference, *faults) as url:
        status, _, err = command("record", "--from", url, "--out", tmp_path / "baseline.json")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert why in err


def test_the_pytest_fixture_fails_with_the_report(pytester):
    pytester.makepyfile("""
        import pytest, sys

        def test_it_costs_nothing_until_used():
            assert "gencheck.api" not in sys.modules

        @pytest.mark.parametrize("text", ["Hello.", "#" * 200])
        def test_reply(gencheck, text):
            gencheck.check("Say hello.", text)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*FAIL  The output is broken: constant-token.*"])


def test_a_launched_server_is_ended_with_its_children_and_its_log_kept(relay, baseline, tmp_path):
    log = tmp_path / "server.log"
    assert gencheck.run(launch=f"{relay} --child", baseline=baseline, launch_log=log).verdict == "pass"
    for pid in map(int, log.read_text().split()[:2]):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_git_bisect_skips_a_server_that_does_not_start(relay, baseline, command):
    assert command("run", "--launch", f"{relay} --crash", "--baseline", baseline, "--git-bisect")[0] == 125


def matrix_file(folder, baseline, relay, axes):
    lines = [f"baseline = {json.dumps(str(baseline))}", f"launch = {json.dumps(relay + ' {flags}')}", "[axes]"]
    (folder / "matrix.toml").write_text(
        "\n".join(lines + [f"{name} = {json.dumps(values)}" for name, values in axes.items()])
    )
    return folder / "matrix.toml"


def test_the_matrix_finds_a_flag_that_needs_another_off_and_resumes(relay, baseline, command, tmp_path, monkeypatch):
    axes = {"graphs": ["", "--graphs"], "trim": ["", "--trim"], "reuse": ["", "--reuse"]}
    path, attempts, attempt = matrix_file(tmp_path, baseline, relay, axes), [], matrix.attempt

    def interrupted_once(*arguments):
        attempts.append(arguments[2])
        if len(attempts) == 3:
            raise KeyboardInterrupt
        return attempt(*arguments)

    monkeypatch.setattr(matrix, "attempt", interrupted_once)
    assert command("matrix", path)[0] == 3
    status, out, _ = command("matrix", path, "--out", tmp_path / "run.json")
    run = gencheck.load_run(tmp_path / "run.json")
    assert (status, run.culprit, run.findings[0].id) == (1, ["--trim"], "wrong-position")
    assert "with --trim, unless --reuse is set" in " ".join(out.split())
    assert len(attempts) == 8 + 2, "eight combinations, the interrupted one, and the confirmation"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["matrix.toml", "run.json"]


def test_every_combination_fails_or_does_not_start(relay, baseline, command, tmp_path):
    command(
        "matrix",
        matrix_file(tmp_path, baseline, f"{relay} --trim", {"a": ["", "--crash"]}),
        "--out",
        tmp_path / "run.json",
    )
    run = gencheck.load_run(tmp_path / "run.json")
    assert ([trial.outcome for trial in run.trials], run.culprit) == (["fail", "did-not-start"], [])
    assert run.reason.startswith("Every combination fails")


def test_many_axes_get_a_covering_array_without_the_excluded():
    axes = {name: [f"{name}0", f"{name}1", f"{name}2"] for name in "abcde"}
    rows = Specification(model="m", launch="x {flags}", axes=axes, exclude=[["a1", "b1"]]).combinations()
    pairs = {(row[x], row[y]) for row in rows for x in axes for y in axes if x < y}
    assert len(rows) < 25
    assert len(pairs) == 10 * 9 - 1
    assert ("a1", "b1") not in pairs


def test_library_engines_take_the_values_as_constructor_options():
    specification = Specification(model="m", target="llama-cpp:m.gguf", axes={"gpu": ["n_gpu_layers=0"]})
    _, options = specification.run_of(specification, specification.defaults, matrix.Options())
    assert options.engine_options == {"n_gpu_layers": 0}


@pytest.mark.parametrize(
    ("versions", "status", "culprit"),
    [("v1,v2,crash,trim,trim=2", 1, ["trim"]), ("trim,trim=2", 1, []), ("v1,v2", 0, [])],
)
def test_bisection(relay, baseline, command, tmp_path, versions, status, culprit):
    arguments = ["--versions", versions, "--launch", f"{relay} --{{version}}", "--baseline", baseline]
    assert command("bisect", *arguments, "--out", tmp_path / "run.json")[0] == status
    assert gencheck.load_run(tmp_path / "run.json").culprit == culprit
