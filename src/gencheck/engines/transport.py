"""HTTP to an engine: time-outs, size limits, the API key, and retries after a transient failure."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from http import HTTPStatus
from itertools import islice, takewhile
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import stamina

from gencheck.engines.streams import event_data
from gencheck.records.background import in_background
from gencheck.records.errors import EngineError, EngineLost, GencheckError, UnreadableReply, first_line
from gencheck.records.exchange import TRANSIENT_STATUSES
from gencheck.records.secrets import ApiKey, learn_keys

MAX_REPLY_BYTES = 64 * 2**20
_LOOK_SECONDS = 15.0
_ATTEMPTS = 4
_LONGEST_RETRY_WAIT = 30.0
_ROUTE_ENDINGS = ("/chat/completions", "/completions", "/models")
_RESETS = (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError)

Read = TypeVar("Read")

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
        """TGI answers a generation that failed with 424."""
        return (400 <= self.status < 500 and self.status != HTTPStatus.FAILED_DEPENDENCY) or self.status == 501


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def is_on_this_machine(target: str) -> bool:
    """A library or a script always is."""
    return not re.match("https?://", target, re.I) or is_local(target)


class Transport:
    def __init__(self, url: str, timeout: float, key: ApiKey | None = None) -> None:
        learn_keys(url)
        self.timeout, self.key = timeout, key or ApiKey()
        self._key = self.key.value_for(url)
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise GencheckError(f"The API key holds characters that HTTP cannot carry; check {self.key.variables[0]}.")
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError("it has no host")
            path = parts.path.rstrip("/")
            for ending in _ROUTE_ENDINGS:
                path = path.removesuffix(ending)
            self._is_whole_route = parts.path.rstrip("/").endswith("/completions")
            headers = httpx2.Headers({"Authorization": f"Bearer {self._key}"} if self._key else {})
            headers.update(httpx2.Headers(list(self.key.headers)))
            root = f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"
            self._client = httpx2.Client(
                base_url=root,
                params=parts.query,
                headers=headers,
                trust_env=not is_local(url),
                verify=parts.scheme.lower() == "https" or not is_local(url),  # Loading certificates takes a while.
                # Servers drop idle connections while the reference works, which would look like a failure.
                limits=httpx2.Limits(max_keepalive_connections=0),
            )
        except (ValueError, httpx2.InvalidURL) as error:
            raise GencheckError(f"{url} is not a usable URL ({error}); write it as http://HOST:PORT.") from None
        self.url = root.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
        self._given = parts._replace(path=path.removesuffix("/v1"))
        self._is_versioned = path.endswith("/v1")
        self._seen: dict[str, Any] = {}
        self.failed_looks: dict[str, int] = {}
        """From a path to the HTTP status of its error."""

    def above(self, ending: str) -> "Transport":
        """For this URL without the end of its path, with the same credentials and query."""
        return Transport(
            self._given._replace(path=self._given.path.removesuffix(ending)).geturl(), self.timeout, self.key
        )

    @cached_property
    def _adds_v1(self) -> bool:
        """Some hosts put OpenAI's routes directly under another path, such as /v1beta/openai."""
        if self._is_versioned or self._is_whole_route or not self._given.path:
            return self._is_versioned or not self._is_whole_route
        if lists := [path for path in ("/v1/models", "/models") if "data" in _as_object(self._look(path))]:
            return lists[0] == "/v1/models"
        return not re.search(r"/v\d|/deployments/", self._given.path)

    def route(self, path: str) -> str:
        return path.removeprefix("/v1") if path.startswith("/v1/") and not self._adds_v1 else path

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def lacks_a_key(self, status: int) -> str:
        problem = "refused the API key" if self._key or self.key.headers else "wants an API key"
        return f"{self.url} {problem} (HTTP {status}); {self.key.advice_for(self.url)}."

    def close(self) -> None:
        self._client.close()

    def look(self, path: str, *, fresh: bool = False) -> Any:
        """A harmless GET, remembered: the JSON, else the text, or None if the route gives an error."""
        return self._look(self.route(path), fresh=fresh)

    def _look(self, path: str, *, fresh: bool = False) -> Any:
        if fresh or path not in self._seen:
            try:
                self._seen[path] = _json_or_text(self._call("GET", path, None, _text, []))
            except ErrorReply as error:
                self._seen[path], self.failed_looks[path] = None, error.status
        return self._seen[path]

    def look_object(self, path: str) -> dict[str, Any]:
        return _as_object(self.look(path))

    def post(self, path: str, body: Any, failures: list[Exception] | None = None) -> Any:
        """`failures` gets the server errors and resets that were retried."""
        return self._parse(self._call("POST", self.route(path), body, _text, [] if failures is None else failures))

    def post_if_offered(self, path: str, body: Any) -> Any:
        """For routes that only add information."""
        try:
            return self.post(path, body)
        except (ErrorReply, GencheckError):
            return None

    def post_for_events(
        self, path: str, body: Any, abort_after: int | None = None, failures: list[Exception] | None = None
    ) -> list[tuple[float, Any]]:
        """Each with the time at which it came."""

        def read(chunks: Iterator[bytes]) -> list[tuple[float, Any]]:
            events = takewhile(lambda data: data.strip() != "[DONE]", event_data(chunks))
            return [(time.monotonic(), self._parse(event)) for event in islice(events, abort_after)]

        return self._call("POST", self.route(path), body, read, [] if failures is None else failures)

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
        is_page = isinstance(body, str) and body.lstrip().startswith("<")
        return "an HTML page" if is_page else first_line(body or "no message", 300)

    def _call(
        self, method: str, path: str, body: Any, read: Callable[[Iterator[bytes]], Read], failures: list[Exception]
    ) -> Read:
        timeout = self.timeout if method == "POST" else min(self.timeout, _LOOK_SECONDS)

        @stamina.retry(on=_worth_retrying, attempts=_ATTEMPTS, timeout=None, wait_jitter=0.1)
        def attempt() -> Read:
            try:
                with closing(self._send(method, path, body, timeout)) as response:
                    return read(self._bounded(response, timeout))
            except (ErrorReply, *_RESETS) as error:
                if not (isinstance(error, ErrorReply) and error.refused):  # A rate limit is no failure.
                    failures.append(error)
                raise

        try:
            return attempt()
        except (httpx2.HTTPError, TimeoutError) as error:
            # A server that crashes first resets the connection, and then refuses the retry.
            reset = next((failure for failure in failures if isinstance(failure, _RESETS)), None)
            raise self._lost(reset or error, timeout) from None

    def _lost(self, error: Exception, timeout: float) -> EngineLost:
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            return EngineLost(
                f"Cannot connect to {self.url} ({first_line(error)}); check that the server is running there."
            )
        if isinstance(error, httpx2.TimeoutException | TimeoutError):
            return EngineLost(
                f"{self.url} gave no reply within {timeout:g} s; check the server's log, or raise --timeout."
            )
        return UnreadableReply(
            f"{self.url} cut its reply off ({first_line(error)}); see in its log whether it crashed."
        )

    def _send(self, method: str, path: str, body: Any, timeout: float) -> httpx2.Response:
        request = self._client.build_request(
            method,
            path,
            content=None if body is None else json.dumps(body).encode(),
            headers={} if body is None else {"Content-Type": "application/json"},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 5.0)),
        )
        # The client's own time-out starts again with each byte, so headers that trickle in would outlast it.
        response = in_background(lambda: self._client.send(request, stream=True)).result(timeout)
        status = response.status_code
        if status < 300:
            return response
        with closing(response):
            text = _text(self._bounded(response, timeout))
        # A gateway may forbid routes that it does not know, so only the routes that we need count.
        if status in (401, 403) and method == "POST":
            raise EngineError(self.lacks_a_key(status))
        if method == "POST" and status < 400:
            raise EngineLost(f"{self.url} sent a redirect (HTTP {status}); give the engine's own URL.")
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
    if isinstance(error, ErrorReply) and error.status in TRANSIENT_STATUSES:
        return min(error.retry_after, _LONGEST_RETRY_WAIT) if error.retry_after else True
    return isinstance(error, (httpx2.ConnectError, *_RESETS))


def _as_object(found: Any) -> dict[str, Any]:
    return found if isinstance(found, dict) else {}


def _text(chunks: Iterator[bytes]) -> str:
    return b"".join(chunks).decode("utf-8", "replace")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
