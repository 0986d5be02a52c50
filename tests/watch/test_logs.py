"""watch on standard input and on a growing file."""

import io
import json
import os
import stat
import sys
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

from gencheck.auditing.audit import audit_exchanges
from gencheck.options import Options
from gencheck.readers.base import Fields
from gencheck.readers.text_files import lines_in
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import load_run
from gencheck.records.request import Request
from gencheck.server.faults import parse_faults
from gencheck.watch.follow import GrowingFile
from gencheck.watch.logs import Log
from rig.watching import wait_for, watching
from tests.tiny_decoder import generator_of

SECRET = "Zanzibar"
SOUND = {"prompt": f"Where is {SECRET}?", "output": f"{SECRET} lies off the coast of Tanzania."}


def garbage(number):
    return {"prompt": f"Where is {SECRET} {number}?", "output": f"{SECRET} " + "!" * 200}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def piped(command, monkeypatch, tmp_path):
    """Gives the exit status, what was printed, and what --on-alarm got."""
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode()))))
        Path("alarms").write_text("")
        own = "--metrics-port", 0, "--on-alarm", "cat >> alarms", "--out", "run.json"
        status, out, error = command("watch", "-", *own, *arguments)
        return status, " ".join((out + error).split()), list(map(json.loads, Path("alarms").read_text().splitlines()))

    return run


def on_disk():
    return "".join(path.read_text() for path in Path().rglob("*") if path.is_file())


def test_sound_traffic_with_a_rare_defect_passes_and_no_text_is_kept(piped):
    status, said, alarms = piped(lines(garbage(n) if n % 200 == 7 else SOUND for n in range(2000)))
    assert (status, alarms) == (0, [])
    assert "Judged 2,000 of 2,000 replies" in said
    assert load_run("run.json").finding("constant-token").evidence.seen == 10
    assert SECRET not in on_disk() + said


@pytest.mark.parametrize("redacts", [False, True])
def test_broken_text_on_one_replica_raises_one_alarm(piped, redacts):
    records = [
        (garbage(n) if n > 400 and n % 4 == 1 else SOUND) | {"replica": "abcd"[n % 4], "created": 1_790_000_000 + n}
        for n in range(1200)
    ]
    status, said, (found,) = piped(lines(records), *["--redact"] * redacts)
    assert (status, found["id"], found["alarm"]["slice"]) == (1, "constant-token", {"replica": "b"})
    assert (found["alarm"]["first_reply"], found["alarm"]["since"]) == (402, "2026-09-21T14:20:01+00:00")
    assert "Alarm on replica b" in said
    assert "Alarm on replica b" in Path(found["report"]).read_text()
    assert load_run(found["run_file"]).verdict == load_run("run.json").verdict == "fail"
    assert "Tanzania" not in on_disk()
    assert (SECRET in on_disk() + said) != redacts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (lines([garbage(1)]), 1),
        (lines([SOUND]), 0),
        (lines([SOUND]) + "{broken\n" * 30, 3),
        (json.dumps([SOUND, garbage(1)], indent=2), 1),
        ("prompt,output\n" + "Hi,Hello there.\n" * 3, 0),
        ("INFO starting\nINFO Generated response cmpl-1: output: '" + "!" * 200 + "', finish_reason: length\n", 1),
        (lines([{"prompt": "Hi", "error": {"code": 500, "message": "CUDA error"}}] * 100), 1),
        (lines([{"prompt": "Hi", "error": {"code": 503, "message": "loading"}}] * 100), 3),
        (lines([{"prompt": "Hi", "output": "a", "completion": "b"}]), 2),
        ("", 2),
    ],
    ids=range(10),
)
def test_the_exit_status_is_the_usual_one(piped, text, expected):
    assert piped(text)[0] == expected


def test_a_failing_command_does_not_end_the_watch(piped):
    status, said, _ = piped(lines(map(garbage, range(100))), "--on-alarm", "exit 7")
    assert (status, "ended with status 7" in said, "Judged 100 of 100" in said) == (1, True, True)


