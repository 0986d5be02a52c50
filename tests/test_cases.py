"""Small saved outputs and model folders in the shapes of public ones. They are model-written and model-labelled."""

import json
from pathlib import Path

import pytest

import gencheck
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.runner.linting import lint_model

CASES = Path(__file__).parent / "data" / "cases"
MISSED = {
    "short-salad-in-one-script": "Its words have the shapes of ordinary ones.",
    "code-decays-into-scraps": "Its scraps have the shapes of code.",
    "koboldcpp-console": "It is refused as a log of an unknown format.",
}


def cases_in(folder, judge):
    for case in map(json.loads, (folder / "index.jsonl").read_text().splitlines()):
        marks = [pytest.mark.xfail(strict=True, reason=MISSED[case["kind"]])] if case["kind"] in MISSED else []
        yield pytest.param(judge, folder / case["file"], case, id=case["kind"], marks=marks)


@pytest.mark.parametrize(("judge", "path", "case"), [*cases_in(CASES, "audit"), *cases_in(CASES / "lint", "lint")])
def test_case(judge, path, case):
    try:
        run = gencheck.audit(path) if judge == "audit" else lint_model(str(path), Options(), Listener())
    except GencheckError as error:
        assert "refused" in case["verdicts"], error
        return
    has_warned = run.passed and any(finding.severity == "warning" for finding in run.findings)
    assert ("warn" if has_warned else run.verdict) in case["verdicts"], ([f.summary for f in run.findings], run.reason)
    assert not case["ids"] or {finding.id for finding in run.findings} & set(case["ids"]), [
        f.summary for f in run.findings
    ]
    assert case["replies"] in (None, run.coverage.asked), [e.reply.text for e in run.exchanges]
