"""A request of the user's own, as it is, on llama-server with a tiny model."""

import json
import shlex

import pytest

import gencheck
from gencheck.reports import markdown
from gencheck.reports.terminal import as_text
from rig.paths import llama_cpp_program, require
from tests.chat.bodies import BODIES, PATHS, RESULT
from tests.chat.templates import llama_server_with, template, with_template
from tests.families import folder_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    require(llama_cpp_program("llama-server"))
    return with_template(folder_of("llama"), template(), tmp_path_factory.mktemp("own") / "model")


@pytest.fixture(scope="module")
def sound(model, tmp_path_factory):
    in_float32 = "-ctk", "f32", "-ctv", "f32", "-fa", "off"  # As its file is. The default KV cache has 16 bits.
    with llama_server_with(template(), tmp_path_factory.mktemp("sound"), *in_float32) as url:
        yield url


def run_of(text, url, model, folder, **options):
    (file := folder / "request.txt").write_text(text)
    return gencheck.run(url, model, prompts=str(file), only=["case"], time_budget=1, **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_it_is_sent_as_it_is_and_passes(model, sound, tmp_path, api, stream):
    body = BODIES[api] | {"stream": stream}
    run = run_of(json.dumps(body), sound, model, tmp_path)
    sent = run.exchanges[0]
    assert (sent.reply.call.url, sent.reply.call.body) == (sound + PATHS[api], body)
    assert (run.verdict, run.findings, sent.rendering.dropped) == ("pass", [], [])
    assert RESULT in sent.rendering.prompt
    assert RESULT in markdown.render(run)


def test_a_body_of_an_api_that_the_engine_lacks_is_translated_and_the_report_says_so(model, sound, tmp_path):
    run = run_of(json.dumps(BODIES["ollama"]), sound, model, tmp_path)
    assert (run.verdict, "engine's own form" in as_text(run)) == ("pass", True)


def test_what_the_template_drops_is_named_and_the_key_and_text_stay_out_of_the_files(model, tmp_path):
    key, body = "sk-pasted0123456789", shlex.quote(json.dumps(BODIES["chat"]))
    command = f"curl https://api.example/v1/chat/completions -H 'Authorization: Bearer {key}' -d {body}"
    paths = {kind: str(tmp_path / f"report.{kind}") for kind in ("out", "html", "markdown", "junit")}
    with llama_server_with(template(result=""), tmp_path) as url:
        run = run_of(command, url, model, tmp_path, redact=True, **paths)
    assert (run.verdict, run.findings[0].id, run.findings[0].params["part"]) == (
        "fail",
        "chat-template",
        "tool results",
    )
    for file in tmp_path.glob("report.*"):
        assert not [secret for secret in (key, "Sleet", "Lima", "get_weather", "Troms") if secret in file.read_text()]
    assert len(list(tmp_path.glob("report.*"))) == len(paths)
