"""Each kind of bad input gets one sentence, no traceback, and never a pass."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import gencheck
from gencheck.engines.launching import free_port
from gencheck.records.secrets import learn_keys, without_keys

KEY = "sk-a-key-that-must-not-be-kept"
MODELS = json.dumps({"data": [{"id": "served"}]})
REPLY = json.dumps(
    {"choices": [{"text": "Hello there.", "message": {"content": "Hello there."}, "finish_reason": "stop"}]}
)


@contextmanager
def server(answer, listing=200):
    """`answer(handler, count)` writes the reply to the count-th POST."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body, length=None):
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def do_GET(self):
            self.send(*((listing, MODELS) if self.path == "/v1/models" else (404, "")))

        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            with suppress(ConnectionError):
                answer(self, len(posts))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", posts
        http.shutdown()


def without_end(handler, _):
    handler.send(200, "{", length=10**9)
    for _ in range(100):
        handler.wfile.write(b" ")
        time.sleep(0.05)


def assert_one_sentence(result, words):
    status, out, err = result
    errors = [line for line in err.splitlines() if line.startswith("Error: ")]
    assert (status, out, len(errors)) == (2, "", 1)
    assert words in errors[0]
    assert "; " in errors[0]
    assert "gencheck itself failed" not in err


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda h, _: h.send(401, "{}"), "GENCHECK_API_KEY"),
        (lambda h, _: h.send(200, "<html>Sign in</html>"), "an HTML page"),
        (lambda h, _: h.send(200, REPLY[:30]), "cut off"),
        (lambda h, _: h.send(200, REPLY[:30], length=999), "cut its reply off"),
        (lambda h, _: h.send(200, '{"hello": 1}'), "no reply of"),
        (lambda h, _: h.send(404, '{"error": {"message": "The model does not exist"}}'), "--served-name"),
        (lambda h, _: time.sleep(1.5), "no reply within 0.5 s"),
        (without_end, "still sending"),
    ],
)
def test_a_server_that_misbehaves(command, answer, words):
    with server(answer) as (url, _):
        assert_one_sentence(command("run", url, "--timeout", "0.5"), words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "http://127.0.0.1:{port}"], "Cannot connect"),
        (["run", "nonsense"], "is not a target"),
        (["run"], "nothing to check"),
        (["run", "x", "--model", "/no/such/model"], "not a model folder"),
        (["run", "x", "--model", "missing.gguf"], "Cannot read"),
        (["run", "x", "--only", "cach"], "did you mean cache"),
        (["run", "x", "--out", "/no/such/folder/run.json"], "Cannot write"),
        (["run", "x", "--temperature", "1"], "add --prompt"),
        (["run", "x", "--baseline", __file__], "not valid JSON"),
        (["run", "--launch", "no-such-program {port}"], "Cannot start"),
        (["run", "--launch", "x {port}", "--launch-log", "/no/such/folder/log"], "Cannot write"),
        (["audit", "missing.jsonl"], "missing.jsonl"),
        (["report", __file__], "not valid JSON"),
        (["matrix", __file__], "not valid TOML"),
        (["explain", "rope"], "no finding"),
        (["serve", "-m", "x", "--fault", "nope"], "no fault named"),
    ],
)
def test_a_mistake_on_the_command_line(command, arguments, words):
    assert_one_sentence(command(*(word.replace("1:{port}", f"1:{free_port()}") for word in arguments)), words)


def test_a_gateway_that_fails_on_everything_may_want_a_key(command):
    with server(lambda h, _: h.send(500, '{"error": "no"}'), listing=500) as (url, _):
        assert_one_sentence(command("run", url), "needs an API key in GENCHECK_API_KEY")


def test_a_url_without_a_command(command):
    status, _, err = command("http://127.0.0.1:8080")
    assert (status, "gencheck run http://127.0.0.1:8080 --model MODEL" in err) == (2, True)


def test_unusable_weights_are_refused_before_the_engine_is_asked(command, tiny, tmp_path):
    with server(lambda h, _: h.send(200, REPLY)) as (url, posts):
        assert_one_sentence(command("run", url, "-m", tiny, "--weights", tmp_path), "holds no weights")
    assert posts == []


