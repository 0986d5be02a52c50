"""Launching, the matrix and bisection."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

import gencheck
from gencheck.engines.launching import running
from gencheck.engines.processes import end_process_tree, start_process
from gencheck.judging.not_checked import too_small_to_see
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Reply
from gencheck.records.run import Noise, Trial
from gencheck.sweep import matrix
from gencheck.sweep.journal import key_of
from gencheck.sweep.specification import Specification
from gencheck.sweep.trying import Attempt, attempt, close
from tests.mock_server import mock_server
from tests.playback import RECORDED, Playback
from tests.tiny import built_in

RELAY = f"{shlex.quote(sys.executable)} -S {shlex.quote(str(Path(__file__).with_name('relay.py')))}"


@pytest.fixture(scope="module")
def relay():
    with mock_server() as healthy, mock_server("bangs") as broken:
        yield f"{RELAY} {{port}} {healthy.url} {broken.url}"


@pytest.fixture
def baseline():
    return RECORDED


def has_ended(pid):
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True


def assert_ended(log):
    server, child = map(int, log.read_text().split()[:2])
    assert has_ended(server)
    assert has_ended(child)


def test_a_launched_server_is_ended_with_its_children_and_its_log_kept(relay, baseline, tmp_path):
    log = tmp_path / "server.log"
    assert gencheck.run(launch=f"{relay} --child", baseline=baseline, launch_log=log).verdict == "pass"
    assert_ended(log)


def test_a_child_that_must_be_killed_has_ended_when_the_tree_is_said_to_have():
    # It ignores SIGTERM, and its memory takes a while to free.
    child = (
        "import signal, os; signal.signal(15, signal.SIG_IGN); held = b'x' * 2**28; print(os.getpid()); signal.pause()"
    )
    with start_process(["sh", "-c", '"$0" -uc "$1" & wait', sys.executable, child], stdout=subprocess.PIPE) as server:
        pid = int(server.stdout.readline())
        end_process_tree(server)
        assert has_ended(pid)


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
    path, attempts = matrix_file(tmp_path, baseline, relay, axes), []

    def interrupted_once(*arguments, **keywords):
        attempts.append(arguments[2])
        if len(attempts) == 3:
            raise KeyboardInterrupt
        return attempt(*arguments, **keywords)

    monkeypatch.setattr(matrix, "attempt", interrupted_once)
    assert command("matrix", path)[0] == 3
    status, out, _ = command("matrix", path, "--out", tmp_path / "run.json")
    run = gencheck.load_run(tmp_path / "run.json")
    assert (status, run.culprit, run.findings[0].id) == (1, ["--trim"], "constant-token")
    assert "with --trim, unless --reuse is set" in " ".join(out.split())
    assert len(attempts) == 8 + 2, "eight combinations, the interrupted one, and the confirmation"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["matrix.toml", "run.json"]


@pytest.mark.parametrize(("flags", "status"), [(["", "-a", "--crash"], 0), (["", "--crash", "--crash=2"], 3)])
def test_most_combinations_have_to_start(relay, baseline, command, files, tmp_path, flags, status):
    result = command("matrix", matrix_file(tmp_path, baseline, relay, {"a": flags}), *files.flags)
    assert (result[0], "did-not-start" in files.run.coverage.not_judged) == (status, True)
    files.assert_agree(*result[:2])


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
    _, options = specification.run_of(specification, specification.defaults, Options())
    assert options.engine_options == {"n_gpu_layers": 0}


@pytest.mark.parametrize(
    ("versions", "status", "culprit"),
    [("v1,v2,crash,trim,trim=2", 1, ["trim"]), ("trim,trim=2", 1, []), ("v1,v2", 0, [])],
)
def test_bisection(relay, baseline, command, tmp_path, versions, status, culprit):
    arguments = ["--versions", versions, "--launch", f"{relay} --{{version}}", "--baseline", baseline]
    assert command("bisect", *arguments, "--out", tmp_path / "run.json")[0] == status
    assert gencheck.load_run(tmp_path / "run.json").culprit == culprit


def test_a_server_that_is_already_there_is_not_taken_for_the_launched_one(relay, healthy):
    with pytest.raises(GencheckError, match="already answers"):
        gencheck.run(healthy, launch=relay)


@pytest.mark.parametrize("target", ["habana:run_generation.py", "127.0.0.1:8080", "cmd:x", "http://127.0.0.1:1"])
def test_flags_that_would_be_dropped_are_refused(target):
    with pytest.raises(ValueError, match="its command needs"):
        Specification(model="m", target=target, axes={"a": ["", "--x=1"]})


def test_a_version_is_not_good_if_the_followed_fault_was_not_looked_for(relay, tiny_reference, tiny, baseline, command):
    arguments = ["bisect", "--versions", "trim,crash", "--launch", f"{relay} --{{version}}", "--finding", "cache"]
    assert "A baseline cannot show cache" in command(*arguments, "--baseline", baseline)[2]
    with built_in(tiny_reference, "constant-token") as garbage:
        result = attempt(garbage, Options(model=tiny, only=["cache"]), {}, Listener(), follow="cache")
    assert result.trial.outcome == "inconclusive"
    assert "could not be made" in result.trial.note


def test_a_cause_that_another_fault_may_hide_is_not_called_absent():
    result = attempt(Playback(1.5), Options(baseline=str(RECORDED)), {}, Listener(), follow="repetition-penalty")
    assert (result.trial.outcome, result.trial.note) == (
        "inconclusive",
        "It shows unexplained, which may hide repetition-penalty.",
    )


def test_an_engine_that_refuses_everything_is_a_row_and_no_abort():
    engine = Playback(spoil=lambda *_: Reply(error="HTTP 400: embeddings only", refused=True))
    trial = attempt(engine, Options(baseline=str(RECORDED)), {"key": "--embeddings"}, Listener()).trial
    assert (trial.outcome, trial.values) == ("inconclusive", {"key": "--embeddings"})


def test_a_result_is_not_recalled_once_the_program_has_changed(tmp_path):
    (program := tmp_path / "server.py").write_text("old")
    options = Options(launch=f"python {program} --log {tmp_path / 'log'}")
    before = key_of(None, options, False)
    (tmp_path / "log").write_text("it ran")
    assert key_of(None, options, False) == before
    program.write_text("newer")
    assert key_of(None, options, False) != before


def test_neither_a_report_nor_a_log_replaces_the_baseline(command, tmp_path):
    baseline = Path(shutil.copy(RECORDED, tmp_path))
    for arguments in (
        ["matrix", matrix_file(tmp_path, baseline, "x {port}", {"a": ["", "-a"]}), "--out"],
        ["run", "--launch", "x {port}", "--baseline", baseline, "--launch-log"],
    ):
        assert "is also an input" in command(*arguments, baseline)[2]
    assert baseline.read_bytes() == RECORDED.read_bytes()


@pytest.mark.parametrize(("line", "printed"), [("echo a && echo b", "a\nb\n"), ("echo '&&' a\\; <b>", "&& a; <b>\n")])
def test_only_a_command_with_operators_gets_a_shell(line, printed, tmp_path):
    with (tmp_path / "log").open("w+b") as log, running(line, log) as process:
        process.wait()
    assert (tmp_path / "log").read_text() == printed


def test_sigterm_ends_even_a_detached_server_where_there_is_no_handler(relay, tmp_path):
    code = "import sys, time, pathlib; from gencheck.engines.launching import launched\n"
    code += "with launched(sys.argv[1], None, pathlib.Path(sys.argv[2]), 20): print(flush=True); time.sleep(60)"
    launch, log = f"( setsid {relay} --child & ) ; sleep 60", tmp_path / "server.log"
    with subprocess.Popen([sys.executable, "-c", code, launch, log], stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        program.terminate()
    assert program.returncode == -signal.SIGTERM
    assert_ended(log)


def test_a_mistyped_option_stops_git_bisect(command):
    assert command("run", "--git-bisect", "--precison", "8")[0] == 128


def test_junit_shows_a_server_that_does_not_start(relay, command, tmp_path):
    command("run", "--launch", f"{relay} --crash", "--baseline", RECORDED, "--junit", tmp_path / "report.xml")
    assert "unknown flag" in ElementTree.parse(tmp_path / "report.xml").find(".//error").get("message")


def test_a_sweep_says_once_what_its_runs_could_not_see():
    def passed(bits, bound):
        noise = Noise(measured=0, limit=1, limit_for=bits, looks_like=bits, tokens=1, agreement=1, smallest_fault=bound)
        lines = [f"Within {bits}-bit weights.", *too_small_to_see([gencheck.Run(noise=noise)])]
        return Attempt(trial=Trial(values={}, outcome="pass"), not_checked=lines, noise=noise)

    sweep = gencheck.load_run("tests/data/formats/run-3.json").model_copy(update={"verdict": "pass"})
    close(sweep, [passed("8", 0.15), passed("4", 0.17), passed("8", 0.16)])
    assert sweep.not_checked == [
        "Within 8-bit weights.",
        "Within 4-bit weights.",
        "A fault that adds less than 0.17 logits of noise.",
    ]
