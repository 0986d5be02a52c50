import pytest

import gencheck
from tests.chat.scripted_server import scripted_server


def tools_run(fault=""):
    with scripted_server(fault) as url:
        return gencheck.run(url, only=["tools", "reasoning"], depth="standard")


def status_of(run, name):
    return next(check.status for check in run.checks if check.name == name)


def test_a_sound_server_passes_the_check():
    run = tools_run()
    assert (run.findings, status_of(run, "tools"), status_of(run, "reasoning")) == ([], "pass", "skipped")


@pytest.mark.parametrize(
    ("fault", "finding_id", "words"),
    [
        ("unparsed", "tool-call", "in the content"),
        ("object", "tool-call", "arguments as an object"),
        ("ids", "tool-call", "one id"),
        ("indices", "tool-call", "indices"),
        ("stream", "tool-call", "In a stream"),
        ("stop", "finish-reason", "finish reason stop"),
        ("cut", "finish-reason", "cut off"),
        ("named", "parameter-ignored", "names a function"),
        ("required", "parameter-ignored", '"required"'),
        ("none", "parameter-ignored", '"none"'),
        ("parallel", "parameter-ignored", "parallel_tool_calls"),
        ("results", "chat-template", "lacks the results"),
    ],
)
def test_each_fault_is_named_alone(fault, finding_id, words):
    (found,) = tools_run(fault).findings
    assert found.id == finding_id
    assert words in found.summary


@pytest.mark.parametrize("fault", ["no tools", "refuses"])
def test_a_server_without_tools_is_neither_accused_nor_passed(fault):
    run = tools_run(fault)
    assert (run.findings, status_of(run, "tools"), run.verdict) == ([], "skipped", "inconclusive")
