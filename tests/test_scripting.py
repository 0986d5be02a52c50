"""What scripts and CI logs rely on."""

import json
import time

import pytest

import gencheck
from gencheck.cli import screen


def test_the_run_file_can_go_to_standard_output(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reply.txt").write_text("!" * 200)
    status, out, error = command("audit", "reply.txt", "--out", "-")
    assert (status, json.loads(out)["verdict"], "FAIL" in error) == (1, "fail", True)
    assert [path.name for path in tmp_path.iterdir()] == ["reply.txt"]


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [("sound", "constant", 1), ("constant", "sound", 0), ("constant", "constant", 0), ("constant", "empty", 1)],
)
def test_a_worse_run_exits_with_1_if_strict(command, tmp_path, before, now, expected):
    for name, text in {"sound": "The Nile.", "constant": "!" * 200, "empty": ""}.items():
        gencheck.check("Name a river.", text, out=tmp_path / name)
    assert command("report", tmp_path / before, tmp_path / now, "--strict")[0] == expected
    assert command("report", tmp_path / before, tmp_path / now)[0] == 0


def test_a_log_gets_lines_during_a_long_step(monkeypatch, capsys):
    monkeypatch.setattr(screen, "_SECONDS_BETWEEN_LINES", 0.01)
    said, deadline = "", time.monotonic() + 60
    with screen.Progress() as progress:
        progress.stage("Asking the engine: cache, request 3")
        while said.count("request 3") < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert said.count("Asking the engine: cache, request 3; ") >= 3
