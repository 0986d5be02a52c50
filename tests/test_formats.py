"""A file of each format version that a release wrote still opens, whole. These files are never written again."""

import json
from pathlib import Path

import pytest

from gencheck.records.baseline import load_baseline
from gencheck.records.files import load_run
from gencheck.reports import html, junit, markdown

FORMATS = Path(__file__).parent / "data" / "formats"


def assert_holds(loaded, saved):
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds(loaded[key], value)
    elif isinstance(saved, list):
        for pair in zip(loaded, saved, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == saved


@pytest.mark.parametrize(
    ("name", "load"), [("run-1.json", load_run), ("run-2.json", load_run), ("baseline-1.json", load_baseline)]
)
def test_nothing_is_lost(name, load):
    assert_holds(load(FORMATS / name).model_dump(mode="json"), json.loads((FORMATS / name).read_text()))


@pytest.mark.parametrize("report", [html, markdown, junit])
def test_an_old_run_is_still_rendered(report):
    assert "RoPE base 10,000" in report.render(load_run(FORMATS / "run-1.json"))
