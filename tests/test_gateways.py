"""Engines behind a gateway: a small relay of our own, and the real LiteLLM in front of llama-server."""

from contextlib import contextmanager

import httpx2
import pytest

import gencheck
from gencheck.engines.headers import parse_headers
from gencheck.records.errors import GencheckError
from gencheck.records.finding import Finding
from gencheck.records.secrets import without_keys
from gencheck.runner.against import sides_of
from rig.ggufs import gguf_file
from rig.paths import SMOLLM, python_of, require
from rig.python_servers import litellm_proxy
from rig.servers import llama_server
from tests.engines.real_servers import CHAT
from tests.engines.standins.loopback import Answer, Log, serve
from tests.engines.standins.openai_shape import openai_answer
from tests.engines.standins.opened import opened
from tests.playback import RECORDED, Playback
from tests.tiny import built_in, problems

SECRET = "open-sesame-7731"


@contextmanager
def gateway(url, name="alias", *, wraps_raw_prompts=False):
    """It hides which engine is behind it."""

    def respond(method, path, body):
        if method == "GET":
            return {"data": [{"id": name}]} if path == "/v1/models" else None
        is_wrapped = wraps_raw_prompts and "prompt" in body
        if is_wrapped:
            path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": body.pop("prompt")}]
        answer = httpx2.post(url + path, json=body, trust_env=False)
        return Answer(answer.text, answer.status_code)

    with serve(respond) as front:
        yield front


@pytest.mark.parametrize(
    ("given", "posted", "lists"),
    [
        ("", "/v1", None),
        ("/openai/v1", "/openai/v1", None),
        ("/team-a", "/team-a/v1", None),
        ("/v2/team", "/v2/team/v1", "/v2/team/v1/models"),
        ("/api", "/api", "/api/models"),
        ("/v1beta/openai/", "/v1beta/openai", None),
        ("/v1/openai", "/v1/openai", None),
        ("/openai/deployments/d", "/openai/deployments/d", None),
        ("/api/chat/completions", "/api", None),
    ],
)
def test_openais_routes_are_found_under_any_path(given, posted, lists):
    def respond(method, path, body):
        if method == "GET":
            return {"data": [{"id": "m"}]} if path == lists else None
        return openai_answer(body, {"text": "Hi", "token_ids": [1], "finish_reason": "stop"})

    with opened(log := Log(respond), given) as engine:
        assert engine.generate(CHAT).call.url.endswith(f"{posted}/chat/completions")
    assert log.calls[-1][1] == f"{posted}/chat/completions"


def test_a_name_that_the_gateway_does_not_list_is_sent(healthy, tiny):
    with gateway(healthy) as url:
        run = gencheck.run(url, tiny, served_name="team/other", prompt="Hi", only="case", temperature=0, max_tokens=40)
    assert (run.verdict, run.exchanges[0].reply.call.body["model"]) == ("pass", "team/other")


def test_raw_prompts_that_are_wrapped_as_chats_are_named(healthy, tiny):
    with gateway(healthy, wraps_raw_prompts=True) as url:
        run = gencheck.run(url, tiny, depth="quick")
    found = run.finding("chat-template")
    assert (problems(run), found.severity, found.blame) == (["chat-template"], "warning", "settings")
    assert (found.params["kind"], "LiteLLM" in found.fix) == ("raw prompts wrapped as chats", True)


def test_a_header_reaches_the_engine_alone_and_no_file(command, mock, files):
    first, second = mock("echoauth"), mock()
    headers = ["--header", f"Authorization: Custom {SECRET}", "--header", f"X-Tenant: {SECRET}-2"]
    _, out, err = command("run", first.url, "--depth", "quick", *headers, "--against", second.url, *files.flags)
    assert (first.keys_seen, second.keys_seen) == ({f"Custom {SECRET}"}, {None})
    assert SECRET not in out + err + files.text
    assert files.run.engine.headers == ["Authorization", "X-Tenant"]


def test_each_token_of_a_header_is_hidden_but_not_the_models_name():
    parse_headers(["X-Route: Token t0ken-in-4-header; sid=c00kie-value", "X-Provider: meta-llama"], ["meta-llama/1B"])
    assert without_keys("t0ken-in-4-header c00kie-value meta-llama/1B") == "[hidden] [hidden] meta-llama/1B"


