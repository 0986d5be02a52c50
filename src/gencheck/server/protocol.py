"""OpenAI's completion and chat bodies, in and out."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from gencheck.readers.openai_reply import content_text
from gencheck.records.errors import GencheckError
from gencheck.records.message import Message
from gencheck.records.request import Request, Settings
from gencheck.server.generator import Generator, Step

MOST_CHOICES = 16


def parse_request(body: dict[str, Any], *, is_chat: bool) -> Request:
    given = {name: body[name] for name in Settings.model_fields if body.get(name) is not None}
    if body.get("max_completion_tokens"):
        given["max_tokens"] = body["max_completion_tokens"]
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    given["logprobs"] = bool(body.get("logprobs")) or (not is_chat and body.get("logprobs") == 0)
    settings = Settings(**given)
    if (body.get("response_format") or {}).get("type", "text") != "text" or body.get("tools") or body.get("echo"):
        raise GencheckError("This engine offers no response_format, tools or echo; leave them out.")
    if not 1 <= (settings.n or 1) <= MOST_CHOICES:
        raise GencheckError(f"n must be from 1 to {MOST_CHOICES}.")
    if is_chat:
        messages = [Message(role=m["role"], content=content_text(m.get("content"))) for m in body["messages"]]
        return Request(messages=messages, settings=settings)
    prompt = body["prompt"]
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    return Request.model_validate({"prompt" if isinstance(prompt, str) else "prompt_ids": prompt, "settings": settings})


class Completion:
    def __init__(self, generator: Generator, name: str, body: dict[str, Any], *, is_chat: bool) -> None:
        self._generator, self._body, self._is_chat = generator, body, is_chat
        self.request = parse_request(body, is_chat=is_chat)
        self._prompt = generator.prompt_ids(self.request)
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}

    def whole(self) -> dict[str, Any]:
        replies = [list(self._steps(index)) for index in range(self.request.settings.n or 1)]
        choices = [self._choice(index, steps, "message") for index, steps in enumerate(replies)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage(sum(map(len, replies)))}

    def events(self) -> Iterator[str]:
        head, count = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}, 0
        for index in range(self.request.settings.n or 1):
            for step in self._steps(index):
                count += 1
                yield f"data: {json.dumps({**head, 'choices': [self._choice(index, [step], 'delta')]})}\n\n"
        if (self._body.get("stream_options") or {}).get("include_usage"):
            yield f"data: {json.dumps({**head, 'choices': [], 'usage': self._usage(count)})}\n\n"
        yield "data: [DONE]\n\n"

    def _steps(self, index: int) -> Iterator[Step]:
        seed = self.request.settings.seed
        settings = self.request.but(seed=None if seed is None else seed + index).settings
        return self._generator.steps(
            self._prompt, settings, skip_special=self._body.get("skip_special_tokens") is not False
        )

    def _usage(self, count: int) -> dict[str, int]:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": count,
            "total_tokens": len(self._prompt) + count,
        }

    def _choice(self, index: int, steps: Sequence[Step], field: str) -> dict[str, Any]:
        text = "".join(step.text for step in steps)
        choice: dict[str, Any] = {"index": index, "finish_reason": steps[-1].finish_reason}
        choice |= {field: {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        choice["logprobs"] = self._logprobs(steps) if self.request.settings.logprobs else None
        if self._body.get("return_token_ids"):
            choice |= {"token_ids": [step.token for step in steps], "prompt_token_ids": self._prompt}
        return choice

    def _logprobs(self, steps: Sequence[Step]) -> dict[str, Any]:
        vocabulary, count = (
            self._generator.card.vocabulary,
            self._body.get("top_logprobs" if self._is_chat else "logprobs"),
        )
        best = [step.best[: count if isinstance(count, int) else 0] for step in steps]

        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": vocabulary.decode([token]), "logprob": logprob, "bytes": list(vocabulary.piece(token))}

        if self._is_chat:
            tops = ([entry(*pair) for pair in pairs] for pairs in best)
            return {
                "content": [
                    entry(s.token, s.logprob) | {"top_logprobs": top} for s, top in zip(steps, tops, strict=True)
                ]
            }
        return {
            "tokens": [vocabulary.decode([step.token]) for step in steps],
            "token_logprobs": [step.logprob for step in steps],
            "top_logprobs": [{vocabulary.decode([token]): value for token, value in reversed(pairs)} for pairs in best],
        }
