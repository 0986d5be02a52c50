"""An OpenAI-compatible server that plays a baseline back, and fails in one of many ways.

It proves the plumbing, not accuracy. As a program, for --launch: python -m tests.mock_server PORT MODE[:N] [WORD...]
"""

import json
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from gencheck.records.request import Request
from tests.playback import Playback

MARKER = "SECRET"
"""In the user's own prompts, for the modes that treat those differently."""
_CANNED = "I am sorry, I cannot help with that request."
_BASIC_FIELDS = {"model", "messages", "prompt", "max_tokens", "temperature"}


@dataclass
class Call:
    """One POST, with the reply that a healthy server would give."""

    handler: "Handler"
    number: int
    body: dict
    text: object
    finish_reason: str
    previous: "Call | None"

    @property
    def is_chat(self):
        return "messages" in self.body

    @property
    def is_own(self):
        return MARKER in json.dumps(self.body)

    def reply(self, text, finish_reason, **fields):
        message = {"delta" if self.body.get("stream") else "message": {"role": "assistant", "content": text, **fields}}
        choice = {"index": 0, "finish_reason": finish_reason, **(message if self.is_chat else {"text": text})}
        body = json.dumps({"choices": [choice]})
        self.handler.send(200, f"data: {body}\n\ndata: [DONE]\n\n" if self.body.get("stream") else body)

    def error(self, status, message="it went wrong"):
        self.handler.send(status, json.dumps({"error": {"message": message}}))

    def trickle(self, start, more):
        self.handler.wfile.write(start)
        while not self.handler.server.has_ended.wait(0.05):
            self.handler.wfile.write(more)

    def die(self):
        self.handler.server.shutdown()
        self.handler.server.socket.close()


def always(call, n):
    return True


def chats(call, n):
    return call.is_chat


def own(call, n):
    return call.is_own


def once(call, n):
    return call.number == n


def after(call, n):
    return call.number > n


def every(call, n):
    return call.number % n == 0


# For each mode: which calls go wrong, and what they get instead.
MODES = {
    "ok": (lambda call, n: False, None),
    "slow": (always, lambda call, n: time.sleep(n) or call.reply(call.text, call.finish_reason)),
    "hang": (after, lambda call, n: call.handler.server.has_ended.wait()),
    "die": (after, lambda call, n: call.die()),
    "reset": (once, lambda call, n: None),
    "drip": (after, lambda call, n: call.trickle(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n", b" ")),
    "driphead": (after, lambda call, n: call.trickle(b"HTTP/1.1 200 OK\r\nX-Pad: ", b"a")),
    "400after": (after, lambda call, n: call.error(400)),
    "400chat": (chats, lambda call, n: call.error(400, "the chat template failed")),
    "400unknown": (lambda call, n: call.body.keys() - _BASIC_FIELDS, lambda call, n: call.error(400, "unknown field")),
    "400maxtok": (
        lambda call, n: "max_tokens" in call.body,
        lambda call, n: call.error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens'."),
    ),
    "401after": (after, lambda call, n: call.error(401)),
    "429every": (every, lambda call, n: call.error(429)),
    "429after": (after, lambda call, n: call.error(429, "the quota is used up")),
    "500chat": (chats, lambda call, n: call.error(500)),
    "500after": (after, lambda call, n: call.error(500, "CUDA error")),
    "502html": (every, lambda call, n: call.handler.send(502, "<html><body>502 Bad Gateway</body></html>")),
    "502json": (every, lambda call, n: call.error(502)),
    "503once": (once, lambda call, n: call.error(503)),
    "echoauth": (
        always,
        lambda call, n: call.error(500, f"{call.handler.path} {call.handler.headers['Authorization']}"),
    ),
    "echo400": (own, lambda call, n: call.error(int(n), f"invalid input: {json.dumps(call.body)}")),
    "ownloop": (own, lambda call, n: call.reply(f"""{MARKER}REPLY it's "{MARKER}Q" """ * 40, "length")),
    "filter": (every, lambda call, n: call.reply(None, "content_filter")),
    "null": (always, lambda call, n: call.reply(None, call.finish_reason)),
    "nullchat": (chats, lambda call, n: call.reply(None, call.finish_reason)),
    "reasonchat": (chats, lambda call, n: call.reply(None, "length", reasoning_content="!" * 200)),
    "canned": (always, lambda call, n: call.reply(_CANNED, "stop")),
    "cannedchat": (chats, lambda call, n: call.reply(_CANNED, "stop")),
    "bangs": (always, lambda call, n: call.reply("!" * 200, "length")),
    "huge": (once, lambda call, n: call.reply(" ".join(f"word{i}" for i in range(50_000)), "length")),
    "wrong": (every, lambda call, n: call.reply((call.previous or call).text, (call.previous or call).finish_reason)),
    "nochoices": (once, lambda call, n: call.handler.send(200, '{"choices": []}')),
    "weird": (once, lambda call, n: call.reply({"x": 1}, "stop")),
}


class Handler(BaseHTTPRequestHandler):
    def send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := text.encode())))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        self.server.keys_seen.add(self.headers["Authorization"])
        is_listing = self.path.partition("?")[0] == "/v1/models"
        self.send(*((200, '{"data": [{"id": "mock"}]}') if is_listing else (404, "{}")))

    def do_POST(self):
        self.server.keys_seen.add(self.headers["Authorization"])
        call = self.server.call(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        with suppress(ConnectionError):
            if self.server.applies(call, self.server.number):
                self.server.goes_wrong(call, self.server.number)
            elif "response_format" in call.body:
                call.error(400, "response_format is not supported")
            else:
                call.reply(call.text, call.finish_reason)

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, mode, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        name, _, number = mode.partition(":")
        (self.applies, self.goes_wrong), self.number = MODES[name], float(number or 0)
        self.url, self.has_ended = f"http://127.0.0.1:{self.server_port}", threading.Event()
        self.calls, self.keys_seen = [], set()
        self._engine, self._numbers = Playback(), count(1)

    def call(self, handler, body):
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or 64
        reply = self._engine.generate(
            Request(prompt=body.get("prompt"), messages=body.get("messages")).but(max_tokens=limit)
        )
        previous = self.calls[-1] if self.calls else None
        self.calls.append(call := Call(handler, next(self._numbers), body, reply.text, reply.finish_reason, previous))
        return call


@contextmanager
def mock_server(mode="ok"):
    with MockServer(mode) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.has_ended.set()
            server.shutdown()


if __name__ == "__main__":
    print("arguments:", sys.argv, flush=True)  # As vLLM does.
    if "NOSTART" in sys.argv:
        sys.exit(1)
    MockServer(sys.argv[2], int(sys.argv[1])).serve_forever()
