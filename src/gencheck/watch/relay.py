"""Passes traffic on as a direct connection would, and hands a copy of each generation to whoever judges it."""

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import h11

from gencheck.records.errors import first_line
from gencheck.watch.addresses import Upstream
from gencheck.watch.peers import CHUNK_BYTES, Peer, connect

MAX_COPIED_BYTES = 32 * 2**20
"""Of a request, and of its reply."""

_SECONDS_TO_CONNECT, _SECONDS_TO_DRAIN, _SECONDS_A_CLIENT_MAY_IDLE = 30, 300, 3600
_SECONDS_TO_FINISH_AN_UPLOAD = 10
_BROKEN = (OSError, h11.ProtocolError)


@dataclass
class Copy:
    path: str
    request: bytearray = field(default_factory=bytearray)
    response: bytearray = field(default_factory=bytearray)
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    """The response's."""
    is_whole: bool = False
    has_failed: bool = False
    """The engine ended the connection while its client still waited."""
    was_left: bool = False
    """By its client."""
    query: str = ""
    request_headers: list[tuple[str, str]] = field(default_factory=list, repr=False)
    """They and the query only tell which keys to hide."""

    @property
    def size(self) -> int:
        headers = (*self.request_headers, *self.headers.items())
        return len(self.request) + len(self.response) + sum(len(name) + len(value) for name, value in headers)


class Relay:
    def __init__(self, upstream: Upstream, hand_over: Callable[[Copy], None], note: Callable[[str], None]) -> None:
        """`hand_over` must not wait."""
        self._upstream, self._hand_over, self._note = upstream, hand_over, note
        self._is_busy: dict[asyncio.Task[Any], bool] = {}
        self._is_ending = False

    async def serve(self, listener: socket.socket, stops: asyncio.Queue[None]) -> None:
        """The first stop lets running requests finish, and the second cuts them off."""
        server = await asyncio.start_server(self._connect, sock=listener, backlog=2048)
        await stops.get()
        self._is_ending = True
        server.close()
        for task in (task for task, is_busy in self._is_busy.items() if not is_busy):
            task.cancel()
        if running := sum(self._is_busy.values()):
            self._note(f"Waiting up to {_SECONDS_TO_DRAIN} s for running requests ({running:,}); Ctrl-C cuts them off.")
        finished = asyncio.gather(*self._is_busy, return_exceptions=True)
        stopped_again = asyncio.create_task(stops.get())
        endings: list[asyncio.Future[Any]] = [finished, stopped_again]
        await asyncio.wait(endings, timeout=_SECONDS_TO_DRAIN, return_when=asyncio.FIRST_COMPLETED)
        for task in (stopped_again, *self._is_busy):
            task.cancel()
        await finished

    def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):  # Or the parts of a stream would wait for each other.
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._is_busy[task := asyncio.create_task(self._serve_client(Peer(h11.SERVER, reader, writer)))] = False
        task.add_done_callback(self._is_busy.pop)

    async def _serve_client(self, client: Peer) -> None:
        """No error is shown, since it may quote a header."""
        engine, task = None, asyncio.current_task()
        assert task
        try:
            while not self._is_ending:
                async with asyncio.timeout(_SECONDS_A_CLIENT_MAY_IDLE):
                    if not isinstance(request := await client.receive(), h11.Request):
                        return
                self._is_busy[task], copy = True, _copy_of(request)
                try:
                    engine = await self._reach(engine, client, copy)
                    if engine:
                        await _Passage(client, engine, self._upstream, copy).of(request)
                finally:
                    if request.method == b"POST" or copy.status == 101:
                        self._hand_over(copy)
                if not (engine and client.goes_on()):
                    return
                self._is_busy[task] = False
        except h11.RemoteProtocolError as error:
            with suppress(*_BROKEN):
                await _answer(client, error.error_status_hint, "gencheck watch got a request that is not valid HTTP.")
        except _BROKEN:
            pass
        finally:
            for peer in filter(None, (client, engine)):
                peer.close()

    async def _reach(self, engine: Peer | None, client: Peer, copy: Copy) -> Peer | None:
        if engine and engine.is_fresh:
            return engine
        if engine:
            engine.close()
        try:
            return await asyncio.wait_for(connect(*self._upstream.address, self._upstream.tls), _SECONDS_TO_CONNECT)
        except OSError as error:
            message = f"gencheck watch cannot reach the engine ({first_line(error)})."
        copy.status, copy.response, copy.is_whole = 502, bytearray(message.encode()), True
        if not client.http.they_are_waiting_for_100_continue:  # A body that is left unread would reset the connection.
            while isinstance(await client.receive(), h11.Data):
                pass
        await _answer(client, 502, message)
        return None


