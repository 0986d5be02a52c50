"""OpenAI's completion and chat replies, whole or streamed, with the fields that other servers add."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gencheck.readers.apis.openai_calls import CallCollector
from gencheck.records.exchange import Reply, TokenLogprob

_FINISH_REASONS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "word", "end_id", "stop_words"), "stop"),
    **dict.fromkeys(("limit", "max_tokens", "max_new_tokens"), "length"),
    **dict.fromkeys(("tool_use", "function_call"), "tool_calls"),
}


def finish_reason(word: object) -> str | None:
    """In OpenAI's words, where it has one."""
    name = str(word or "").strip().lower()
    return None if name in ("", "none", "null") else _FINISH_REASONS.get(name, name)


def token_logprob(text: object, logprob: object, best: Any = None) -> TokenLogprob:
    """`best` is a list of entries, or a mapping from text to logprob."""
    pairs = best.items() if isinstance(best, dict) else ((_token_of(e), e.get("logprob")) for e in best or [])
    ranked = sorted(((str(t or ""), max(v, -1e4)) for t, v in pairs if _is_finite(v)), key=lambda pair: -pair[1])
    return TokenLogprob(text=str(text or ""), logprob=logprob if _is_finite(logprob) else None, best=ranked)  # type: ignore[arg-type]


def entry_logprob(entry: dict[str, Any]) -> TokenLogprob:
    return token_logprob(entry.get("token"), entry.get("logprob"), entry.get("top_logprobs"))


def _token_of(entry: dict[str, Any]) -> object:
    """Some servers cut a part of a character off the text, which then looks like another token."""
    token, raw = entry.get("token"), entry.get("bytes")
    is_cut = isinstance(raw, list) and len(raw) > len(str(token).encode("utf-8", "replace"))
    return f"{token}\ufffd" if is_cut else token


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_openai_reply(events: Sequence[dict[str, Any]]) -> Reply:
    """From a stream's events, or from a list that holds the one whole reply."""
    if len(events) == 1 and not events[0]["choices"]:
        raise ValueError("it has no choices")
    texts: dict[int, str] = {}
    reasoning, refusal, reason, prompt_ids, calls = "", "", None, None, CallCollector()
    ids: list[int] = []
    logprobs: list[TokenLogprob] = []
    usage: dict[str, Any] = {}
    for event in events:
        usage = event.get("usage") or usage
        prompt_ids = event.get("prompt_token_ids") or prompt_ids
        for place, choice in enumerate(event.get("choices") or []):
            message = choice.get("message") or choice.get("delta") or {}
            index = choice.get("index") or place
            spoken = (message.get("audio") or {}).get("transcript") or ""
            texts[index] = texts.get(index, "") + (choice.get("text") or content_text(message.get("content")) or spoken)
            if index == 0:
                reasoning += message.get("reasoning_content") or message.get("reasoning") or ""
                refusal += message.get("refusal") or ""
                older = [
                    {"function": call, "id": "call", "index": 0} for call in [message.get("function_call")] if call
                ]
                calls.add(message.get("tool_calls") or older, is_delta=not choice.get("message"))
                reason = finish_reason(choice.get("finish_reason")) or reason
                prompt_ids = choice.get("prompt_token_ids") or prompt_ids
                ids += choice.get("token_ids") or choice.get("response_token_ids") or []
                logprobs += _logprobs(choice.get("logprobs") or {})
    if reason == "content_filter" and not texts.get(0):
        return Reply(error="a content filter withheld the reply", refused=True, finish_reason=reason)
    withheld = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return Reply(
        text=texts.pop(0, ""),
        token_ids=ids or None,
        finish_reason=reason,
        prompt_ids=prompt_ids,
        prompt_tokens=usage.get("prompt_tokens") or None,
        completion_tokens=usage.get("completion_tokens") if usage.get("prompt_tokens") != 0 else None,
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        logprobs=logprobs or None,
        reasoning=reasoning or ("" if withheld else None),
        other_texts=list(texts.values()) or None,
        tool_calls=bool(calls.calls),
        calls=calls.calls or None,
        api_errors=calls.errors or None,
        refusal=refusal or None,
        fingerprint=next((str(mark) for event in events if (mark := event.get("system_fingerprint"))), None),
        error="HTTP 200: it ended with the finish reason error" if reason == "error" else None,
    )


def content_text(content: Any, between: str = "") -> str:
    """A message's content, which may be a list of parts."""
    if isinstance(content, list):
        return between.join(part if isinstance(part, str) else part.get("text") or "" for part in content)
    return content or ""


def _logprobs(block: dict[str, Any]) -> Iterator[TokenLogprob]:
    if entries := block.get("content"):
        yield from map(entry_logprob, entries)
    else:
        tokens = block.get("tokens") or []
        best = block.get("top_logprobs") or [None] * len(tokens)
        yield from map(token_logprob, tokens, block.get("token_logprobs") or [], best)
