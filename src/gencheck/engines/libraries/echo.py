"""Takes the prompt off the replies of a user's function, which may or may not return it."""

from gencheck.readers.echo import echo_length
from gencheck.records.exchange import Reply
from gencheck.records.request import Request


class EchoRemover:
    """A model may repeat its prompt, so the first reply decides whether the function echoes."""

    def __init__(self) -> None:
        self._echoes: dict[str, bool] = {}

    def remove(self, request: Request, reply: Reply) -> None:
        if request.prompt and reply.text:
            reply.text = reply.text[self._cut("text", echo_length(request.prompt, reply.text)) :]
        prompt_ids = reply.prompt_ids or request.prompt_ids
        if prompt_ids and reply.token_ids:
            reply.token_ids = reply.token_ids[self._cut("ids", _echoed_ids(prompt_ids, reply.token_ids)) :]
        elif self._echoes.get("text"):  # The ids may hold the prompt too, and its end is not known.
            reply.token_ids = None

    def _cut(self, form: str, length: int | None) -> int | None:
        return length if self._echoes.setdefault(form, bool(length)) else None


def _echoed_ids(prompt: list[int], ids: list[int]) -> int | None:
    """The function may have put a BOS before the prompt."""
    return next((start + len(prompt) for start in (0, 1) if ids[start : start + len(prompt)] == prompt), None)
