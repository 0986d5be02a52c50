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
    ("name", "load"),
    [
        ("run-1.json", load_run),
        ("run-2.json", load_run),
        ("baseline-1.json", load_baseline),
        ("baseline-2.json", load_baseline),
    ],
)
def test_nothing_is_lost(name, load):
    assert_holds(load(FORMATS / name).model_dump(mode="json"), json.loads((FORMATS / name).read_text()))


def test_a_run_with_images_gets_them_back():
    saved, run = json.loads((FORMATS / "run-3.json").read_text()), load_run(FORMATS / "run-3.json")
    text = json.dumps({name: value for name, value in saved.items() if name != "images"})
    for image in saved["images"]:
        text = text.replace(image["id"], image["base64"])
    assert_holds(run.model_dump(mode="json"), json.loads(text))
    assert run.exchanges[0].request.images[0].startswith("data:image/png;base64,iVBOR")


@pytest.mark.parametrize("report", [html, markdown, junit])
def test_an_old_run_is_still_rendered(report):
    assert "RoPE base 10,000" in report.render(load_run(FORMATS / "run-1.json"))
