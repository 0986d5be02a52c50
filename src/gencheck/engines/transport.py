"""HTTP to an engine: time-outs, size limits, the API key, and the few retries that are safe."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
import stamina

from gencheck.engines.streams import event_data
from gencheck.records.errors import EngineError, EngineLost, GencheckError, first_line
from gencheck.records.secrets import HIDDEN, KEY_VARIABLES, api_key, printable_command

MAX_REPLY_BYTES = 64 * 2**20
_LOOK_SECONDS = 15.0
_ATTEMPTS = 4
_LONGEST_RETRY_WAIT = 30.0
_ROUTE_ENDINGS = ("/chat/completions", "/completions", "/models")

# Retries are routine here, and stamina's default hook would log each one.
stamina.instrumentation.set_on_retry_hooks([])


class ErrorReply(Exception):
    """The engine answered, with an error."""

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status
        self.retry_after = retry_after

    @property
    def refused(self) -> bool:
        return 400 <= self.status < 500 or self.status == 501


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


class Transport:
    def __init__(self, url: str, timeout: float) -> None:
        self.timeout = timeout
        self._key = api_key()
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise GencheckError(f"The API key holds characters that HTTP cannot carry; check {KEY_VARIABLES[0]}.")
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError("it has no host")
            path = parts.path.rstrip("/")
            for ending in _ROUTE_ENDINGS:
                path = path.removesuffix(ending)
            root = f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"
            self._client = httpx2.Client(
                base_url=root,
                params=parts.query,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                trust_env=not is_local(url),
                verify=parts.scheme.lower() == "https" or not is_local(url),  # Loading certificates takes a while.
                # Servers drop idle connections while the reference works, which would look like a failure.
                limits=httpx2.Limits(max_keepalive_connections=0),
            )
        except (ValueError, httpx2.InvalidURL) as error:
            shown = printable_command(url)
            raise GencheckError(f"{shown} is not a usable URL ({error}); write it as http://HOST:PORT.") from None
        self.url = printable_command(root)
        self._given = parts._replace(path=path.removesuffix("/v1"))
        self._seen: dict[str, Any] = {}

    def above(self, ending: str) -> "Transport":
        """For this URL without the end of its path, with the same credentials and query."""
        return Transport(self._given._replace(path=self._given.path.removesuffix(ending)).geturl(), self.timeout)

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def close(self) -> None:
        self._client.close()

    def look(self, path: str, *, fresh: bool = False) -> Any:
        """A harmless GET, remembered: the JSON, else the text, or None if the route gives an error."""
        if fresh or path not in self._seen:
            try:
                with self._open("GET", path, None, min(self.timeout, _LOOK_SECONDS)) as chunks:
                    text = b"".join(chunks).decode("utf-8", "replace")
                self._seen[path] = _json_or_text(text)
            except ErrorReply:
                self._seen[path] = None
        return self._seen[path]

    def look_object(self, path: str) -> dict[str, Any]:
        found = self.look(path)
        return found if isinstance(found, dict) else {}

    def post(self, path: str, body: Any) -> Any:
        with self._open("POST", path, body, self.timeout) as chunks:
            return self._parse(b"".join(chunks).decode("utf-8", "replace"))

    def post_if_offered(self, path: str, body: Any) -> Any:
        """For routes that only add information."""
        try:
            return self.post(path, body)
        except (ErrorReply, GencheckError):
            return None

    def post_for_events(self, path: str, body: Any, abort_after: int | None = None) -> list[Any]:
        events: list[Any] = []
        with self._open("POST", path, body, self.timeout) as chunks:
            for data in event_data(chunks):
                if data.strip() == "[DONE]":
                    break
                events.append(self._parse(data))
                if len(events) == abort_after:
                    break
        return events

    def _parse(self, text: str) -> Any:
        parsed = _json_or_text(text)
        if not isinstance(parsed, dict | list):
            kind = "an HTML page" if text.lstrip().startswith("<") else "a reply that is cut off or is not JSON"
            raise EngineLost(f"{self.url} sent {kind}; check that the URL is the engine's own and not a proxy's.")
        if isinstance(parsed, dict) and (parsed.get("error") or parsed.get("object") == "error"):
            code = parsed["error"].get("code") if isinstance(parsed.get("error"), dict) else None
            raise ErrorReply(code if isinstance(code, int) and 400 <= code < 600 else 200, self._message(parsed))
        return parsed

    def _message(self, body: Any) -> str:
        while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
            body = inner
        text = str(body or "no message")
        return first_line(text.replace(self._key, HIDDEN) if self._key else text, 300)

    @contextmanager
    def _open(self, method: str, path: str, body: Any, timeout: float) -> Iterator[Iterator[bytes]]:
        try:
            for attempt in stamina.retry_context(on=_worth_retrying, attempts=_ATTEMPTS, timeout=None, wait_jitter=0.1):
                with attempt:
                    response = self._send(method, path, body, timeout)
            try:
                yield self._bounded(response, timeout)
            finally:
                response.close()
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise EngineLost(
                f"Cannot connect to {self.url} ({first_line(error)}); check that the server is running there."
            ) from None
        except httpx2.TimeoutException:
            raise EngineLost(
                f"{self.url} gave no reply within {timeout:g} s; check the server's log, or raise --timeout."
            ) from None
        except httpx2.HTTPError as error:
            raise EngineLost(
                f"{self.url} cut its reply off ({self._message(str(error))}); see in its log whether it crashed."
            ) from None

    def _send(self, method: str, path: str, body: Any, timeout: float) -> httpx2.Response:
        request = self._client.build_request(
            method,
            path,
            content=None if body is None else json.dumps(body).encode(),
            headers={} if body is None else {"Content-Type": "application/json"},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 5.0)),
        )
        response = self._client.send(request, stream=True)
        status = response.status_code
        if status < 300:
            return response
        try:
            text = b"".join(self._bounded(response, timeout)).decode("utf-8", "replace")
        finally:
            response.close()
        # A gateway may forbid routes that it does not know, so only the routes that we need count.
        if status in (401, 403) and method == "POST":
            problem = "refused the API key" if self._key else "wants an API key"
            raise EngineError(f"{self.url} {problem} (HTTP {status}); put the right one in {KEY_VARIABLES[0]}.")
        if method == "POST" and (status < 400 or text.lstrip().startswith("<")) and status not in (404, 405, 429, 500):
            raise EngineLost(f"{self.url} sent a web page or redirect (HTTP {status}); give the engine's own URL.")
        wait = response.headers.get("Retry-After", "")
        raise ErrorReply(status, self._message(_json_or_text(text)), float(wait) if wait.isdecimal() else None)

    def _bounded(self, response: httpx2.Response, timeout: float) -> Iterator[bytes]:
        deadline, size = time.monotonic() + timeout, 0
        for chunk in response.iter_bytes():
            size += len(chunk)
            if size > MAX_REPLY_BYTES or time.monotonic() > deadline:
                limit = f"{MAX_REPLY_BYTES // 2**20} MB" if size > MAX_REPLY_BYTES else f"{timeout:g} s"
                raise EngineLost(
                    f"{self.url} was still sending one reply after {limit}; "
                    "check that it obeys max_tokens, or raise --timeout."
                )
            yield chunk


def _worth_retrying(error: BaseException) -> bool | float:
    if isinstance(error, ErrorReply) and error.status == 429:
        return min(error.retry_after, _LONGEST_RETRY_WAIT) if error.retry_after else True
    return isinstance(error, httpx2.ConnectError)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
