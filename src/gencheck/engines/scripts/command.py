"""`cmd:` runs any command, with placeholders for the prompt and the settings."""

import re
import tempfile
from collections.abc import Hashable
from pathlib import Path

from gencheck.engines.base import EngineOptions
from gencheck.engines.scripts.script import ScriptEngine, exchanges_in
from gencheck.readers.echo import echo_length
from gencheck.readers.sources import read_printed
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import EngineLost, GencheckError
from gencheck.records.exchange import Reply
from gencheck.records.request import NEUTRAL, Request

PROMPT_PLACEHOLDERS = ("prompt", "prompts", "prompt_file")

_WHEN_NOT_GIVEN = {**NEUTRAL, "temperature": 1.0, "seed": 0, "min_tokens": 0, "ignore_eos": False}
_SETTINGS = ("max_tokens", *_WHEN_NOT_GIVEN)
_PLACEHOLDER = re.compile(rf"\{{({'|'.join((*PROMPT_PLACEHOLDERS, 'model', *_SETTINGS))})\}}")


def placeholders_in(words: list[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def model_for_script(options: EngineOptions) -> str:
    if not (model := options.served_name or options.model):
        raise GencheckError("The script needs a model to load; give --model.")
    return model


def filled(word: str, values: dict[str, str]) -> str:
    """In one pass, so that braces inside a prompt stay as they are."""
    return _PLACEHOLDER.sub(lambda found: values[found[1]], word)


class Command(ScriptEngine):
    def __init__(self, command: str, options: EngineOptions) -> None:
        super().__init__("cmd", command, options)
        self._used = placeholders_in(self.words)
        takes_many = "prompts" in self._used
        if takes_many and (len(self._used & {*PROMPT_PLACEHOLDERS}) > 1 or self._is_inside_a_word("{prompts}")):
            raise GencheckError("{prompts} stands for several arguments; write it alone, and as the only prompt.")
        self._model = model_for_script(options) if "model" in self._used else ""
        self.takes_prompt_as_argument = takes_many or "prompt" in self._used
        self._prints_plain_text: bool | None = None
        self._echo_votes = 0
        self.info = EngineInfo(
            kind="cmd",
            name="the command",
            target=self.target,
            offers={"native": ["prompt", *(name for name in _SETTINGS if name in self._used)]},
            remedies={"eos-ignored": "Make the script stop on {token} (id {token_id}); the end ids are {end_ids}."},
            gives_finish_reason=False,
            takes_mixed_settings=False,
            takes_concurrent_requests=takes_many,
            slow_to_launch=True,
            largest_batch=None if takes_many else 1,
        )

    def _is_inside_a_word(self, placeholder: str) -> bool:
        return any(placeholder in word and word != placeholder for word in self.words)

    def _values(self, request: Request) -> dict[str, str]:
        values = _WHEN_NOT_GIVEN | request.settings.given()
        return {name: str(values[name]).lower() for name in _WHEN_NOT_GIVEN if name in self._used}

    def batch_key(self, request: Request) -> Hashable:
        return tuple(self._values(request).values())

    def answer(self, batch: list[Request], max_tokens: int) -> list[Reply]:
        prompts = [request.prompt or "" for request in batch]
        with tempfile.TemporaryDirectory(prefix="gencheck-") as folder:
            file = Path(folder) / "prompt.txt"
            if "prompt_file" in self._used:
                file.write_bytes(prompts[0].encode())
            values = self._values(batch[0]) | {"max_tokens": str(max_tokens), "model": self._model}
            values |= {"prompt": prompts[0], "prompt_file": str(file)}
            words = [new for word in self.words for new in (prompts if word == "{prompts}" else [filled(word, values)])]
            printed = self.launch(words, len(batch), "" if self._used & {*PROMPT_PLACEHOLDERS} else prompts[0])
        replies = self._read(printed, len(batch))
        for prompt, reply in zip(prompts, replies, strict=True):
            reply.text = self._without_echo(prompt, reply.text)
            self.info.gives_finish_reason |= reply.finish_reason is not None
        return replies

    def _read(self, printed: str, count: int) -> list[Reply]:
        replies = [] if self._prints_plain_text else _records(printed)
        if "prompts" not in self._used and self._prints_plain_text is None:
            # From then on, a reply that happens to be JSON or CSV is not taken for the script's own format.
            self._prints_plain_text = not replies
        if count == 1:
            return replies[:1] or [Reply(text=printed.removesuffix("\n"))]
        if len(replies) != count:
            raise EngineLost(
                f"{self.target} printed {len(replies)} records for {count} prompts; "
                'make it print one line such as {"text": "…"} for each, or use {prompt}.'
            )
        return replies

    def _without_echo(self, prompt: str, text: str) -> str:
        """A script that does not echo may still give a reply that begins like its prompt."""
        length = echo_length(prompt, text)
        self._echo_votes += 1 if length else -1
        return text[length:] if self._echo_votes > 0 else text


def _records(printed: str) -> list[Reply]:
    try:
        saved = read_printed(printed, "the output")
        return [] if saved.format == "plain text" else [exchange.reply for exchange in exchanges_in(saved)]
    except GencheckError:
        return []
