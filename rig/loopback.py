"""Small HTTP servers inside this process."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from typing import Any

import httpx2

Body = dict[str, Any]


@contextlib.contextmanager
def handled_by(handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def proxy(
    url: str | Mapping[str, str], change: Callable[[Body], object] = lambda _: None, *, hides_the_engine: bool = False
) -> contextlib.AbstractContextManager[str]:
    """`change` alters each request's body in place. Several URLs, by the names of their replicas, generate in turn."""
    replicas = [("", url)] if isinstance(url, str) else list(url.items())
    in_turn = cycle(replicas)

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            replica, upstream = next(in_turn) if "completion" in self.path else replicas[0]
            if body := json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null"):
                change(body)
            if hides_the_engine and self.path not in ("/v1/completions", "/v1/chat/completions"):
                status, content = (200, b'{"data": [{"id": "model"}]}') if self.path == "/v1/models" else (404, b"{}")
            else:
                answer = httpx2.request(self.command, upstream + self.path, json=body, timeout=600, trust_env=False)
                status, content = answer.status_code, answer.content
            self.send_response(status)
            if replica:
                self.send_header("X-Served-By", replica)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            pass

    return handled_by(Proxy)


def rewriting(url: str, field: str, asked: object, served: object) -> contextlib.AbstractContextManager[str]:
    """A proxy that changes one value in requests, as a gateway with its own defaults might."""
    return proxy(url, lambda body: body.update({field: served} if body.get(field) == asked else {}))


def gateway(url: str) -> contextlib.AbstractContextManager[str]:
    """A proxy with only OpenAI's routes, so that the engine and its precision are hidden."""
    return proxy(url, hides_the_engine=True)


def without_logprobs(url: str) -> contextlib.AbstractContextManager[str]:
    return proxy(url, lambda body: [body.pop(name, None) for name in ("logprobs", "top_logprobs", "n_probs")])