def test_a_wrong_served_name(command):
    with server(lambda h, _: h.send(404, '{"error": "The model other does not exist"}')) as (url, _):
        assert_one_sentence(command("run", url, "--served-name", "other"), "set --served-name to served")


def test_429_is_retried_and_500_is_evidence():
    with server(lambda h, count: h.send(429 if count == 1 else 500, '{"error": "out of memory"}')) as (url, posts):
        run = gencheck.run(url, depth="quick")
    assert posts[0] == posts[1]
    assert len(posts) == len(run.exchanges) + 2  # The first probe is sent again without logprobs.
    assert (run.verdict, run.findings[0].id) == ("fail", "engine-error")


def test_the_key_is_sent_and_never_kept(command, monkeypatch, tmp_path):
    monkeypatch.setenv("GENCHECK_API_KEY", KEY)
    files = [word for name in ("out", "html", "markdown", "junit") for word in (f"--{name}", tmp_path / name)]
    with server(lambda h, _: h.send(500, json.dumps({"error": h.headers["Authorization"]}))) as (url, _):
        _, out, err = command("run", url, "--depth", "quick", *files)
    assert "Bearer [hidden]" in " ".join(out.split())
    assert not any(KEY in text for text in (out, err, *(file.read_text() for file in tmp_path.iterdir())))


@pytest.mark.parametrize(
    "form", ["--api-key {}", "use_auth_token='{}'", "api_key=['{}']", "{{'api_key': '{}'}}", "token={}", "//me:{}@host"]
)
def test_a_key_in_a_command_is_hidden(form):
    learn_keys(typed := f"serve --max_tokens 9 eos_token=x http:{form.format(KEY)}")
    shown = without_keys(typed)
    assert KEY not in shown
    assert shown.startswith("serve --max_tokens 9 eos_token=x")


def test_a_key_in_a_librarys_error_is_hidden(monkeypatch, tmp_path):
    def engine(prompt):
        raise RuntimeError("a long complaint about the key that was given to it, which is sk_with_underscores")

    monkeypatch.setenv("GENCHECK_API_KEY", "sk_with_underscores")
    run = gencheck.run(engine, depth="quick", markdown=tmp_path / "report.md")
    assert run.findings[0].id == "engine-error"
    assert "underscores" not in run.model_dump_json() + (tmp_path / "report.md").read_text()


def test_an_unreachable_second_engine_keeps_the_first_run(command, tmp_path):
    arguments = ["--depth", "quick", "--against", f"http://127.0.0.1:{free_port()}", "--out", tmp_path / "run.json"]
    with server(lambda h, _: h.send(200, REPLY)) as (url, _):
        assert_one_sentence(command("run", url, *arguments), "Cannot connect")
    assert gencheck.load_run(tmp_path / "run.json").exchanges


def test_a_dying_engine_keeps_what_was_collected(command, tmp_path):
    with server(lambda h, count: h.send(200, REPLY) if count < 4 else h.connection.close()) as (url, _):
        status, *_ = command("run", url, "--out", tmp_path / "run.json")
    run = gencheck.load_run(tmp_path / "run.json")
    assert (status, run.verdict, len(run.exchanges)) == (3, "inconclusive", 3)


def test_ctrl_c_keeps_what_was_collected(tmp_path):
    def answer(handler, count):
        if count == 3:
            process.send_signal(signal.SIGINT)
            time.sleep(1)
        handler.send(200, REPLY)

    with server(answer) as (url, _):
        arguments = [sys.executable, "-m", "gencheck", "run", url, "--out", tmp_path / "run.json"]
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        printed, _ = process.communicate(timeout=60)
    run = gencheck.load_run(tmp_path / "run.json")
    assert (process.returncode, run.verdict, len(run.exchanges)) == (3, "inconclusive", 2)
    assert "Traceback" not in printed


def test_a_newer_run_file_says_to_upgrade(command, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99, "verdict": "pass"}')
    assert_one_sentence(command("report", tmp_path / "run.json"), "upgrade gencheck")
