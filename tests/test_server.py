"""The built-in engine, through the official client."""

import signal
import socket
import subprocess
import sys

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.server.text_stream import TextStream
from tests.engines.contract import check_contract
from tests.tiny import built_in


@pytest.fixture(scope="module")
def url(smollm):
    with built_in(smollm) as address:
        yield address


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none")


def test_it_passes_the_adapter_contract(url):
    with open_engine(url, EngineOptions()) as engine:
        check_contract(engine)


def test_a_chat_stream_joins_to_the_whole_reply(client):
    asked = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0.9,
        "seed": 5,
        "max_tokens": 8,
    }
    whole = client.chat.completions.create(**asked)
    chunks = list(client.chat.completions.create(**asked, stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert whole.usage.prompt_tokens == 31


def test_a_stop_string_is_cut_across_tokens(client):
    reply = client.completions.create(model="m", prompt="one, two, three, four,", temperature=0, stop="x, se").choices[
        0
    ]
    assert (reply.text, reply.finish_reason) == (" five, si", "stop")


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"prompt": ""}', b'{"prompt": [99999999]}', b'{"prompt": "a", "top_p": 7}']
)
def test_a_bad_request_is_refused(url, body):
    assert httpx2.post(f"{url}/v1/completions", content=body).status_code == 400


@given(st.text("ab🌻é", max_size=20), st.lists(st.text("ab🌻", min_size=1, max_size=3), max_size=1), st.integers(1, 5))
def test_text_is_the_same_however_its_bytes_are_cut(text, stops, size):
    stream, sent, content = TextStream(stops), "", text.encode()
    for start in range(0, len(content), size):
        if not stream.stopped:
            sent += stream.add(content[start : start + size])
    assert sent + stream.flush() == (text.partition(stops[0])[0] if stops else text)


def test_ctrl_c_during_a_request_prints_no_traceback(tiny):
    command = [sys.executable, "-m", "gencheck", "serve", "--model", str(tiny), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as client:
            # The body never comes, so the request is still open when the server stops waiting for it.
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
            )
            assert b"100 Continue" in client.recv(100)
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
