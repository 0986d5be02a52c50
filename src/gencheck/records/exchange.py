"""A request and what came back."""

import re
from typing import Any

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.message import Message, ToolCall
from gencheck.records.request import Request

OWN_CASE = "case"
"""The `check` of the user's own requests."""
AS_GIVEN = "as_given"
"""The note with the user's own words, where the engine got them rendered."""
OVERLAPPED = "overlapped"
"""The note of a probe that was in flight with others, to save time."""
RENDERED_IN_CODE = "rendered_in_code"
"""The note of a chat that the engine renders without the model's template, and rightly so."""
RAW_LOGPROBS = "raw_logprobs"
"""The note of a saved reply whose logprobs turned out to be those before the sampler."""
CONTROL = "control"
"""The `check` of a request that is sent in the plainest way, for other replies to be compared with. Also the note of a
probe that is one itself."""
FIX = "fix"
"""The `check` of a request that is sent again with a fix."""
IMAGES = "images"
"""The `check` of the built-in probes that have images."""
MAIN_CHECKS = (OWN_CASE, "agreement", "")
"""The `check` of the user's own requests, the built-in greedy probes, and output read from a file."""
REDACTED = "[redacted]"
ABORTED, PENDING = "abort", ("queued", "in_progress")
"""Finish reasons of a reply that its client left, and of one that is still to come."""
TRANSIENT_STATUSES = (429, 502, 503, 504)
_NO_TEMPLATE = re.compile(r"(no|provide a) chat.template|template (is )?not (found|set)", re.I)
_BYTES_A_LOGPROB, _BYTES_AN_ID = 200, 36


def numbered(token: object) -> str:
    """The text of a logprob that is given by its id, as vLLM writes it."""
    return f"token_id:{token}"


class TokenLogprob(Record):
    text: str
    logprob: float | None = None
    """None where the engine sent null or NaN."""
    best: list[tuple[str, float]] = Field(default_factory=list)


class Call(Record):
    """The HTTP request as it went out, without its headers."""

    url: str
    body: dict[str, Any]


class Reply(Record):
    text: str = ""
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    """`stop` (an end token or a stop string), `length`, the engine's own word for anything else, or None."""
    prompt_ids: list[int] | None = None
    """The prompt as the engine says that it tokenised it."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    """How many of the prompt's tokens the engine says that it took from its cache."""
    prompt_seconds: float | None = None
    """How long it says that it took to read the prompt."""
    streamed_between: tuple[float, float] | None = None
    """When its second event came and its last but one, in seconds on one clock. The engine was writing it then."""
    max_tokens_used: int | None = None
    """The limit that applied, where a script ran several requests under one."""
    logprobs: list[TokenLogprob] | None = None
    reasoning: str | None = None
    """Text that the server moved out of `text`. Empty if it is known to exist but was withheld."""
    other_texts: list[str] | None = None
    """The further choices of a request with `n`."""
    tool_calls: bool = False
    """It made a call, even if that is of a kind that `calls` cannot hold."""
    calls: list[ToolCall] | None = None
    refusal: str | None = None
    """The model's own, where the API has a field for it."""
    raw_text: str | None = None
    """What the model wrote, before the engine parsed it."""
    rendered_prompt: str | None = None
    """The chat as the engine says that it rendered it."""
    api_errors: list[str] | None = None
    """How the calls break the rules of the API. Each completes "The engine sends …"."""
    error: str | None = None
    refused: bool = False
    """The error is an open refusal of the request (HTTP 4xx), not a failure of the engine."""
    fingerprint: str | None = None
    """OpenAI's `system_fingerprint`."""
    retried: bool = False
    """An earlier try ended in a server error or a reset."""
    seconds: float | None = None
    call: Call | None = None

    @property
    def message(self) -> Message:
        """What the client got."""
        text = self.text or self.refusal or ""
        return Message(role="assistant", content=text, reasoning=self.reasoning, tool_calls=self.calls)

    @property
    def error_status(self) -> int | None:
        """The HTTP status with which `error` starts, if it does."""
        return int(match[1]) if (match := re.match(r"HTTP (\d{3})", self.error or "")) else None

    @property
    def is_failure_of_the_engine(self) -> bool:
        """A saved error with no status may as well be the client's own timeout or exception."""
        return bool(self.error and not self.refused and (self.error_status or self.call))

    @property
    def lacks_a_template(self) -> bool:
        """A base model's server rightly refuses every chat, and says why."""
        return self.refused and bool(_NO_TEMPLATE.search(self.error or ""))

    @property
    def failed_on_invalid_utf8(self) -> bool:
        """A model may write bytes that make no character. llama-server then fails to parse its own reply."""
        return not self.refused and "\ufffd" in (self.error or "")


