"""A live run's verdict covers only what was judged."""

import os
import shlex

import pytest

import gencheck
from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.launching import free_port
from gencheck.engines.registry import open_engine
from gencheck.records.exchange import Reply
from tests.mock_server import MODES
from tests.playback import RECORDED, Playback
from tests.report_files import squeezed
from tests.tiny import problems

PASS, FAIL, COULD_NOT_RUN, INCONCLUSIVE = range(4)

# For each mode: the exit status against the baseline, and words of the report.
VERDICTS = {
    "ok": (PASS, "Judged 18 of 18 requests."),
    "slow:0.01": (PASS, ""),
    "429every:5": (PASS, "Judged 18 of 18 requests."),
    "502html:6": (PASS, "3 needed a retry"),
    "503once:5": (PASS, "1 needed a retry"),
    "reset:1": (PASS, "1 needed a retry"),
    "reset:5": (PASS, "1 needed a retry"),
    "400unknown": (PASS, ""),
    "400maxtok": (PASS, "Judged 18 of 18 requests."),
    "echo400:400": (PASS, ""),
    "ownloop": (PASS, ""),
    "502json:4": (INCONCLUSIVE, "answered only on a retry"),
    "400chat": (INCONCLUSIVE, "12 refused with HTTP 400"),
    "400after:3": (INCONCLUSIVE, "refused with HTTP 400"),
    "429after:10": (INCONCLUSIVE, "3 refused with HTTP 429"),
    "filter:3": (INCONCLUSIVE, "content filter"),
    "hang:5": (INCONCLUSIVE, "Judged 5 of 6 requests; 1 got no reply."),
    "die:5": (INCONCLUSIVE, "whether it crashed"),
    "drip:5": (INCONCLUSIVE, "still sending"),
    "driphead:5": (INCONCLUSIVE, "no reply within 1 s"),
    "nochoices:5": (INCONCLUSIVE, "no reply of"),
    "weird:5": (INCONCLUSIVE, "no reply of"),
    "401after:10": (COULD_NOT_RUN, "GENCHECK_API_KEY"),
    "500chat": (FAIL, "12 failed with HTTP 500"),
    "500after:8": (FAIL, "engine-error"),
    "echoauth": (FAIL, "engine-error"),
    "bangs": (FAIL, "constant-token"),
    "reasonchat": (FAIL, "constant-token"),
    "null": (FAIL, ""),
    "nullchat": (FAIL, ""),
    "canned": (FAIL, ""),
    "cannedchat": (FAIL, ""),
    "huge:3": (FAIL, "50,000 words when max_tokens is 48"),
    **{f"wrong:{n}": (FAIL, "wrong-reply" if n > 1 else "") for n in (1, 2, 3, 5)},
}


def test_every_mode_has_a_verdict():
    assert {mode.partition(":")[0] for mode in VERDICTS} == set(MODES)


@pytest.mark.parametrize("mode", VERDICTS)
def test_a_mode_against_a_baseline(command, mock, files, mode):
    expected, words = VERDICTS[mode]
    strict = ["--strict"] * (expected == PASS)
    status, out, err = command("run", mock(mode).url, "--baseline", RECORDED, "--timeout", 1, *files.flags, *strict)
    assert status == expected
    assert words in squeezed(out + err)
    if status == COULD_NOT_RUN:
        assert (files.run.verdict, files.run.coverage.asked) == ("inconclusive", 11)
    else:
        files.assert_agree(status, out)
    assert (status == INCONCLUSIVE) == ("Next: gencheck run" in out)


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        ("500chat", "HTTP 500"),
        ("400chat", "HTTP 400"),
        ("reasonchat", "in its reasoning"),
        ("canned", "the same reply"),
    ],
)
def test_a_broken_engine_is_not_recorded(command, mock, tmp_path, mode, words):
    status, _, err = command("record", "--from", mock(mode).url, "--out", tmp_path / "baseline.json")
    assert (status, (tmp_path / "baseline.json").exists()) == (COULD_NOT_RUN, False)
    assert words in err


def test_errors_after_the_first_probes_are_a_finding_without_a_model(mock):
    run = gencheck.run(mock("500after:20").url)
    assert (run.verdict, run.findings[0].id) == ("fail", "engine-error")
    assert run.findings[0].evidence.seen == run.coverage.not_judged["error-500"]


class Spoilt(Engine):
    """A real engine, some of whose replies are replaced."""

    def __init__(self, url, spoil):
        self._engine, self._spoil, self.sent = open_engine(url, EngineOptions()), spoil, 0
        self.info = self._engine.info

    def generate(self, request):
        self.sent += 1
        return self._spoil(self.sent, request) or self._engine.generate(request)


def error(status):
    return Reply(error=f"HTTP {status}: no", refused=status < 500)


@pytest.mark.parametrize(("status", "verdict"), [(500, "fail"), (400, "inconclusive")])
def test_an_engine_that_stops_answering_after_the_quick_probes(healthy, tiny, status, verdict):
    engine = Spoilt(healthy, lambda number, _: number > 18 and error(status))
    run = gencheck.run(engine, tiny)
    assert (run.verdict, problems(run)) == (verdict, ["engine-error" if status == 500 else "refused"])
    assert run.coverage.asked == engine.sent