@dataclass
class _Passage:
    """One request and its reply, which may overlap."""

    client: Peer
    engine: Peer
    upstream: Upstream
    copy: Copy
    is_uploaded: asyncio.Event = field(default_factory=asyncio.Event)

    async def of(self, request: h11.Request) -> None:
        sending = asyncio.create_task(self._pass_request(request))
        try:
            await self._pass_reply(request)
            await self._let_the_upload_finish()
        finally:
            sending.cancel()
            await asyncio.wait([sending])
        if self.client.http.our_state is h11.SWITCHED_PROTOCOL:
            await asyncio.gather(_tunnel(self.client, self.engine), _tunnel(self.engine, self.client))
        self.engine.goes_on()

    async def _let_the_upload_finish(self) -> None:
        """After an early refusal. To close with a body unread would reset the connection, and lose the refusal."""
        if self.copy.is_whole and not self.is_uploaded.is_set():
            if self.client.http.our_state is h11.MUST_CLOSE:
                self.client.half_close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.is_uploaded.wait(), _SECONDS_TO_FINISH_AN_UPLOAD)

    async def _pass_request(self, request: h11.Request) -> None:
        event: Any = self.upstream.request_for(request)
        try:
            while True:
                self.engine.put(event)
                if isinstance(event, h11.EndOfMessage):
                    break
                if isinstance(event := await self.client.receive(self.engine), h11.Data):
                    self.copy.request += event.data[: MAX_COPIED_BYTES - len(self.copy.request)]
            self.is_uploaded.set()
            await self.engine.flush()
            if next_request := await self.client.reader.read(CHUNK_BYTES):
                self.client.http.receive_data(next_request)
                return
            self.engine.half_close()  # Only the engine can say whether such a client has left.
        except _BROKEN:
            self.is_uploaded.set()
            self.engine.writer.transport.abort()
        self.copy.was_left = True

    async def _pass_reply(self, request: h11.Request) -> None:
        copy = self.copy
        while not (copy.is_whole or self.client.has_gone):
            try:
                event = await self.engine.receive(self.client)
            except _BROKEN:
                copy.has_failed = not copy.was_left and bool(copy.status or self.is_uploaded.is_set())
                break
            if isinstance(event, h11.Response | h11.InformationalResponse):
                event = self.upstream.reply_for(event, request)
                if event.status_code >= 200 or event.status_code == 101:
                    copy.status, copy.headers = event.status_code, dict(_as_text(event.headers))
                elif request.http_version == b"1.0":
                    continue
            elif isinstance(event, h11.Data):
                copy.response += event.data[: MAX_COPIED_BYTES - len(copy.response)]
            elif request.http_version == b"1.0":  # It has no trailers.
                event = h11.EndOfMessage()
            copy.is_whole = isinstance(event, h11.EndOfMessage) or self.engine.http.their_state is h11.SWITCHED_PROTOCOL
            self.client.put(event)
        await self.client.flush()
        copy.was_left |= self.client.has_gone


async def _tunnel(source: Peer, sink: Peer) -> None:
    try:
        sink.writer.write(source.http.trailing_data[0])
        while data := await source.reader.read(CHUNK_BYTES):
            sink.writer.write(data)
            await sink.writer.drain()
        sink.half_close()
    except OSError:
        for peer in (source, sink):
            peer.close()


async def _answer(client: Peer, status: int, message: str) -> None:
    body = json.dumps({"error": {"message": message, "code": status}}).encode()
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body))), ("Connection", "close")]
    for event in (h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage()):
        client.put(event)
    await client.flush()


def _as_text(headers: Any) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def _copy_of(request: h11.Request) -> Copy:
    path, _, query = request.target.decode("latin-1").partition("?")
    return Copy(path, query=query, request_headers=_as_text(request.headers))
