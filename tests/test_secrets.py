"""No API key reaches a file, a report, a log or a second server, and --redact leaves none of the user's text."""

import json
import shlex
import sys
from base64 import b64encode
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gencheck
from gencheck.records import secrets
from gencheck.records.secrets import learn_keys, without_keys
from rig.loopback import handled_by
from tests.mock_server import MARKER
from tests.playback import RECORDED, Playback
from tests.tiny import built_in, problems

KEY = "made-up-0123456789abcdef"
MOCK = f"{shlex.quote(sys.executable)} -m tests.mock_server {{port}}"
FORMS = [
    *(
        f"serve {flag} {{}} --port 80"
        for flag in ("--api-key", "--api-keys", "-hft", "--hf-token", "--token", "--password")
    ),
    *(
        f"{name}={{}} serve"
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "AZURE_OPENAI_KEY")
    ),
    "GITHUB_TOKEN='{}' serve",
    "serve --api-key={}",
    "serve --api-key first {}",
    "serve --api-key first,{}",
    'serve -H "Authorization: Bearer {}"',
    "serve -H 'Authorization: Basic {}'",
    "serve -H 'X-Api-Key: {}'",
    'serve --config \'{{"apiKey": "{}"}}\'',
    "sh -c 'serve --api-key {}'",
    "http://host/v1?api_key={}&x=1",
    "http://host/v1?key={}",
    "http://me:{}@host",
]


@pytest.fixture(autouse=True)
def _in_the_projects_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent.parent)


@pytest.mark.parametrize("form", FORMS)
@given(key=st.from_regex(r"[a-z][A-Za-z0-9_-]{10,40}[0-9]", fullmatch=True))
def test_a_typed_key_is_hidden_everywhere(form, key):
    secrets._learnt.clear()
    learn_keys(form.format(key))
    assert without_keys(f"an echo of {key}.") == "an echo of [hidden]."


@pytest.mark.parametrize("form", FORMS)
def test_a_key_that_is_a_word_is_hidden_where_it_stands_as_a_key(form):
    learn_keys(command := form.format("anything"))
    assert "anything" not in without_keys(command)
    assert without_keys("Ask me anything.") == "Ask me anything."


@pytest.mark.parametrize(
    "command",
    [
        "serve --max-tokens 9 --tokenizer org/model-7b --eos-token '<|im_end|>' --ssl-keyfile cert/key1.pem",
        "serve --override-kv tokenizer.ggml.add_bos_token=bool:true --api-key-file keys1.txt --top-k 40",
        "TOKENIZERS_PARALLELISM=false serve --cache-type-k q8_0 --no-auth --port 8080",
    ],
)
def test_other_arguments_stay(command):
    learn_keys(command)
    assert without_keys(command) == command


@pytest.mark.parametrize("fate", ["", "NOSTART"])
def test_a_server_that_prints_its_arguments(command, files, tmp_path, fate):
    launch, log = f"GITHUB_TOKEN={KEY}1 {MOCK} bangs {fate} -hft {KEY}2 --api-key first {KEY}3", tmp_path / "log"
    status, out, err = command("run", "--launch", launch, "--launch-log", log, "--baseline", RECORDED, *files.flags)
    assert (status, "[hidden]" in log.read_text()) == (2 if fate else 1, True)
    assert KEY not in out + err + files.text + log.read_text()


@pytest.mark.parametrize("url", ["http://{}/v1?api_key={}", "http://{}?key={}", "http://me:{1}@{0}"])
def test_a_server_that_echoes_its_url(command, mock, files, url):
    target = url.format(mock("echoauth").url.removeprefix("http://"), KEY)
    status, out, err = command("run", target, "--baseline", RECORDED, *files.flags)
    assert (status, "[hidden]" in out) == (1, True)
    assert not any(form in out + err + files.text for form in (KEY, b64encode(f"me:{KEY}".encode()).decode()))


def test_the_next_command_holds_no_key(command, mock, files):
    _, out, _ = command("run", f"{mock().url}?key={KEY}", "--depth", "quick", *files.flags)
    assert ("?key=[hidden]" in files.run.next_command, KEY in out + files.text) == (True, False)


def test_a_matrix_holds_no_key(command, files, tmp_path):
    (tmp_path / "flags.toml").write_text(f"""
        baseline = {json.dumps(str(RECORDED))}
        launch = {json.dumps(MOCK + " bangs {flags}")}
        [axes]
        key = ["-hft {KEY}"]
    """)
    status, out, err = command("matrix", tmp_path / "flags.toml", *files.flags)
    assert (status, KEY in out + err + files.text) == (1, False)
    assert files.run.trials[0].values == {"key": "-hft [hidden]"}
    files.assert_agree(status, out)


def test_a_key_in_a_reply_is_not_left_in_its_tokens(monkeypatch, tiny, files):
    monkeypatch.setenv("GENCHECK_API_KEY", KEY)
    gencheck.check("Hi", f"The key is {KEY} " * 8, tiny, temperature=0, **files.paths)
    (exchange,) = files.run.exchanges
    assert (exchange.tokens, files.run.findings[0].evidence.spot, "0123456789" in files.text) == (None, None, False)
    assert gencheck.audit(files.paths["out"], model=tiny).coverage.not_judged == {"redacted": 1}


