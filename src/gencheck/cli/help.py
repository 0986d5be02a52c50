"""The layout of --help: commands and options in sections, and an example for each command."""

import click

_COMMANDS = {
    "Check an engine": ("run", "audit", "watch", "demo"),
    "Narrow a fault down": ("matrix", "bisect", "lint", "generate", "serve"),
    "Without the model's weights, and in CI": ("miniature", "conform", "record", "add"),
    "Read the results": ("report", "explain", "check-device"),
}
_OPTIONS = {
    "What to judge by": "model weights precision baseline no_reference reference against",
    "What to ask": "depth only seed concurrency max_time time_budget",
    "Your own prompts": "prompt prompts prompt_file image fetch_images raw repeat temperature top_k top_p min_p "
    "repetition_penalty max_tokens stop",
    "Fields of a saved record": "reply_field prompt_field logprobs_field replica_field",
    "Reaching the engine": "served_name header launch launch_log python engine_options timeout",
    "The reference": "device dtype max_memory trust_remote_code ray ray_workers",
    "Reports": "verbose accept strict html markdown junit out redact collect_only git_bisect",
}
_EXAMPLES = {
    "run": "http://127.0.0.1:8000 --model HuggingFaceTB/SmolLM3-3B",
    "audit": "replies.jsonl --model HuggingFaceTB/SmolLM3-3B",
    "watch": "--upstream http://127.0.0.1:8000 --model HuggingFaceTB/SmolLM3-3B",
    "demo": "--html demo.html",
    "matrix": "flags.toml",
    "bisect": "--versions 1,2,3 --launch 'builds/{version}/serve --port {port}' --no-reference",
    "lint": "model.gguf --model HuggingFaceTB/SmolLM3-3B",
    "generate": "'Why is the sea salty?' --model HuggingFaceTB/SmolLM2-135M-Instruct",
    "serve": "HuggingFaceTB/SmolLM2-135M-Instruct --fault rope-base",
    "miniature": "HuggingFaceTB/SmolLM3-3B --out mini",
    "conform": "--launch 'vllm serve {model} --host 127.0.0.1 --port {port}' llama qwen3",
    "record": "--from http://127.0.0.1:8000 --out baseline.json",
    "add": "run.json --baseline baseline.json",
    "report": "run.json --markdown bug.md",
    "explain": "rope-base",
    "check-device": "--device cuda",
}
_FEWEST_TO_GROUP, _LONGEST_SUMMARY = 12, 200


class Command(click.Command):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        records = {each.name: record for each in self.get_params(context) if (record := each.get_help_record(context))}
        groups = _OPTIONS.items() if len(records) >= _FEWEST_TO_GROUP else ()
        sections = {title: [records.pop(n) for n in names.split() if n in records] for title, names in groups}
        with formatter.section("Example"):
            formatter.write(f"  gencheck {self.name} {_EXAMPLES[str(self.name)]}\n")
        for title, rows in {"Options": list(records.values()), **sections}.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class Group(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return [name for names in _COMMANDS.values() for name in names]

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name, self.commands[name].get_short_help_str(_LONGEST_SUMMARY)) for name in names])
