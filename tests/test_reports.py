"""Every format, with model text that tries to be something else."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import gencheck
from gencheck.reports import html, junit, markdown
from gencheck.reports.changes import describe_changes
from gencheck.reports.redaction import redacted
from gencheck.reports.terminal import as_text
from rig.paths import require
from tests.tiny import built_in

HOSTILE = "<script>alert(1)</script><img src=//x.invalid/a> [/INST] [b]x[/b] \x1b[2J\x00\ud800\u202e ``` ]]> @someone "
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\u202e\ud800-\udfff]")


@pytest.fixture(scope="module")
def hostile():
    return gencheck.check(HOSTILE, HOSTILE + "#" * 200, finish_reason="length")


@pytest.fixture(scope="module")
def diagnosed(tiny_reference, tiny):
    with built_in(tiny_reference, "rope-base=10000") as url:
        return gencheck.run(
            url, tiny, depth="quick", prompt="A private question", temperature=0, max_tokens=20, shrink=True
        )


def test_the_terminal_report(snapshot):
    assert as_text(gencheck.check("Name a prime.", "Seven.<|end|><|assistant|> Eleven is also prime.")) == snapshot


def test_the_terminal_is_plain_and_80_columns(hostile, diagnosed):
    for text in map(as_text, (hostile, diagnosed)):
        assert not CONTROLS.search(text)
        assert max(map(len, text.splitlines())) <= 80


def test_junit_is_readable_xml(hostile):
    suite = ElementTree.fromstring(junit.render(hostile))[0]
    assert (suite.get("failures"), len(suite.findall("*/failure"))) == ("1", 1)


def test_markdown_holds_no_markup_of_the_models(hostile):
    hostile = hostile.model_copy(deep=True)
    hostile.findings[0].summary = HOSTILE
    text = markdown.render(hostile)
    assert not CONTROLS.search(text)
    assert not re.search("<(script|img|a)\\b", MarkdownIt().render(text))


def test_a_run_file_keeps_hostile_text_whole(hostile, tmp_path):
    path = tmp_path / "run.json"
    gencheck.check(HOSTILE, HOSTILE, out=path)
    assert gencheck.load_run(path).exchanges[0].reply.text == HOSTILE


def test_redaction_leaves_out_the_own_case(diagnosed):
    own, hidden = diagnosed.exchanges[0], redacted(diagnosed)
    for text in (hidden.model_dump_json(), markdown.render(hidden), html.render(hidden)):
        assert "private question" not in text
        assert own.reply.text[:30] not in text
        assert "rope-base" in text


def test_two_runs_are_compared(command, tmp_path):
    gencheck.check("Hi", "Hello.", out=tmp_path / "old.json")
    gencheck.check("Hi", "#" * 200, out=tmp_path / "new.json")
    status, out, _ = command("report", tmp_path / "old.json", tmp_path / "new.json")
    assert status == 0
    assert out.startswith("Verdict: pass before, fail now.\nNew error constant-token")


def test_a_check_that_only_one_of_two_runs_made_is_listed():
    full = gencheck.check("Hi", "Hello.")
    fewer = full.model_copy(update={"checks": [check for check in full.checks if check.name != "text"]})
    assert "Check text: pass before, none now." in describe_changes(full, fewer)
    assert "Check text: none before, pass now." in describe_changes(fewer, full)


@pytest.fixture(scope="module")
def browser():
    require(Path(shutil.which("chromium") or shutil.which("chromium-browser") or "/chromium/bin/chromium"))
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser"), args=quiet
        )


def opened(browser, run, path):
    path.write_text(html.render(run), "utf-8")
    page, events = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("request", lambda request: events.append(request.url))
    for name in ("console", "pageerror", "dialog"):
        page.on(name, events.append)
    page.goto(path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    return page, events


def test_the_page_shows_alternatives_and_the_cause(browser, diagnosed, tmp_path):
    page, events = opened(browser, diagnosed, tmp_path / "page.html")
    token = page.locator(".reply .d3.c0").first
    tip, shade = "t => getComputedStyle(t, '::after').content", "t => getComputedStyle(t).backgroundColor"
    assert token.evaluate(tip) == "none"
    token.hover()
    assert "logits behind the reference's first choice" in token.evaluate(tip)
    assert token.evaluate(shade) != "rgba(0, 0, 0, 0)"
    page.get_by_label("under the named cause").check()
    assert token.evaluate(shade) == "rgba(0, 0, 0, 0)"
    assert events == [(tmp_path / "page.html").as_uri()]


def test_model_text_stays_text_on_the_page(browser, hostile, tmp_path):
    page, events = opened(browser, hostile, tmp_path / "page.html")
    assert page.locator("script, img").count() == 0
    assert "<script>alert(1)</script>" in page.locator(".reply").inner_text()
    assert events == [(tmp_path / "page.html").as_uri()]


def test_a_pass_fits_a_screen_and_verbose_has_the_rest(command, healthy, tiny):
    brief, verbose = (command("run", healthy, "-m", tiny, "--depth", "quick", *more)[1] for more in ([], ["-v"]))
    assert len(brief.splitlines()) <= 15 < len(verbose.splitlines())
    assert all(words in " ".join(brief.split()) for words in ("PASS", "Covered", "would have been seen", "Not checked"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdicts"), [("repetition-penalty=1.3", ["fail", "pass"]), ("rope-base", ["fail", "fail"])]
)
def test_accept_makes_a_warning_a_note_and_hides_no_error(tiny, tiny_reference, fault, verdicts):
    with built_in(tiny_reference, fault) as url:
        runs = [gencheck.run(url, tiny, depth="quick", strict=True, accept=ids) for ids in ([], fault.split("=")[0])]
    assert [run.verdict for run in runs] == verdicts
    sentence = runs[0].findings[0].summary[:30]
    assert as_text(runs[0]).startswith(f"FAIL  {sentence}")
    assert markdown.render(runs[0]).split("\n## ")[1].startswith(runs[0].findings[0].severity)