def test_a_placeholder_key_leaves_text_alone(monkeypatch, files):
    monkeypatch.setenv("OPENAI_API_KEY", "anything")
    gencheck.check("Hi", "Ask me anything.", **files.paths)
    assert files.run.exchanges[0].reply.text == "Ask me anything."


@pytest.mark.parametrize("own_key", [None, "another-key-12345"])
@pytest.mark.parametrize("option", ["against", "reference"])
def test_a_second_server_gets_only_its_own_key(command, monkeypatch, mock, tiny, option, own_key):
    monkeypatch.setenv("GENCHECK_API_KEY", KEY)
    monkeypatch.setenv(f"GENCHECK_{option.upper()}_API_KEY", own_key or "")
    first, second = mock(), mock()
    command("run", first.url, "--depth", "quick", f"--{option}", second.url, *["-m", tiny] * (option == "reference"))
    assert (first.keys_seen, second.keys_seen) == ({f"Bearer {KEY}"}, {own_key and f"Bearer {own_key}"})


@pytest.mark.parametrize("mode", ["echo400:400", "echo400:500", "ownloop", "wrong:2", "die:1"])
@pytest.mark.parametrize("scope", [["--only", "case"], ["--depth", "quick"]])
def test_redact_in_a_live_run(command, mock, files, mode, scope):
    own = ["--prompt", f"{MARKER} question", "--stop", f"{MARKER} stop"]
    command("run", mock(mode).url, *own, *scope, "--redact", *files.flags)
    assert files.run.exchanges[0].is_redacted
    assert MARKER not in files.text


@pytest.mark.parametrize(
    "fault",
    [
        "chat-template",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("bos", "early-stop", "repetition-penalty=1.2", "salad")),
    ],
)
def test_redact_with_a_cause_and_its_fix(tiny_reference, tiny, files, fault):
    chat = [{"role": "user", "content": f"{MARKER} one"}, {"role": "assistant", "content": f"{MARKER} two"}]
    prompts = [[*chat, {"role": "user", "content": f"{MARKER} {n}"}] for n in range(6)]
    with built_in(tiny_reference, fault) as url:
        run = gencheck.run(
            url, tiny, depth="quick", prompts=prompts, temperature=0, max_tokens=30, redact=True, **files.paths
        )
    assert fault.partition("=")[0] in problems(files.run)
    assert MARKER not in files.text
    own = [exchange for exchange in run.exchanges if MARKER in exchange.request.text and len(exchange.reply.text) > 20]
    assert not any(exchange.reply.text[:20] in files.text for exchange in own)


def test_redact_in_an_audit(command, files, tmp_path):
    records = [
        {"id": f"{MARKER}-1", "text": f"Fine.<|{MARKER}|> more", "finish_reason": MARKER, "stop": [MARKER]},
        {"id": f"{MARKER}-2", "prompt": MARKER, "text": f"{MARKER} and so " * 40, "reasoning_content": MARKER},
        {"id": f"{MARKER}-3", "error": MARKER, "json_schema": {"title": MARKER}},
        {MARKER: "a field that holds no reply"},
    ]
    (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    status, out, _ = command("audit", path, "--prompt", MARKER, "--redact", *files.flags)
    assert (status, MARKER in out, MARKER.lower() in files.text.lower()) == (1, True, False)
    assert {"leaked-token", "loop", "engine-error"} == set(problems(files.run))


def test_redact_keeps_the_built_in_probes(files):
    run = gencheck.run(Playback(1.5), baseline=RECORDED, redact=True, **files.paths)
    assert (files.run.findings, files.run.exchanges) == (run.findings, run.exchanges)


@pytest.mark.parametrize(
    ("url", "base_url", "is_sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("https://eu.api.openai.com/v1", None, True),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com.example.org/v1", None, False),
        ("https://api.openai.com@example.org/v1", None, False),
        ("https://example.org/https://api.openai.com", None, False),
        ("http://127.0.0.1:8000", None, False),
        ("https://Example.org:443/v1", "https://example.org/other", True),
        ("http://example.org/v1", "https://example.org/v1", False),
        ("http://127.0.0.1:8001", "http://127.0.0.1:8000/v1", False),
    ],
)
def test_openais_key_is_only_for_its_host(monkeypatch, url, base_url, is_sent):
    monkeypatch.setattr("os.environ", {"OPENAI_API_KEY": KEY} | ({"OPENAI_BASE_URL": base_url} if base_url else {}))
    assert (secrets.ApiKey().value_for(url) == KEY) == is_sent


@pytest.mark.parametrize("is_its_host", [False, True])
def test_a_401_says_what_to_set(command, monkeypatch, is_its_host):
    got = set()

    class Locked(BaseHTTPRequestHandler):
        def do_GET(self):
            got.add(self.headers["Authorization"])
            self.send_error(401)

        do_POST = do_GET

    with handled_by(Locked) as url:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", url if is_its_host else "")
        status, _, error = command("run", url)
    assert (status, got, "GENCHECK_API_KEY" in error) == (2, {f"Bearer {KEY}" if is_its_host else None}, True)
    assert ("OPENAI_BASE_URL" in error) != is_its_host


def test_a_key_in_the_body_of_your_own_request_reaches_no_file(mock, files):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "extra_headers": {"x-api-key": KEY}}
    gencheck.run(mock().url, prompt=body, only="case", **files.paths)
    assert (KEY in files.text, "x-api-key" in files.text) == (False, True)
