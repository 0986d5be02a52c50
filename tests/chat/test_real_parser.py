"""A tiny model on llama-server. It cannot write a call, so known texts are forced through the server's own parser."""

from contextlib import nullcontext

import pytest

import gencheck
from gencheck.checks.chat.asking import QUICK_TOKENS
from rig.paths import llama_cpp_program, require
from tests.chat.curl_lines import answers_to_curl_lines
from tests.chat.templates import CALLS, KEEPS_OLD, OPENS, SWITCH, llama_server_with, template, thinking, with_template
from tests.families import folder_of

pytestmark = pytest.mark.slow
BOTH = ["tools", "reasoning"]


@pytest.fixture
def served(tmp_path):
    """Gives the model with its own template, and a server with that or another."""
    require(llama_cpp_program("llama-server"))
    return lambda own, *flags, other=None: (
        with_template(folder_of("llama"), own, tmp_path / "model"),
        llama_server_with(other or own, tmp_path, *flags),
    )


def run_on(model, server, only=BOTH, time_budget=1, **options):
    with server as url:
        return gencheck.run(url, model, depth="quick", only=only, time_budget=time_budget, **options)


def found(run):
    return [finding for finding in run.findings if finding.severity != "info"]


def note_of(run, name):
    return next(check.note for check in run.checks if check.name == name)


@pytest.mark.parametrize("shape", ["JSON in tags", "a tag for each argument"])
def test_a_sound_parser_passes_within_the_budget(served, shape):
    run = run_on(*served(thinking(calls=CALLS[shape])))
    assert (run.verdict, found(run)) == ("pass", [])
    assert sum(e.reply.completion_tokens or 0 for e in run.exchanges if e.check in BOTH) <= QUICK_TOKENS
    assert "9 forced texts" in note_of(run, "tools")
    assert "5 forced texts" in note_of(run, "reasoning")


def test_a_model_without_tools_is_not_accused(served):
    run = run_on(*served(template(calls="", tools="")))
    assert (found(run), note_of(run, "tools")) == ([], "the model's template takes no tools")
    assert not [exchange for exchange in run.exchanges if exchange.check in BOTH]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (thinking(tools=""), "leaves the tools out"),
        (thinking(result=""), "leaves tool results out"),
        (thinking(thought=KEEPS_OLD), "keeps the reasoning of earlier turns"),
    ],
    ids=["tools", "result", "reasoning"],
)
def test_a_wrong_template_is_named(served, other, words):
    run = run_on(*served(thinking(), other=other))
    (finding,) = found(run)
    assert (run.verdict, finding.id) == ("fail", "chat-template")
    assert words in finding.summary
    assert finding.evidence.prompts.expected != finding.evidence.prompts.seen


def test_an_ignored_switch_for_thinking(served):
    (finding,) = found(run_on(*served(thinking(), other=thinking(opening="")), only=["reasoning"]))
    assert (finding.id, finding.params["parameter"]) == ("parameter-ignored", "enable_thinking")


def test_thinking_that_the_engine_turns_on_by_default_is_only_a_setting(served):
    off_unless_asked = SWITCH.replace("enable_thinking is defined and ", "")
    run = run_on(*served(thinking(opening=off_unless_asked)), time_budget=120)  # The verdict needs the cause.
    assert (run.verdict, [finding.params.get("kind", finding.summary) for finding in found(run)]) == (
        "pass",
        ["thinking on"],
    )


def test_a_call_that_is_not_parsed_is_shown_by_the_curl_line(served, tmp_path):
    model, server = served(template(), other=template(calls=""))
    with server as url:
        run = run_on(model, nullcontext(url), only=["tools"], markdown=str(report := tmp_path / "report.md"))
        *_, message = [answer["choices"][0]["message"] for answer in answers_to_curl_lines(report)]
    parsing = run.finding("tool-call").evidence.parsing
    assert (run.verdict, "tool_calls" in message, "<tool_call>" in parsing.wrote) == ("fail", False, True)
    assert parsing.got.startswith(f"content: {message['content']}\n")  # Some builds leave it there, and some lose it.


@pytest.mark.parametrize("opening", [SWITCH, OPENS], ids=["a switch", "opened by the prompt"])
def test_reasoning_that_is_left_in_the_content_is_only_a_setting(served, opening):
    (finding,) = found(run_on(*served(thinking(opening=opening), "--reasoning-format", "none")))
    assert (finding.id, finding.blame, "--reasoning-format" in finding.fix) == ("reasoning", "settings", True)


@pytest.mark.long
def test_a_baseline_and_the_pytest_fixture_cover_both(served, command, tmp_path, request):
    model, sound = served(thinking())
    baseline = tmp_path / "baseline.json"
    assert command("record", "--model", model, "--out", baseline)[0] == 0
    plugin = request.getfixturevalue("gencheck")
    with sound as url:
        run = plugin.run(url, baseline=str(baseline), only=BOTH)
    assert "9 forced texts" in note_of(run, "tools")
    assert "5 forced texts" in note_of(run, "reasoning")
    with llama_server_with(thinking(result=""), tmp_path) as url, pytest.raises(BaseException, match="tool results"):
        plugin.run(url, baseline=str(baseline), only=BOTH)


def test_a_run_file_is_judged_again_alike(served, tmp_path):
    model, server = served(thinking(), other=thinking(result=""))
    first = run_on(model, server, out=str(file := tmp_path / "run.json"))
    again = gencheck.audit(str(file), model=model, time_budget=1)
    assert [finding.summary for finding in found(again)] == [finding.summary for finding in found(first)] != []
