"""What a user's plain text means for a given model."""

from gencheck.model.card import ModelCard
from gencheck.records.request import Request


def as_chat_if_plain(request: Request, card: ModelCard | None) -> Request:
    """Plain text becomes a user's message. Text that is already templated stays as it is."""
    if request.prompt is None or request.prompt_ids or request.original or (card and card.is_templated(request.prompt)):
        return request
    return request.but(prompt=None, messages=Request.chat(request.prompt).messages)
