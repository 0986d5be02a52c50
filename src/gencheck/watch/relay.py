"""Passes traffic on unchanged, and hands a copy of each generation to whoever judges it."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from gencheck.records.errors import first_line

MAX_COPIED_BYTES = 32 * 2**20
_GENERATES = re.compile(r"/(completions?|responses|messages|api/chat|api/generate)/?$")
_OF_ONE_CONNECTION = ("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "host", "expect")
_SECONDS_TO_CONNECT, _SECONDS_TO_FINISH = 30, 5
# Engines close an idle connection after 5 s, and a request that is sent just then would be lost.
_SECONDS_IDLE = 2


@dataclass
class Copy:
    """It holds none of the request's headers, so no API key."""

    path: str
    request: bytearray = field(default_factory=bytearray)
    response: bytearray = field(default_factory=bytearray)
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    """The response's."""
    failure: str | None = None
    """Why the engine's answer is missing or cut off."""
    is_whole: bool = False

    @property
    def size(self) -> int:
        return len(self.request) + len(self.response)


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _OF_ONE_CONNECTION)


class Relay:
    def __init__(self, upstream: str, hand_over: Callable[[Copy], None]) -> None:
        """`hand_over` must not wait."""
        self._upstream, self._hand_over = upstream.rstrip("/").removesuffix("/v1"), hand_over

    async def serve(self, listener: socket.socket, until: asyncio.Event) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_SECONDS_IDLE),
            timeout=aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_CONNECT),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            auto_decompress=False,
        ) as self._session:
            # A client that hangs up cancels its handler, which ends the generation.
            server = web.Server(self._handle, handler_cancellation=True, access_log=None, auto_decompress=False)
            runner = web.ServerRunner(server, shutdown_timeout=_SECONDS_TO_FINISH)
            await runner.setup()
            await web.SockSite(runner, listener, backlog=2048).start()
            await until.wait()
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        copy = Copy(request.path)
        try:
            return await self._pass_on(request, copy)
        finally:
            if request.method == "POST" and _GENERATES.search(request.path):
                self._hand_over(copy)

    async def _pass_on(self, request: web.BaseRequest, copy: Copy) -> web.StreamResponse:
        async def body() -> AsyncIterator[bytes]:
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async for chunk in request.content.iter_any():
                copy.request += chunk * (copy.size <= MAX_COPIED_BYTES)
                yield chunk

        response = None
        try:
            async with self._session.request(
                request.method,
                URL(self._upstream + request.rel_url.raw_path_qs, encoded=True),
                headers=_passed_on(request.headers),
                data=body() if request.body_exists else None,
                allow_redirects=False,
            ) as answer:
                copy.status, copy.headers = answer.status, dict(answer.headers)
                response = web.StreamResponse(
                    status=answer.status, reason=answer.reason, headers=_passed_on(answer.headers)
                )
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    copy.response += chunk * (copy.size <= MAX_COPIED_BYTES)
                    await response.write(chunk)
                copy.is_whole = True
                return response
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if response and (not request.transport or request.transport.is_closing()):  # It is the client that left.
                return response
            copy.failure = first_line(error) or type(error).__name__
        if not response:
            message = f"gencheck watch cannot reach the engine ({copy.failure})."
            return web.json_response({"error": {"message": message, "type": "bad_gateway", "code": 502}}, status=502)
        if request.transport:  # The client must not take half a reply for a whole one.
            request.transport.close()
        return response
