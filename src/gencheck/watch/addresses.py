"""What has to change in a request and its reply because the relay has another address than the engine."""

import ipaddress
import ssl
from contextlib import suppress
from functools import cached_property
from typing import TypeVar
from urllib.parse import quote, urlsplit

import h11
import httpx2

from gencheck.records.errors import GencheckError

_FOR_THE_RELAY = {b"proxy-authorization", b"proxy-connection"}
_ALWAYS_PASSED = {b"upgrade", b"keep-alive", b"content-length", b"transfer-encoding"}

Head = TypeVar("Head", bound=h11.Response | h11.InformationalResponse)


class Upstream:
    def __init__(self, url: str, relay_host: str) -> None:
        try:
            self._parts = parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            if parts.query or "@" in parts.netloc:
                raise ValueError
            self._host = httpx2.URL(url).netloc
        except (ValueError, httpx2.InvalidURL):
            raise GencheckError(
                "--upstream takes the engine's base URL, with no user or query; write it as http://HOST:PORT."
            ) from None
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), "/%:@+=,").encode()
        self._is_on_loopback = _is_loopback(relay_host)

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        return httpx2.create_ssl_context() if self._parts.scheme == "https" else None

    @property
    def address(self) -> tuple[str, int]:
        return self._parts.hostname or "", self._parts.port or (443 if self.tls else 80)

    def request_for(self, request: h11.Request) -> h11.Request:
        """On loopback, a foreign Host may be a web page's trick. It stays, so that an engine can still refuse it."""
        host = _host_of(request)
        is_foreign = self._is_on_loopback and host and not _is_loopback(_name_in(host))
        headers = [(name, value) for name, value in _passed_on(request) if name.lower() != b"host"]
        return h11.Request(
            method=request.method,
            target=self._prefix + request.target,
            headers=[(b"Host", host if is_foreign else self._host), *headers],
        )

    def reply_for(self, reply: Head, request: h11.Request) -> Head:
        """A redirect to the engine leads back through the relay."""
        engine, host = b"%s://%s%s/" % (self._parts.scheme.encode(), self._host, self._prefix), _host_of(request)

        def through_the_relay(url: bytes) -> bytes:
            start = next((start for start in (engine, self._prefix + b"/") if url.startswith(start)), None)
            return (b"http://%s/" % host if start == engine and host else b"/") + url[len(start) :] if start else url

        headers = [(n, through_the_relay(v) if n.lower() == b"location" else v) for n, v in _passed_on(reply)]
        return type(reply)(status_code=reply.status_code, reason=reply.reason, headers=headers)


def _passed_on(head: h11.Request | h11.Response | h11.InformationalResponse) -> list[tuple[bytes, bytes]]:
    """Without those that are meant for the next hop alone (RFC 9110, 7.6.1)."""
    listed = b",".join(value for name, value in head.headers if name == b"connection")
    dropped = _FOR_THE_RELAY | {name.strip() for name in listed.lower().split(b",")} - _ALWAYS_PASSED
    return [(name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped]


def _host_of(request: h11.Request) -> bytes:
    return next((value for name, value in request.headers if name == b"host"), b"")


def _name_in(host: bytes) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host.decode()}").hostname or ""
    return ""


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name.rpartition(".")[2] == "localhost"