def test_an_engine_that_one_long_prompt_kills(healthy, tiny):
    seen = []
    engine = Spoilt(healthy, lambda _, request: seen.append(len(request.text) > 1500) or (any(seen) and error(500)))
    run = gencheck.run(engine, tiny, only="length")
    assert run.verdict != "pass"
    assert "errors check" not in run.reason
    assert "the engine answered no other" in run.reason, run.reason


def test_an_engine_that_refuses_every_chat(healthy, tiny):
    run = gencheck.run(Spoilt(healthy, lambda _, request: request.messages and error(400)), tiny, depth="quick")
    assert (run.verdict, run.coverage.groups["chats"].judged) == ("inconclusive", 0)


def test_each_of_the_users_prompts_has_to_be_judged(healthy, tiny):
    engine = Spoilt(healthy, lambda _, request: request.text == "Two" and error(400))
    run = gencheck.run(engine, tiny, depth="quick", prompts=["One", "Two", "Three"], temperature=0, max_tokens=8)
    assert (run.verdict, run.coverage.cases_not_judged) == ("inconclusive", 1)
    assert [case.not_judged for case in run.cases] == [{}, {"refused-400": 1}, {}]


def test_a_refused_optional_setting_is_no_gap(healthy, tiny):
    engine = Spoilt(healthy, lambda _, request: request.settings.logit_bias and error(400))
    run = gencheck.run(engine, tiny, only="parameters")
    assert (run.verdict, set(run.coverage.not_judged)) == ("pass", {"unsupported"})


def test_one_404_does_not_end_the_chats(healthy, tiny):
    engine = Spoilt(healthy, lambda number, _: number == 9 and error(404))
    run = gencheck.run(engine, tiny, depth="quick", prompts=["Hi"] * 10, temperature=0, max_tokens=4)
    assert (run.coverage.not_judged, problems(run)) == ({"refused-404": 1}, ["refused"])
    assert run.coverage.groups["chats"].judged == 12


def test_noise_over_the_limit_is_no_pass_and_leads_to_lint():
    engine = Playback(0.45)
    engine.info.precision, engine.info.weight_file = "8", "my model.gguf"
    run = gencheck.run(engine, baseline=RECORDED)
    assert (run.verdict, problems(run)) == ("inconclusive", ["unexplained"])
    assert shlex.split(run.next_command) == ["gencheck", "lint", "my model.gguf", "--model", run.model]
    assert [check.name for check in run.checks if check.inconclusive] == ["agreement"]
    assert gencheck.run(engine, baseline=RECORDED, precision="8").verdict == "fail"


def test_a_pass_says_what_it_could_not_see(command, mock):
    out = squeezed(command("run", mock().url, "--baseline", RECORDED)[1])
    assert "precision is unknown" in out
    assert "Give --precision" in out
    assert "cache, concurrency, length (--verbose says why)" in out
    assert "precision is unknown" not in squeezed(
        command("run", mock().url, "--baseline", RECORDED, "--precision", 8)[1]
    )


def test_the_next_command_settles_a_run_without_a_model(command, healthy, tiny, monkeypatch):
    monkeypatch.setattr("gencheck.runner.served_model.model_on_this_machine", lambda _: None)
    status, out, err = command("run", healthy, "--depth", "quick", "--seed", 3)
    assert (status, "Without --model" in err) == (INCONCLUSIVE, True)
    words = shlex.split(next(line for line in out.splitlines() if line.startswith("Next: ")))[2:]
    assert words == ["run", healthy, "--depth", "quick", "--seed", "3", "--model", "MODEL"]
    assert command(*words[:-1], tiny)[0] == PASS


@pytest.mark.parametrize(
    "failure", [["run", "http://127.0.0.1:{port}"], ["run", "--launch", "false {{port}}"], ["audit", os.devnull]]
)
def test_an_earlier_pass_does_not_stay_in_the_files(command, mock, files, failure):
    assert command("run", mock().url, "--baseline", RECORDED, *files.flags)[0] == PASS
    assert command(*(word.format(port=free_port()) for word in failure), *files.flags)[0] == COULD_NOT_RUN
    assert (files.run.verdict, "PASS" in files.text, 'errors="0"' in files.text) == ("inconclusive", False, False)


def test_an_earlier_pass_is_gone_before_the_engine_is_asked(files):
    seen = []
    gencheck.run(Playback(), baseline=RECORDED, **files.paths)
    gencheck.run(
        Playback(spoil=lambda _, pieces: seen.append(files.run.verdict) or pieces), baseline=RECORDED, **files.paths
    )
    assert set(seen) == {"inconclusive"}


def test_no_file_is_lost_to_another(command, mock, tmp_path):
    (path := tmp_path / "kept").write_text("Hi")
    for arguments in (
        ["audit", RECORDED, "--prompt-file", path, "--out", path],
        ["run", mock().url, "--prompts", path, "--html", path],
        ["run", mock().url, "--out", path, "--html", path],
        ["run", "--launch", "server {port}", "--launch-log", path, "--out", path],
        ["record", "--model", path, "--out", path],
        ["lint", path, "--junit", path],
    ):
        assert (command(*arguments)[0], path.read_text()) == (COULD_NOT_RUN, "Hi")


def test_the_run_file_of_a_lost_baseline_run_needs_no_model(command, mock, files):
    command("run", mock("401after:10").url, "--baseline", RECORDED, *files.flags)
    run = gencheck.audit(files.paths["out"])
    assert (run.model, run.reference, run.verdict) == (None, None, "inconclusive")
