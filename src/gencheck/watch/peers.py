"""One end of the relay: a connection to a client or to the engine, and the state of HTTP on it."""

import asyncio
import os
import socket
import ssl
import struct
import time
from contextlib import suppress
from typing import Any

import h11

CHUNK_BYTES = 2**16

_MAX_HEAD_BYTES = 2**20
# Engines close an idle connection after 5 s, and a request that is sent just then would be lost.
_SECONDS_AN_ENGINE_MAY_IDLE = 2


class _Reader(asyncio.StreamReader):
    """It gives what arrived before an error, as a blocking socket does. asyncio would drop an early refusal."""

    plain_socket: Any = None
    _error: BaseException | None = None

    def set_exception(self, exc: Any) -> None:
        with suppress(OSError):
            while self.plain_socket and (data := os.read(self.plain_socket.fileno(), CHUNK_BYTES)):
                self.feed_data(data)
        self._error = exc
        self.feed_eof()

    async def read(self, n: int = -1) -> bytes:
        if not (data := await super().read(n)) and self._error:
            raise self._error
        return data


class Peer:
    def __init__(self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.http, self.reader, self.writer = h11.Connection(role, _MAX_HEAD_BYTES), reader, writer
        self.has_gone, self._unsent, self._last_used = False, bytearray(), 0.0

    async def receive(self, sink: "Peer | None" = None) -> Any:
        """`sink` is flushed before any wait, so that what came together leaves together, and nothing is held back."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if sink:
                await sink.flush()
            self.http.receive_data(await self.reader.read(CHUNK_BYTES))
        return event

    def put(self, event: Any) -> None:
        self._unsent += self.http.send(event) or b""

    async def flush(self) -> None:
        """A peer that has gone is only noted, since what it had sent may still be read."""
        data, self._unsent = self._unsent, bytearray()
        try:
            if data and not self.writer.is_closing():
                self.writer.write(data)
            await self.writer.drain()
        except OSError:
            self.has_gone = True

    def goes_on(self) -> bool:
        """Readies it for another request, if it can take one."""
        if is_done := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
            self._last_used = time.monotonic()
        return is_done

    @property
    def is_fresh(self) -> bool:
        is_open = not (self.reader.at_eof() or self.writer.is_closing())
        is_idle = self.http.our_state is h11.IDLE
        return is_open and is_idle and time.monotonic() < self._last_used + _SECONDS_AN_ENGINE_MAY_IDLE

    def half_close(self) -> None:
        with suppress(OSError):
            self.writer.write_eof() if self.writer.can_write_eof() else self.writer.transport.abort()

    def close(self) -> None:
        """HTTP/1.0 takes a close for the end of a reply, so half of one ends in a reset."""
        if self.http.our_state is h11.SEND_BODY and self.http.their_http_version == b"1.0":
            with suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.writer.close()


async def connect(host: str, port: int, tls: ssl.SSLContext | None) -> Peer:
    loop, reader = asyncio.get_running_loop(), _Reader()
    transport, protocol = await loop.create_connection(
        lambda: asyncio.StreamReaderProtocol(reader), host, port, ssl=tls
    )
    reader.plain_socket = None if tls else transport.get_extra_info("socket")
    return Peer(h11.CLIENT, reader, asyncio.StreamWriter(transport, protocol, reader, loop))
