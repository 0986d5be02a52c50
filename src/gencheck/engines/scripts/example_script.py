"""What the ready forms share: an argparse script whose flags gencheck adds to the user's own command."""

import contextlib
import io
import re
from abc import abstractmethod
from collections.abc import Hashable
from typing import ClassVar

from gencheck.engines.base import EngineOptions
from gencheck.engines.scripts.command import filled, model_for_script, placeholders_in
from gencheck.engines.scripts.script import ScriptEngine
from gencheck.readers.base import Reader, Unreadable
from gencheck.records.errors import EngineLost, GencheckError
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request, Settings


class ExampleScript(ScriptEngine):
    reader: ClassVar[Reader]
    prompt_flag: ClassVar[str]
    limit_flag: ClassVar[str]
    setting_flags: ClassVar[dict[str, str]]
    """For each setting on offer, the flag without which it is not."""
    clashing_flags: ClassVar[tuple[str, ...]]
    """Flags with which the script takes its prompts from elsewhere, or prints no replies."""

    def __init__(self, command: str, options: EngineOptions) -> None:
        assert self.reader.engine
        super().__init__(self.reader.engine.kind, command, options)
        if others := placeholders_in(self.words) - {"model"}:
            raise GencheckError(f"gencheck adds this script's flags itself; take out {{{min(others)}}} with its flag.")
        if placeholders_in(self.words):
            self.words = [filled(word, {"model": model_for_script(options)}) for word in self.words]
        if clash := next(filter(self.has, self.clashing_flags), None):
            raise GencheckError(f"With {clash} the script cannot answer gencheck's prompts; take that flag out.")
        self.default_max_tokens = self.number(self.limit_flag) or self.default_max_tokens
        self._usage = self._ask_for_usage()
        takes_many = not self._usage or bool(re.search(rf"{self.prompt_flag} (?:\w+ )?\[\w", self._usage))
        offered = [name for name, flag in self.setting_flags.items() if self.knows(flag)]
        self.info = self.reader.engine.model_copy(
            deep=True,
            update={
                "target": self.target,
                "offers": {"native": ["prompt", "max_tokens", *offered]},
                "takes_mixed_settings": False,
                "takes_concurrent_requests": takes_many,
                "largest_batch": None if takes_many else 1,
                "slow_to_launch": True,
            },
        )

    @abstractmethod
    def sampler_flags(self, settings: Settings) -> list[str]: ...

    @abstractmethod
    def command_for(self, batch: list[Request]) -> list[str]:
        """The user's command, with every flag but those for the prompts, the token limit and the sampler."""

    def reply_of(self, request: Request, exchange: Exchange) -> Reply:
        return exchange.reply

    def _ask_for_usage(self) -> str:
        """Releases differ in their flags, and --help answers before a model is loaded. Empty if it does not tell."""
        with contextlib.suppress(OSError):
            usage = " ".join(self.run([*self.words, "--help"], self.options.timeout).text.split())
            if f"{self.prompt_flag} " in usage:
                return usage
        return ""

    def knows(self, flag: str) -> bool:
        return not self._usage or bool(re.search(rf"{flag}\b", self._usage))

    def has(self, flag: str) -> bool:
        return any(word.partition("=")[0] == flag for word in self.words)

    def value(self, flag: str) -> str | None:
        """As in argparse, the last one counts."""
        pairs = zip(self.words, [*self.words[1:], ""], strict=True)
        values = [word.partition("=")[2] or after for word, after in pairs if word.partition("=")[0] == flag]
        return values[-1] if values else None

    def number(self, flag: str) -> int | None:
        value = self.value(flag) or ""
        return int(value) if value.isdecimal() else None

    def flag(self, flag: str, value: object) -> list[str]:
        return [flag, str(value)] if value is not None and self.knows(flag) else []

    def unless_given(self, flag: str, *values: object) -> list[str]:
        return [flag, *map(str, values)] if self.knows(flag) and not self.has(flag) else []

    def batch_key(self, request: Request) -> Hashable:
        settings = request.settings
        return _looks_like_a_flag(request), settings.greedy, tuple(settings.stop or ()), *self.sampler_flags(settings)

    def answer(self, batch: list[Request], max_tokens: int) -> list[Reply]:
        # argparse takes a prompt that starts with a dash only as --flag=prompt, which leaves no room for a second.
        if _looks_like_a_flag(batch[0]) and len(batch) > 1:
            return [self.answer([request], max_tokens)[0] for request in batch]
        prompts = [request.prompt or "" for request in batch]
        words = [*self.command_for(batch), *self.sampler_flags(batch[0].settings), self.limit_flag, str(max_tokens)]
        words += [f"{self.prompt_flag}={prompts[0]}"] if _looks_like_a_flag(batch[0]) else [self.prompt_flag, *prompts]
        exchanges = self._first_for_each_prompt(self.launch(words, len(batch)))
        if len(exchanges) < len(batch):
            raise EngineLost(
                f"{self.target} printed {len(exchanges)} replies for {len(batch)} prompts; "
                f"check that it is {self.info.name}, or use cmd: with {{prompt}}."
            )
        return [self.reply_of(request, exchange) for request, exchange in zip(batch, exchanges, strict=False)]

    def _first_for_each_prompt(self, printed: str) -> list[Exchange]:
        """A label starts with the prompt's number. Further sequences, beams and ranks repeat that number."""
        first: dict[int, Exchange] = {}
        with contextlib.suppress(Unreadable):
            for item in self.reader.read(io.StringIO(printed)):
                if isinstance(item, Exchange):
                    first.setdefault(int(item.id.partition(".")[0] or 0), item)
        return [first[number] for number in sorted(first)]


def _looks_like_a_flag(request: Request) -> bool:
    return (request.prompt or "").startswith("-")
