"""Runs a function from (method, path, body) to an answer as an HTTP server."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Answer:
    body: object
    """Text is sent as it is, anything else as JSON."""
    status: int = 200


NOT_FOUND = Answer({"detail": "Not Found"}, 404)


def event_stream(events, *, done=False):
    payloads = [json.dumps(event) for event in events] + ["[DONE]"] * done
    return Answer("".join(f"data: {payload}\n\n" for payload in payloads))


class Log:
    """Wraps a stand-in, and keeps what it was asked."""

    def __init__(self, respond):
        self.respond, self.calls = respond, []

    def __call__(self, method, path, body):
        self.calls.append((method, path, body))
        return self.respond(method, path, body)


@contextmanager
def serve(respond):
    """Yields the URL. `respond` returns an Answer, a body to send with status 200, or None for 404."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = respond(self.command, unquote(self.path), json.loads(sent) if sent else None)
            answer = NOT_FOUND if answer is None else answer if isinstance(answer, Answer) else Answer(answer)
            content = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
            self.send_response(answer.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
