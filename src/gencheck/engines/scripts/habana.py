"""`habana:` runs optimum-habana's examples/text-generation/run_generation.py."""

from typing import ClassVar

from gencheck.engines.base import EngineOptions
from gencheck.engines.scripts.command import model_for_script
from gencheck.engines.scripts.example_script import ExampleScript
from gencheck.readers.habana import HABANA_PRINTOUT
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request, Settings


class Habana(ExampleScript):
    reader = HABANA_PRINTOUT
    prompt_flag = "--prompt"
    limit_flag = "--max_new_tokens"
    # The script parses --temperature and --top_p but never uses them.
    setting_flags: ClassVar[dict[str, str]] = {"top_k": "--top_k", "seed": "--seed", "ignore_eos": "--no-ignore_eos"}
    clashing_flags = ("--dataset_name", "--use_chat_template", "--book_source")
    default_max_tokens = 100

    def __init__(self, command: str, options: EngineOptions) -> None:
        super().__init__(command, options)
        if not self.has("--model_name_or_path"):
            self.words += ["--model_name_or_path", model_for_script(options)]
        self.info.served_name = self.value("--model_name_or_path")

    def sampler_flags(self, settings: Settings) -> list[str]:
        flags = []
        if self.knows("--no-ignore_eos") and (settings.ignore_eos is not None or not self.has("--ignore_eos")):
            flags.append("--ignore_eos" if settings.ignore_eos else "--no-ignore_eos")
        if not settings.greedy and (settings.temperature or self.has("--do_sample")):
            top_k = None if settings.top_k is None else max(settings.top_k, 0)
            flags += ["--do_sample", *self.flag("--top_k", top_k), *self.flag("--seed", settings.seed)]
        return flags

    def command_for(self, batch: list[Request]) -> list[str]:
        # The script cuts or repeats its prompts to fit the batch size.
        size = max(len(batch), self.number("--batch_size") or 1)
        # One warm-up stays, so that the text comes from a replayed graph, as it does by default.
        once = [*self.unless_given("--warmup", 1), *self.unless_given("--n_iterations", 1)]
        return [*(word for word in self.words if word != "--do_sample"), *once, "--batch_size", str(size)]

    def reply_of(self, request: Request, exchange: Exchange) -> Reply:
        if exchange.notes.get("echoes_prompt"):
            problem = "the script's output does not start with the whole prompt, which --max_input_tokens may have cut"
            return Reply(error=problem, refused=True)
        return exchange.reply
