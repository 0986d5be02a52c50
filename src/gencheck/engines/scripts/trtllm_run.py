"""`trtllm-run:` runs TensorRT-LLM's examples/run.py."""

import contextlib
from pathlib import Path
from typing import Any, ClassVar

from gencheck.engines.base import EngineOptions
from gencheck.engines.scripts.example_script import ExampleScript
from gencheck.readers.trtllm_run import TRTLLM_PRINTOUT
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import read_json
from gencheck.records.request import PENALTIES, Request, Settings

_DEFAULT_INPUT_CUT = 923
_LARGEST_TOP_K = 1024
_SPECIAL_TOKENS_ADDED = 8


class TrtllmRun(ExampleScript):
    reader = TRTLLM_PRINTOUT
    prompt_flag = "--input_text"
    limit_flag = "--max_output_len"
    setting_flags: ClassVar[dict[str, str]] = {
        **{name: f"--{name}" for name in ("temperature", "top_k", "top_p", "min_p", *PENALTIES)},
        "seed": "--random_seed",
        "stop": "--stop_words",
        "stop_token_ids": "--end_id",
    }
    clashing_flags = ("--input_file", "--input_tokens", "--output_csv", "--output_npy", "--streaming")

    def __init__(self, command: str, options: EngineOptions) -> None:
        super().__init__(command, options)
        if (model := options.served_name or options.model) and not self.has("--vocab_file"):
            self.words += self.unless_given("--tokenizer_dir", model)
        self._own_stop_words = self._take_stop_words()
        limits = _build_limits(self.value("--engine_dir"))
        self.info.largest_batch = self.info.largest_batch or limits.get("max_batch_size")
        self.info.takes_concurrent_requests = self.info.largest_batch != 1
        self.info.context_limit = limits.get("max_seq_len")

    def _take_stop_words(self) -> list[str]:
        """The script wants one list for each prompt, so the command's own list has to be repeated."""
        found: list[str] = []
        while "--stop_words" in self.words:
            start = end = self.words.index("--stop_words")
            while end + 1 < len(self.words) and not self.words[end + 1].startswith("--"):
                end += 1
            found = found or self.words[start + 1 : end + 1]
            del self.words[start : end + 1]
        return found

    def _stop_words(self, request: Request) -> list[str]:
        return (request.settings.stop or self._own_stop_words) if self.knows("--stop_words") else []

    def sampler_flags(self, settings: Settings) -> list[str]:
        values: dict[str, Any] = {name: getattr(settings, name) for name in PENALTIES}
        values["stop_token_ids"] = next(iter(settings.stop_token_ids or ()), None)
        if settings.greedy:
            values["top_k"] = 1
        else:
            values |= {name: getattr(settings, name) for name in ("temperature", "top_p", "min_p", "seed")}
            values["top_k"] = None if settings.top_k is None else min(max(settings.top_k, 0), _LARGEST_TOP_K)
            if settings.temperature:  # The script's own top-k of 1 and top-p of 0 mean greedy at any temperature.
                opened = {"top_k": 0, "top_p": 1.0}
                values |= {name: opened[name] for name in opened if values[name] is None and not self.has(f"--{name}")}
        return [word for name, value in values.items() for word in self.flag(self.setting_flags[name], value)]

    def command_for(self, batch: list[Request]) -> list[str]:
        words = [*self.words, *self.unless_given("--no_prompt_template")]
        # No prompt has more tokens than bytes.
        longest = max(len((request.prompt or "").encode()) for request in batch) + _SPECIAL_TOKENS_ADDED
        if longest > _DEFAULT_INPUT_CUT:
            words += self.unless_given("--max_input_length", longest)
        if stop_words := self._stop_words(batch[0]):
            words += ["--stop_words", *stop_words] * len(batch)
        return words

    def reply_of(self, request: Request, exchange: Exchange) -> Reply:
        """The script prints the stop word that ended a reply."""
        text = exchange.reply.text
        word = next((word for word in self._stop_words(request) if text.endswith(word)), "")
        return Reply(text=text.removesuffix(word))


def _build_limits(engine_dir: str | None) -> dict[str, int]:
    """What the engine was built for, if its folder is on this machine. A larger batch would be refused."""
    with contextlib.suppress(GencheckError, AttributeError):
        config = read_json(Path(engine_dir) / "config.json") if engine_dir else {}
        built = config.get("build_config") or config.get("builder_config") or {}
        return {name: value for name, value in built.items() if isinstance(value, int) and value > 0}
    return {}
