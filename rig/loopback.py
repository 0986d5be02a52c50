"""Small HTTP servers inside this process."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2


@contextlib.contextmanager
def rewriting(url: str, field: str, asked: object, served: object) -> Iterator[str]:
    """A proxy that changes one value in requests, as a gateway with its own defaults might."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            if body and body.get(field) == asked:
                body[field] = served
            answer = httpx2.request(self.command, url + self.path, json=body, timeout=600, trust_env=False)
            self.send_response(answer.status_code)
            self.end_headers()
            self.wfile.write(answer.content)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            pass

    with handled_by(Proxy) as front:
        yield front


@contextlib.contextmanager
def handled_by(handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def gateway(url: str) -> Iterator[str]:
    """A proxy with only OpenAI's routes, so that the engine and its precision are hidden."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer(*((200, b'{"data": [{"id": "model"}]}') if self.path == "/v1/models" else (404, b"{}")))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path not in ("/v1/completions", "/v1/chat/completions"):
                self._answer(404, b"{}")
                return
            answer = httpx2.post(url + self.path, json=body, timeout=600, trust_env=False)
            self._answer(answer.status_code, answer.content)

        def _answer(self, status: int, content: bytes) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_: object) -> None:
            pass

    with handled_by(Proxy) as front:
        yield front
