"""The reply among the parts of a saved record."""

import re
from typing import Any

from gencheck.readers.apis.anthropic import ANTHROPIC
from gencheck.readers.apis.openai_calls import call_of
from gencheck.readers.apis.responses import RESPONSES
from gencheck.readers.openai_reply import finish_reason, read_openai_reply
from gencheck.readers.parts import Parts, is_list_of
from gencheck.readers.rollouts import chosen_logprobs
from gencheck.records.errors import first_line
from gencheck.records.exchange import ABORTED, PENDING, Reply
from gencheck.records.secrets import also_hiding, keys_quoted_in

_STATUS_IN_WORDS = re.compile(
    r"\b(?:code|status|HTTP(?:/\S+)?|error)\W{1,4}([45]\d\d)\b|\A([45]\d\d)\b|"
    r"\b([45]\d\d):? (?:Client|Server|Bad|Internal|Unauth|Forbidden|Not Found|Too Many|Service)",
    re.I,
)
_CLIENTS_DOING = re.compile(
    r"bad ?request|invalid.?(?:request|api.?key|param)|unauthori[sz]ed|authentication|permission.?denied|rate.?limit|"
    r"too many requests|quota|budget|context.?(?:length|window|size)|(?:prompt|input) is too long|cancell?ed|"
    r"client (?:closed|disconnected)|model.{0,80}(?:not.?found|does not exist)|content.?(?:filter|policy)|"
    r"unprocessable|\Anot found|too large|does not support|validation.?error|credit|invalid character|unmarshal",
    re.I,
)
_ABORTS = ("abort", "aborted", "cancelled", "canceled")


def failed_reply(error: Any, status: Any = None) -> Reply:
    """`refused` is set if the client caused the error."""
    details = error if isinstance(error, dict) else {}
    words, in_words = str(error or ""), _STATUS_IN_WORDS.search(str(error))
    stated = (status, details.get("code"), details.get("status_code"), in_words and in_words[in_words.lastindex or 0])
    code = next((code for each in stated if 400 <= (code := count_of(each) or 0) < 600), None)
    with also_hiding(keys_quoted_in(words)):
        message = first_line(details.get("message") or words) if error else ""
    return Reply(
        error=": ".join(filter(None, (f"HTTP {code}" if code else "", message))) or "it failed",
        refused=code < 500 if code else bool(_CLIENTS_DOING.search(words)),
    )


def has_failed(parts: Parts) -> bool:
    status = parts.get("status_code", parts.get("status"))
    return bool(parts.get("error")) or (status is not None and (count_of(status) or 0) >= 400)


def is_only_a_load(reply: Reply) -> bool:
    """Ollama's clients load and unload a model by a request with no prompt."""
    return reply.finish_reason in ("load", "unload")


def reply_of(parts: Parts) -> Reply:
    reply = _as_saved(parts)
    if not (reply.text or reply.calls or reply.reasoning):
        if has_failed(parts):
            return failed_reply(parts.get("error"), parts.get("status_code", parts.get("status")))
        if (status := parts.get("status")) in PENDING:
            return Reply(error=f"it is {status.replace('_', ' ')}", finish_reason=status, refused=True)
        if (reply.finish_reason in (*_ABORTS, "content_filter") or is_only_a_load(reply)) and not reply.error:
            return Reply(error=f"it ended with {reply.finish_reason}", finish_reason=reply.finish_reason, refused=True)
    reply.finish_reason = ABORTED if reply.finish_reason in _ABORTS else reply.finish_reason
    return reply


def _as_saved(parts: Parts) -> Reply:
    prompt_tokens = count_of(parts.get("prompt_tokens", parts.get("tokens_evaluated")))
    completion_tokens = count_of(parts.get("completion_tokens"))
    if "choice" in parts:
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        ending = {"finish_reason": parts["choice"].get("stop_reason")}
        body = {
            "choices": [ending | parts["choice"] | {"index": 0}],
            "prompt_token_ids": ids_of(parts.get("prompt_ids")),
        }
        return read_openai_reply([body | {"usage": usage}])
    text, reason = parts.get("echoed", parts.get("text")), parts.get("finish_reason")
    if isinstance(reason, dict):
        reason = reason.get("type")
    if text and is_list_of(dict, text):
        counts = {"input_tokens": prompt_tokens, "output_tokens": completion_tokens}
        return _of_blocks(text, {"stop_reason": reason, "status": parts.get("status"), "usage": counts})
    calls = parts.get("tool_calls") or [each for each in [parts.get("function_call")] if each]
    reasoning, refusal = parts.get("reasoning"), parts.get("refusal")
    ids = ids_of(parts.get("token_ids")) or ids_among_tokens(parts.get("tokens"))
    return Reply(
        text=str(text) if isinstance(text, int | float) else text or "",
        token_ids=ids,
        logprobs=chosen_logprobs(parts.get("logprobs"), ids),
        finish_reason=finish_reason(reason) if isinstance(reason, str) else None,
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        reasoning=reasoning or None if isinstance(reasoning, str) else None,
        refusal=refusal or None if isinstance(refusal, str) else None,
        tool_calls=bool(calls),
        calls=[call_of(entry) for entry in calls or ()] if is_list_of(dict, calls) else None,
    )


def _of_blocks(blocks: list[dict[str, Any]], rest: dict[str, Any]) -> Reply:
    """The items of OpenAI's Responses API, or the blocks of one message as in Anthropic's."""
    kinds = {block["type"] for block in blocks}
    if not any(kind in ("message", "reasoning") or kind.endswith("_call") for kind in kinds):
        known = [block for block in blocks if "text" in block or block["type"] in ("tool_use", "thinking")]
        reply = ANTHROPIC.reply([{"content": known, **rest}])
    else:
        reply = RESPONSES.reply([{"output": blocks, **rest}])
    # A tool that the server runs itself has a block of its own kind.
    reply.tool_calls |= not reply.text and any(kind.endswith(("_call", "tool_use")) for kind in kinds)
    return reply


def count_of(value: Any) -> int | None:
    digits = "" if value is None else str(value).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None


def ids_of(value: Any) -> list[int] | None:
    """A data frame turns whole numbers into 9.0, and some exports into "9"."""
    if not isinstance(value, list):
        return None
    ids = value if is_list_of(int, value) else [count_of(item) for item in value]
    return ids if is_list_of(int, ids) else None  # type: ignore[return-value]


def ids_among_tokens(value: Any) -> list[int] | None:
    """`tokens` may just as well be a count, or the tokens' texts."""
    if is_list_of(dict, value):
        value = [token.get("id") for token in value]
    return value if is_list_of(int, value) else None