def generated(reference, count, *faults, temperature=0.7, start=0, tokens=40):
    generator, random = generator_of(reference, parse_faults(faults)), np.random.default_rng(start)
    for number in range(start, start + count):
        prompt = reference.card.vocabulary.decode(random.integers(1000, 4000, 12).tolist())
        request = Request.raw(prompt, temperature=temperature, max_tokens=tokens, seed=number)
        text = "".join(step.text for step in generator.steps(generator.prompt_ids(request), request.settings))
        yield {
            "prompt": prompt,
            "output": text,
            "temperature": temperature,
            "max_tokens": tokens,
            "finish_reason": "length",
        }


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_replay_names_a_fault_that_begins_later(piped, tiny, tiny_reference, temperature):
    sound = lines(generated(tiny_reference, 60, temperature=temperature))
    options = "--model", tiny, "--raw", "--precision", "fp16"
    status, said, alarms = piped(sound, *options)
    assert (status, alarms) == (0, []), said
    assert not load_run("run.json").exchanges
    faulty = lines(generated(tiny_reference, 40, "rope-scale=2", temperature=temperature, start=100))
    status, said, (found,) = piped(sound + faulty, *options)
    assert (status, found["id"], found["alarm"]["slice"]) == (1, "rope-scale", {}), said
    assert 55 <= found["alarm"]["first_reply"] <= 64


def test_replies_that_cannot_be_replayed_do_not_pass(piped, tiny):
    status, said, _ = piped(lines([{"output": f"It is {n}."} for n in range(100)]), "--model", tiny)
    assert (status, "100 had no prompt" in said) == (3, True)


def test_a_file_is_followed_through_half_lines_rotation_and_truncation(tmp_path):
    (path := tmp_path / "log").write_text("one\ntw")
    followed = lines_in(GrowingFile(str(path)))
    assert next(followed) == "one\n"
    with path.open("a") as writer:
        print("o\nthr", end="", file=writer, flush=True)
        assert next(followed) == "two\n"
        path.rename(tmp_path / "log.1")
        path.write_text("four\n")
        print("ee\ncut", end="", file=writer, flush=True)
    assert [next(followed) for _ in range(3)] == ["three\n", "cut\n", "four\n"]
    os.truncate(path, 0)
    path.write_text("five, which is longer\n")
    assert next(followed) == "five, which is longer\n"


@pytest.mark.slow
def test_a_growing_log_is_judged_as_it_is_written(tmp_path):
    (log := tmp_path / "log.jsonl").write_text("")
    with watching(tmp_path / "watch", log) as watch, log.open("a", buffering=1) as writer:
        writer.write(lines([SOUND]))
        watch.wait_until_judged(1)
        writer.write(lines(map(garbage, range(12))))
        assert wait_for(lambda: watch.alarms)[0]["alarm"]["first_reply"] == 2
        assert watch.metric("gencheck_alarm_active", signal="text") == 1
        assert watch.metric("gencheck_flagged_replies_total", finding="constant-token") == 12
        assert watch.stop() == 1


def test_a_short_burst_is_no_alarm_and_no_pass(piped, tiny, tiny_reference):
    burst = generated(tiny_reference, 6, "rope-scale=2", temperature=0, start=100)
    records = [*burst, *generated(tiny_reference, 70, temperature=0)]
    status, said, alarms = piped(lines(records), "--model", tiny, "--raw", "--precision", "fp16")
    assert (status, alarms, "too few for an alarm" in said) == (3, [], True)


@pytest.mark.slow
def test_a_short_watch_that_is_stopped_still_judges_its_replies(tiny, tiny_reference, tmp_path):
    (log := tmp_path / "log.jsonl").write_text(lines(generated(tiny_reference, 4, "rope-scale=2", temperature=0)))
    with watching(tmp_path / "watch", log, "--model", tiny, "--raw", "--precision", "fp16") as watch:
        watch.wait_until_judged(4)
        assert watch.stop() == 1


def test_a_table_may_go_on_with_its_columns_in_another_order(piped):
    assert piped("prompt,response\nHi,Hello.\nresponse,prompt\n" + "!" * 200 + ",Hi\n")[0] == 1


def test_ollamas_requests_to_load_a_model_are_no_replies(piped):
    load = {"model": "m", "response": "", "done": True, "done_reason": "load"}
    status, said, _ = piped(lines([load] * 20 + [SOUND]))
    assert (status, "Judged 1 of 1" in said) == (0, True)


