"""Token ids are passed on only if they agree with the engine's own count: a gap would look like a fault."""

from typing import Any

from gencheck.engines.transport import Transport
from gencheck.records.exchange import Reply
from gencheck.records.request import Request


def without_incomplete_ids(request: Request, reply: Reply) -> Reply:
    # With several choices the count is their sum, which says nothing; but only a stream loses ids then.
    whole_choice = reply.other_texts and not request.settings.stream
    if not whole_choice and len(reply.token_ids or []) != reply.completion_tokens:
        reply.token_ids = None
    return reply


def add_prompt_ids(reply: Reply, transport: Transport, path: str, body: dict[str, Any]) -> None:
    """From a tokenize route, which need not add the special tokens that generation does."""
    if reply.prompt_tokens and not reply.prompt_ids:
        answer = transport.post_if_offered(path, body)
        ids = answer.get("tokens") if isinstance(answer, dict) else None
        reply.prompt_ids = ids if isinstance(ids, list) and len(ids) == reply.prompt_tokens else None
