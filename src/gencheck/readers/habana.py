"""What optimum-habana's run_generation.py prints among its log lines, and its results.json."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from gencheck.readers.base import BadLine, Fields, Reader, Unreadable, as_printed, whole_text
from gencheck.readers.echo import echoed_exchange
from gencheck.readers.json_document import parse_json
from gencheck.readers.literals import parse_literal
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange

_TRY_FLAGS = (
    "Run run_generation.py without --trim_logits, then without --reuse_cache and --use_hpu_graphs; "
    "gencheck matrix finds the smallest bad set."
)
ENGINE = EngineInfo(
    kind="habana",
    name="optimum-habana's run_generation.py",
    gives_finish_reason=False,
    remedies={
        "eos-ignored": "Pass --no-ignore_eos to run_generation.py, which by default runs past the end token. If it "
        "still passes {token}, set eos_token_id to {end_ids} in the model's generation_config.json.",
        "run-on": "Pass --no-ignore_eos to run_generation.py, which by default runs past the end token.",
        "prompt-truncated": "Raise --max_input_tokens, or leave it out.",
        "temperature": "Set temperature in the model's generation_config.json; the script ignores --temperature.",
        "top-p": "Set top_p in the model's generation_config.json; the script ignores --top_p.",
        "repetition-penalty": "Set repetition_penalty to 1.0 in the model's generation_config.json.",
        **dict.fromkeys(("wrong-position", "constant-token", "unexplained"), _TRY_FLAGS),
    },
)

# A launcher or a CI log may put a rank or a time in front of each line.
_LABELLED = re.compile(r"""(?<![^\s:\]])(input|output) (\d+)(?:\.(\d+))?: (?=\(['"])""")
_BARE = re.compile(r"(input|output) (\d+)(): ")
_DATASET = re.compile(r"""(?<![^\s:\]])(Input|Output)()(): (?=\[['"])""")
_PRINTOUT = re.compile(r"""output \d+(?:\.\d+)?: \(['"]|Input/outputs:\s*\n(?:-+\n)?input 1: |Batch n°\d+\nInput: \[""")
_TAKES = Fields("output", "input")
_RULE = re.compile(r"-{20,}\s*")


def _exchange(label: str, prompt: str | None, text: str) -> Exchange:
    return echoed_exchange(label, prompt, text, eos_may_be_ignored=True)


def _texts(value: Any) -> list[str]:
    """Each text is wrapped in a tuple of one, which JSON turns into a list."""
    items = [item[0] if isinstance(item, list) and item else item for item in value] if isinstance(value, list) else []
    if not items or not all(isinstance(item, str) for item in items):
        raise Unreadable("it holds no list of texts")
    return items


def _labelled_texts(lines: Iterable[str]) -> Iterator[tuple[re.Match[str], list[str] | BadLine]]:
    bare: list[str] = []
    opened = None
    for number, line in enumerate(chain(map(as_printed, lines), ["-" * 20]), 1):
        label = _LABELLED.search(line) or _DATASET.search(line)
        # The first releases print the texts raw, with a rule under each pair.
        if opened and (label or _RULE.fullmatch(line) or line.startswith(f"output {opened[2]}: ")):
            yield opened, [whole_text(bare).removesuffix("\n")]
            opened = None
        if label:
            try:
                yield label, _texts(parse_literal(line[label.end() :]))
            except Unreadable as problem:
                yield label, BadLine(number, str(problem))
        elif opened:
            bare.append(line)
        elif opened := _BARE.match(line):
            bare = [line[opened.end() :]]


def _read_printout(lines: Iterable[str]) -> Iterator[Exchange | BadLine]:
    prompts: list[str] = []
    place = ""
    for label, texts in _labelled_texts(lines):
        if label[1].lower() == "input":
            prompts, place = [] if isinstance(texts, BadLine) else texts, label[2]
        if isinstance(texts, BadLine):
            yield texts
        elif label[1] == "Output":
            yield from _paired(prompts, texts)
        elif label[1] == "output":
            # Up to v1.14 the label is the sequence's number alone.
            of_prompt, sequence = (label[2], label[3]) if label[3] else (place, label[2])
            prompt = prompts[0] if prompts and of_prompt == place else None
            yield _exchange(f"{of_prompt}.{sequence}" if of_prompt else "", prompt, texts[0])


def _paired(prompts: list[str], texts: list[str]) -> Iterator[Exchange]:
    """Each prompt's sequences follow one another."""
    each = len(texts) // len(prompts) if prompts and len(texts) % len(prompts) == 0 else 0
    return (_exchange("", prompts[place // each] if each else None, text) for place, text in enumerate(texts))


def _is_results(head: str) -> bool:
    return head.lstrip().startswith("{") and all(
        re.search(field, head) for field in (r'"throughput"\s*:', r'"output"\s*:\s*\[')
    )


def _read_results(lines: Iterable[str]) -> Iterator[Exchange]:
    results = parse_json(lines)
    return _paired(_texts(results["input"]) if results.get("input") else [], _texts(results.get("output")))


HABANA_PRINTOUT = Reader(
    "run_generation.py printout", lambda head: bool(_PRINTOUT.search(head)), _read_printout, ENGINE, takes=_TAKES
)
HABANA_RESULTS = Reader("run_generation.py results", _is_results, _read_results, ENGINE, takes=_TAKES)
