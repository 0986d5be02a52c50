"""Nothing of the user's is destroyed, and no file is opened up to others."""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

import gencheck
from gencheck.records.baseline import load_baseline
from gencheck.records.replacing import kind_of
from tests.playback import RECORDED
from tests.report_files import ReportFiles
from tests.test_formats import FORMATS

URL = "http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_log(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("log.jsonl").write_text(json.dumps({"prompt": "Hi", "output": "!" * 200}) + "\n")
    before = os.umask(0o022)
    yield
    os.umask(before)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    "typo",
    [
        "audit typo.jsonl",
        "audit log.jsonl --model ./typo",
        "audit log.jsonl --weights typo.gguf",
        "audit log.jsonl --prompt-file typo.txt",
        "audit log.jsonl --device gpu",
        f"run {URL} --only nosuchcheck",
        f"run {URL} --baseline typo.json",
        f"run {URL} --baseline log.jsonl",
        f"run {URL} --prompts typo.txt",
        f"run {URL} --header x",
        f"run {URL} --against typo",
        "run typo",
        "run --launch server",
        "watch typo.jsonl",
        "watch --upstream typo",
        "lint ./typo",
        "report typo.json",
        "matrix typo.toml",
        f"bisect {URL} --versions 1",
    ],
)
def test_a_typo_touches_no_file(command, files, typo):
    assert command("audit", "log.jsonl", *files.flags)[0] == 1
    before = contents()
    assert (command(*typo.split(), *files.flags)[0], contents()) == (2, before)


@pytest.mark.parametrize("flag", ["--out", "--html", "--markdown", "--junit"])
@pytest.mark.parametrize(
    "content",
    [RECORDED.read_bytes(), b"# Notes\n", b'{"format": 1}', b"<!doctype html><title>Mine</title>", b"\xff\0"],
    ids=["baseline", "notes", "json", "page", "bytes"],
)
def test_a_file_that_is_no_report_is_not_replaced(command, flag, content):
    Path("mine").write_bytes(content)
    status, _, error = command("audit", "log.jsonl", flag, "mine")
    assert (status, "would be lost" in error, Path("mine").read_bytes()) == (2, True, content)


def test_a_report_replaces_only_one_of_its_kind_or_an_empty_file(command, files):
    files.paths["html"].touch()
    assert [command("audit", "log.jsonl", *files.flags)[0] for _ in range(2)] == [1, 1]
    assert command("audit", "log.jsonl", "--html", files.paths["out"])[0] == 2


@pytest.mark.parametrize("path", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_the_files_of_every_release_are_known(path):
    assert kind_of(str(path)) == ("out" if path.name.startswith("run") else "baseline")


@pytest.mark.parametrize("name", ["-", "link", "run.json"])
def test_an_input_is_not_replaced_under_any_name(command, monkeypatch, name):
    gencheck.audit("log.jsonl", out="run.json")
    os.link("run.json", "link")
    before = contents()
    with Path("run.json").open() as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert (command("audit", name, "--out", "run.json")[0], contents()) == (2, before)


def test_a_launch_log_is_added_to_and_is_no_baseline(command):
    Path("log").write_text("mine\n")
    shutil.copy(RECORDED, "baseline.json")
    for log in ("log", "new", "baseline.json"):
        assert command("run", "--launch", "echo started {port}", "--launch-log", log)[0] == 2
    assert Path("log").read_text().startswith("mine\nstarted")
    assert (Path("baseline.json").read_bytes(), mode_of("new")) == (RECORDED.read_bytes(), 0o600)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_one_unwritable_file_loses_neither_the_others_nor_the_verdict(command):
    status, out, error = command("audit", "log.jsonl", "--out", "/dev/full", "--junit", "junit.xml")
    assert (status, out.split()[0], "No space left" in error) == (2, "FAIL", True)
    assert 'failures="1"' in Path("junit.xml").read_text()


def test_an_earlier_pass_does_not_stay_on_a_full_disk(command, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    gencheck.check("Hi", "Hello there.", out="run.json")
    monkeypatch.setattr(Path, "replace", full)
    assert (command("audit", "log.jsonl", "--out", "run.json")[0], Path("run.json").read_text()) == (2, "")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_file_keeps_its_mode(command, files, mode):
    for path in files.paths.values():
        path.touch()
        path.chmod(mode)
    command("audit", "log.jsonl", *files.flags)
    assert set(map(mode_of, files.paths.values())) == {mode}


@pytest.mark.parametrize(
    ("words", "mode"),
    [
        ("audit log.jsonl", 0o600),
        ("audit log.jsonl --redact", 0o644),
        ("run {url} --depth quick --prompt Hi", 0o600),
        ("run {url} --depth quick", 0o644),
    ],
)
def test_a_new_file_with_the_users_text_is_private(command, mock, tmp_path, words, mode):
    command(*words.format(url=mock().url).split(), *(files := ReportFiles(tmp_path)).flags)
    assert set(map(mode_of, files.paths.values())) == {mode}


@pytest.mark.parametrize(
    "damage",
    [lambda text: f"<<<<<<< HEAD\n{text}", lambda text: text[:-100], lambda text: text.replace(": 2", ": 99", 1)],
)
def test_record_drops_no_regression(command, tiny, damage):
    assert load_baseline(FORMATS / "baseline-2.json").regressions
    Path("baseline.json").write_text(damage((FORMATS / "baseline-2.json").read_text()))
    before = contents()
    status, _, error = command("record", "--model", tiny, "--out", "baseline.json")
    assert (status, "regressions" in error, contents()) == (2, True, before)


@pytest.mark.parametrize(("words", "status"), [(3000, 2), (930, 0)])
def test_record_takes_a_long_prompt_or_says_why_not(command, tiny, words, status):
    Path("prompts.txt").write_text("Hello there.\n" + " the" * words + "\n")
    got, _, error = command("record", "-m", tiny, "--raw", "--depth", "quick", "--prompts", "prompts.txt", "--out", "b")
    assert (got, "Prompt 2 leaves no room" in error) == (status, bool(status))