class ScoredToken(Record):
    """One token of a reply as the reference sees it, for reports."""

    text: str
    margin: float | None = None
    """The reference's best logit minus this token's. None where the token was not judged."""
    margin_under_cause: float | None = None
    expected: list[tuple[str, float]] = Field(default_factory=list)
    """The reference's first choices, with their probabilities."""
    end: bool = False


class Rendering(Record):
    """One of the user's own chats as the model saw it, for reports."""

    prompt: str
    is_engines: bool
    """The engine reported it. Otherwise it comes from the model's template."""
    dropped: list[str] = Field(default_factory=list)
    """The kinds of things in the request that it lacks."""


class Exchange(Record):
    id: str
    check: str = ""
    """The check that asked. Empty for output that was read from a file."""
    probe: str = ""
    """The part that this request plays in its check."""
    notes: dict[str, Any] = Field(default_factory=dict)
    """What the check's judge needs to know about the probe."""
    derived_from: str | None = None
    """The exchange whose prompt this one repeats."""
    request: Request
    reply: Reply
    tokens: list[ScoredToken] | None = None
    rendering: Rendering | None = None

    @property
    def answered(self) -> bool:
        return self.reply.error is None

    @property
    def is_own(self) -> bool:
        """The user's request, live or from a file, and not a built-in probe."""
        return self.check in (OWN_CASE, "")

    @property
    def first_row(self) -> int:
        """Of the path on which it is scored."""
        return int(self.notes.get("row") or 0)

    @property
    def is_resumed(self) -> bool:
        """It goes on from the middle of a path, so it is no whole reply."""
        return bool(self.first_row)

    @property
    def is_redacted(self) -> bool:
        """Its text was left out of a run file, or a key in it was hidden."""
        return self.request.prompt == self.reply.text == REDACTED or bool(self.notes.get("held_key"))

    @property
    def greedy(self) -> bool:
        """By its settings, or by its tokens where the settings are unknown."""
        return self.request.settings.greedy or bool(self.notes.get("seems_greedy"))

    @property
    def content(self) -> tuple[object, ...]:
        """All that its scores depend on, as a key."""
        request, reply = self.request, self.reply
        turns = tuple((message.role, message.content) for message in request.messages or ())
        asked = turns, request.prompt, tuple(request.prompt_ids or ()), request.omitted, bool(request.settings.stop)
        ending = reply.finish_reason, reply.completion_tokens, reply.tool_calls, reply.error
        logprobs = [(entry.text, entry.logprob) for entry in reply.logprobs or ()]
        key = *asked, self.greedy, reply.text, reply.reasoning, tuple(reply.token_ids or ()), *ending, *logprobs
        if request.is_plain and not (request.images or reply.calls or reply.refusal) and reply.raw_text is None:
            return key
        # An image is left out of the repr, which would copy it.
        messages = request.with_images([""] * len(request.images)).messages if request.images else request.messages
        further = messages, request.template_arguments, reply.calls, reply.refusal, reply.raw_text
        return *key, *request.images, repr((*further, reply.prompt_ids, reply.rendered_prompt))

    @property
    def has_reported_prompt(self) -> bool:
        return bool(self.reply.prompt_ids or self.reply.rendered_prompt)

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        request, reply = self.request, self.reply
        logprobs = sum(1 + len(entry.best) for entry in reply.logprobs or ()) * _BYTES_A_LOGPROB
        ids = (len(request.prompt_ids or reply.prompt_ids or ()) + len(reply.token_ids or ())) * _BYTES_AN_ID
        texts = (request.text, reply.text, reply.reasoning or "", *(call.arguments for call in reply.calls or ()))
        return sum(map(len, (*texts, *request.images))) + logprobs + ids

    @property
    def token_limit(self) -> int | None:
        return self.reply.max_tokens_used or self.request.settings.max_tokens
