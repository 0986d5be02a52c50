"""Which checks a name asks for, and what follows when they cannot be made."""

import pytest

import gencheck
from gencheck.checks.table import named
from gencheck.records.request import Request
from gencheck.server.generator import Generator
from tests.tiny import problems


@pytest.mark.parametrize(
    ("name", "checks"),
    [
        ("cache", ["cache"]),
        ("early-stop", ["stopping", "limits"]),
        ("parameter-ignored", ["limits", "parameters", "structured", "reasoning", "tools"]),
        ("parameter-ignored:response_format", ["structured"]),
        ("parameter-ignored:ignore_eos", ["parameters"]),
    ],
)
def test_a_finding_selects_every_check_that_can_find_it(name, checks):
    assert [check.name for check in named([name])] == checks


def test_a_function_with_its_own_limit_is_not_blamed_for_it(tiny_reference, tiny):
    generator = Generator(tiny_reference)

    def engine(prompt):
        request = Request.raw(prompt, temperature=0, max_tokens=12)
        return "".join(step.text for step in generator.steps(generator.prompt_ids(request), request.settings))

    run = gencheck.run(engine, tiny, only=["agreement", "limits"])
    assert (run.verdict, problems(run)) == ("inconclusive", [])
    assert run.reason == "The check limits could not be made: the engine takes no max_tokens."
    assert "--only" not in run.next_command