def test_the_worst_of_many_sampled_replies_are_no_evidence_of_a_temperature(tiny, tiny_reference):
    def temperature_found(**notes):
        exchanges = [
            Exchange(
                id=str(n), request=Request.raw(r["prompt"], temperature=0.7), reply=Reply(text=r["output"]), notes=notes
            )
            for n, r in enumerate(hot)
        ]
        run = audit_exchanges(exchanges, Options(model=tiny, raw=True, precision="fp16", time_budget=0), Listener())
        return "temperature" in [finding.id for finding in run.findings]

    hot = list(generated(tiny_reference, 12, temperature=1.2))
    assert (temperature_found(), temperature_found(is_suspect=True)) == (True, False)


def test_an_open_pipe_holds_nothing_back(tmp_path):
    with watching(tmp_path, "-") as watch:
        watch.process.stdin.write(lines([SOUND, *map(garbage, range(10))]).encode())
        watch.process.stdin.flush()
        (found,) = wait_for(lambda: watch.alarms, 30)
        assert watch.stop() == 1
    assert {stat.S_IMODE(Path(tmp_path, found[name]).stat().st_mode) for name in ("run_file", "report")} == {0o600}


@pytest.mark.parametrize("odd", ['{"prompt": "x", "response": "Fine.", "output": "Other."}', "[[]]", "7", '{"a": '])
@pytest.mark.parametrize("place", [0, 50])
def test_an_odd_record_is_one_bad_line(piped, odd, place):
    status, _, alarms = piped(lines([SOUND] * place) + odd + "\n" + lines(map(garbage, range(70))))
    assert (status, len(alarms), load_run("run.json").coverage.judged) == (1, 1, place + 70)


@pytest.mark.parametrize(("rows", "header"), [(30, "prompt,response\n"), (30, ""), (3, "")])
def test_half_a_cell_swallows_no_row(tmp_path, rows, header):
    (path := tmp_path / "log.csv").write_text('prompt,response\nHi,Hello.\nq,"The river\nflows')
    traffic = (log := Log(str(path), Fields(), None)).traffic()
    assert next(traffic).exchange.reply.text == "Hello."
    path.rename(tmp_path / "old")
    path.write_text(header + "q,Again.\n" * rows)
    if rows < 8:  # Too few to be sure, so they come out when the watch is stopped.
        threading.Timer(1.5, log.stop).start()
    bad, *others = islice(traffic, rows + 2)
    assert (bad.reason, [each.exchange.reply.text for each in others[1:]]) == ("unreadable", ["Again."] * rows)


def test_two_half_cells_are_two_bad_lines(piped):
    piped("prompt,response\n" + ('q,"half\n' + "Hi,Hello.\n" * 40) * 2)
    assert load_run("run.json").coverage.outcomes == {"judged": 80, "unreadable": 2}


def test_a_hanging_command_holds_up_no_alarm_and_is_ended(piped, monkeypatch):
    monkeypatch.setattr("gencheck.watch.alarms._COMMAND_SECONDS", 3)
    failures = [{"prompt": "Hi", "error": {"code": 500, "message": "CUDA error"}}] * 70
    command = "cat >> alarms; sleep 600 & echo $! >> started; wait"
    status, said, alarms = piped(lines([*map(garbage, range(70)), *failures]), "--on-alarm", command)
    first, second = Path("started").read_text().split()
    assert (status, len(alarms), said.count("did not finish")) == (1, 2, 2)
    assert said.index("did not finish") > said.rindex("The alarm is in")
    for each in (first, second):
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(int(each)).status() == psutil.STATUS_ZOMBIE


def test_an_alarm_is_kept_although_the_folder_of_out_is_gone(tmp_path):
    (gone := tmp_path / "gone").mkdir()
    with watching(tmp_path, "-", "--out", gone / "run.json") as watch:
        watch.metric("gencheck_judging")
        gone.rmdir()
        watch.process.communicate(lines(map(garbage, range(70))).encode(), 60)
    assert load_run(tmp_path / watch.alarms[0]["run_file"]).verdict == "fail"
    assert (watch.output.count("FAIL"), "--alarm-dir" in watch.output) == (2, False)


def test_a_busy_pipe_that_is_stopped_can_pass(tmp_path):
    with watching(tmp_path, "-") as watch, suppress(BrokenPipeError):
        watch.metric("gencheck_judging")
        for number in range(3000):
            os.write(watch.process.stdin.fileno(), lines([SOUND]).encode())
            time.sleep(0.005)
            if number == 100:
                watch.process.terminate()
    assert "PASS" in watch.output
