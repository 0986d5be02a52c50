"""The built-in engine's HTTP routes."""

import json
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from gencheck.records.errors import GencheckError
from gencheck.records.files import describe_invalid
from gencheck.server.generator import Generator
from gencheck.server.listening import listen
from gencheck.server.protocol import Completion

MAX_BODY_BYTES = 8 * 2**20


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _error(message: str, status: int = 400) -> Response:
    return _json(
        {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": status}}, status
    )


async def _closing(events: Any) -> AsyncIterator[str]:
    """A client that hangs up ends the generation."""
    try:
        async for event in iterate_in_threadpool(events):
            yield event
    finally:
        events.close()


def create_app(generator: Generator, name: str) -> Starlette:
    async def models(_: Request) -> Response:
        card = {"id": name, "object": "model", "created": 0, "owned_by": "gencheck"}
        card |= {"dtype": str(generator.reference.placement.dtype), "max_model_len": generator.card.context_length}
        return _json({"object": "list", "data": [card]})

    async def complete(request: Request) -> Response:
        content = b""
        async for chunk in request.stream():
            if len(content := content + chunk) > MAX_BODY_BYTES:
                return _error(f"The request is over the limit of {MAX_BODY_BYTES // 2**20} MB.", 413)
        try:
            body = json.loads(content)
            completion = Completion(generator, name, body, is_chat="/chat/" in request.url.path)
        except GencheckError as error:
            return _error(str(error))
        except ValidationError as error:
            return _error(f"The request is not valid ({describe_invalid(error)}).")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return _error("The body must be a JSON object with a prompt, or with messages that each have a role.")
        if completion.request.settings.stream:
            return StreamingResponse(_closing(completion.events()), media_type="text/event-stream")
        return _json(await run_in_threadpool(completion.whole))

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    posts = [Route(path, complete, methods=["POST"]) for path in ("/v1/completions", "/v1/chat/completions")]
    return Starlette(routes=[Route("/v1/models", models), Route("/health", health), *posts])


def server_for(generator: Generator, name: str) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(create_app(generator, name), log_level="error", timeout_graceful_shutdown=1))


@contextmanager
def serving_in_background(generator: Generator) -> Iterator[str]:
    """Yields the URL, on loopback."""
    server = server_for(generator, generator.card.name)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
