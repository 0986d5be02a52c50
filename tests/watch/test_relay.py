"""The relay, in front of a scripted server and of real llama-server."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler

import httpx2
import openai
import psutil
import pytest

from gencheck.engines.launching import free_port
from gencheck.records.files import load_run
from rig.loopback import handled_by
from rig.paths import llama_cpp_program, require
from rig.servers import llama_server
from rig.watching import wait_for, watching
from tests import families
from tests.report_files import ReportFiles

pytestmark = pytest.mark.slow

WHOLE = gzip.compress(json.dumps({"choices": [{"text": "It is noon.", "finish_reason": "stop"}]}, indent=1).encode())
EVENT = b'data: {"choices": [{"text": "caf\xc3\xa9 \xe2\x80\xa8", "index": 0}]}\r\n\r\n'
LAST = EVENT + b"data: [DONE]\n\n"
BODY = b'{ "prompt" :\n"Hi" }'


class Scripted(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    got, may_go_on, was_left = [], threading.Event(), threading.Event()

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        self.got.append((self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
        kind = self.path.partition("?")[2]
        self.send_response(200)
        is_whole = kind not in ("stream", "endless", "broken")
        whole = [("Content-Encoding", "gzip"), ("Content-Length", len(WHOLE)), ("Set-Cookie", "a"), ("Set-Cookie", "b")]
        for name, value in whole if is_whole else [("Transfer-Encoding", "chunked")]:
            self.send_header(name, value)
        self.end_headers()
        chunk = b"%x\r\n%s\r\n" % (len(EVENT), EVENT)
        self.wfile.write(WHOLE if is_whole else chunk)
        try:
            while kind == "endless" and not self.was_left.wait(0.02):
                self.wfile.write(chunk)
        except OSError:
            self.was_left.set()
        if kind == "stream":
            self.may_go_on.wait(60)
            self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(LAST), LAST))
        self.close_connection = kind in ("broken", "endless")

    def log_message(self, *_):
        pass


@pytest.fixture
def client():
    with httpx2.Client(trust_env=False, timeout=30) as made:
        yield made


def test_traffic_passes_unchanged_and_at_once_even_when_judging_dies(tmp_path, client):
    with handled_by(Scripted) as upstream, watching(tmp_path, "--upstream", upstream, "--out", "run.json") as watch:
        url, headers = f"{watch.url}/v1/completions", {"Authorization": "Bearer sk-zanzibar-123456", "X-Own": "1"}
        with client.stream("POST", f"{url}?a=%2F", content=BODY, headers=headers) as answer:
            assert (b"".join(answer.iter_raw()), answer.headers.get_list("Set-Cookie")) == (WHOLE, ["a", "b"])
        path, got, body = Scripted.got[-1]
        assert (path, body, headers.items() <= got.items()) == ("/v1/completions?a=%2F", BODY, True)

        with client.stream("POST", f"{url}?stream", content=BODY) as answer:
            assert next(chunks := answer.iter_raw()) == EVENT  # The server has not written the second yet.
            Scripted.may_go_on.set()
            assert b"".join(chunks) == LAST
        with client.stream("POST", f"{url}?endless", content=BODY) as answer:
            next(answer.iter_raw())
        assert Scripted.was_left.wait(30)
        with pytest.raises(httpx2.RemoteProtocolError):
            client.post(f"{url}?broken", content=BODY)
        watch.wait_until_judged(4)
        outcomes = [watch.metric("gencheck_outcomes_total", outcome=name) for name in ("judged", "abandoned", "error")]
        assert outcomes == [2, 1, 1]

        relay = psutil.Process(watch.process.pid)
        assert {each.laddr.ip for each in relay.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
        next(child for child in relay.children() if "spawn_main" in " ".join(child.cmdline())).kill()
        wait_for(lambda: not watch.metric("gencheck_judging"))
        assert [client.post(url, content=BODY).status_code for _ in range(3)] == [200] * 3
        assert watch.stop() == 3
    coverage = load_run(tmp_path / "run.json").coverage
    assert (coverage.asked, coverage.judged + coverage.count("behind")) == (7, 5)
    assert "zanzibar" not in watch.output + (tmp_path / "run.json").read_text()


class Broken(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(500)
        self.end_headers()
        self.wfile.write(json.dumps({"error": f"no backend for {self.headers['Authorization']}"}).encode())

    def log_message(self, *_):
        pass


def test_an_alarm_outlives_the_judging_process_and_holds_no_key(tmp_path, client):
    files, headers = ReportFiles(tmp_path), {"Authorization": "Bearer zanzibar-123456"}
    with handled_by(Broken) as upstream, watching(tmp_path, "--upstream", upstream, *files.flags) as watch:
        for _ in range(12):
            client.post(f"{watch.url}/v1/completions", json={"prompt": "Hi", "api_key": "zanzibar-2"}, headers=headers)
        wait_for(lambda: watch.alarms)
        children = psutil.Process(watch.process.pid).children()
        next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        wait_for(lambda: not watch.metric("gencheck_judging"))
        assert watch.stop() == 1
    assert (files.run.verdict, files.run.findings[0].id, files.run.coverage.asked) == ("fail", "engine-error", 12)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "zanzibar" in path.read_text()]


def test_an_engine_that_is_down_gives_502_and_no_pass(tmp_path, client):
    with watching(tmp_path, "--upstream", f"http://127.0.0.1:{free_port()}") as watch:
        assert client.post(f"{watch.url}/v1/completions", content=BODY).status_code == 502
        assert watch.stop() == 3


@pytest.mark.long
def test_a_restart_of_llama_server_with_a_fault_is_named(tmp_path):
    require(llama_cpp_program("llama-server"))
    port, model, sent = free_port(), families.folder_of("llama"), 0

    def send(count):
        nonlocal sent
        for sent in range(sent + 1, sent + 1 + count):  # noqa: B020
            chat = [{"role": "user", "content": f"Write story {sent}."}]
            answer = api.chat.completions.create(
                model="m", messages=chat, temperature=0.7, max_tokens=48, stream=sent % 2 == 0
            )
            list(answer)
        watch.wait_until_judged(sent)

    with watching(tmp_path, "--upstream", f"http://127.0.0.1:{port}", "--model", model, "--precision", "fp16") as watch:
        api = openai.OpenAI(base_url=f"{watch.url}/v1", api_key="none")
        with llama_server(families.gguf_of("llama"), port=port):
            send(60)
        assert (watch.alarms, watch.metric("gencheck_outcomes_total", outcome="judged")) == ([], 60)
        with llama_server(families.gguf_of("llama"), "--rope-scaling", "linear", "--rope-scale", "2", port=port):
            send(50)
            (found,) = wait_for(lambda: watch.alarms)
        assert (found["id"], found["params"]["value"]) == ("rope-scale", pytest.approx(2, rel=0.1))
        assert watch.stop() == 1