def test_two_engines_without_a_verdict_are_not_cleared(command, healthy):
    _, out, _ = command("run", healthy, "--against", healthy, "--prompt", "Hi", "--only", "case", "--max-tokens", "2")
    assert out.splitlines()[-1] == "The first engine has no verdict. The second engine has no verdict."


@pytest.mark.parametrize(
    "header", [SECRET, f"X Y: {SECRET}", f"X: {SECRET}\nY: 1", f"X: é{SECRET}", "Content-Length: 1"]
)
def test_a_bad_header_is_one_sentence_without_its_value(command, mock, header):
    status, _, err = command("run", mock().url, "--baseline", RECORDED, "--header", header)
    assert (status, "write it as --header 'NAME: VALUE'" in err, SECRET in err) == (2, True, False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "second", "last_line"),
    [
        ("bos", "bos", "bos: on both."),
        ("bos", None, "bos: on only the first."),
        (None, "rope-base", "rope-base: on only the second."),
        (None, None, "No fault was found on either."),
    ],
)
def test_against_says_which_engine_has_the_fault(command, tiny, tiny_reference, first, second, last_line):
    with (
        built_in(tiny_reference, *filter(None, [first])) as one,
        built_in(tiny_reference, *filter(None, [second])) as two,
    ):
        _, out, _ = command("run", one, "-m", tiny, "--depth", "quick", "--against", two)
    assert out.splitlines()[-1] == last_line


def test_a_gateway_is_not_blamed_for_its_engines_stop_strings(tiny, tiny_reference):
    with built_in(tiny_reference, "stop-string") as engine, gateway(engine) as front:
        assert gencheck.run(front, tiny, only="stop-string", against=engine).sides == {"both": ["stop-string"]}


@pytest.mark.slow
def test_a_fault_in_what_the_other_engine_cannot_be_asked_is_not_placed(tiny, tiny_reference):
    with built_in(tiny_reference, "parameter-ignored=repetition_penalty") as engine, gateway(engine) as front:
        run = gencheck.run(engine, tiny, only="parameters", against=front)
    assert run.sides == {"not known": ["parameter-ignored"]}


@pytest.mark.parametrize(("limit", "side"), [(0.17, "only the first"), (0.87, "not known")])
def test_a_looser_limit_does_not_clear_the_second_engine(limit, side):
    first = gencheck.run(Playback(0.08), baseline=RECORDED)
    second = first.model_copy(deep=True)
    first.findings = [Finding(id="unexplained", severity="warning", summary="", exchanges=[first.exchanges[0].id])]
    first.noise.limit, second.noise.limit = 0.17, limit
    assert sides_of(first, second) == {side: ["unexplained"]}


@pytest.mark.long
def test_litellm(monkeypatch):
    require(python_of("litellm"))
    monkeypatch.setenv("GENCHECK_API_KEY", key := f"sk-{SECRET}")
    with (
        llama_server(gguf_file()) as sound,
        llama_server(gguf_file(), "--rope-freq-base", "10000") as broken,
        litellm_proxy(
            {"sound": f"openai/m {sound}", "broken": f"openai/m {broken}", "chat": f"openrouter/m {sound}"}, key
        ) as url,
    ):
        run = gencheck.run(url, SMOLLM, served_name="sound", depth="quick")
        assert (run.verdict, problems(run), "that limit was assumed" in run.not_checked[0]) == ("pass", [], True)
        run = gencheck.run(url, SMOLLM, served_name="broken", depth="quick", seed=1)
        assert (problems(run), run.findings[0].params["value"]) == (["rope-base"], pytest.approx(10_000, rel=0.2))
        run = gencheck.run(url, SMOLLM, served_name="chat", depth="quick")
        assert (run.verdict, run.finding("chat-template").params["kind"]) == ("pass", "raw prompts wrapped as chats")
        assert set(gencheck.run(url, SMOLLM, served_name="sound", only="stop-string", against=sound).sides) <= {"both"}
        for wrong_key in ("", "sk-another-key-123"):
            monkeypatch.setenv("GENCHECK_API_KEY", wrong_key)
            with pytest.raises(GencheckError, match="API key"):
                gencheck.run(url, SMOLLM, served_name="sound", depth="quick")
        run = gencheck.run(url, served_name="sound", baseline=RECORDED, header=f"x-litellm-api-key: Bearer {key}")
        assert run.verdict == "pass"
