"""The output of lm-eval, MT-Bench, Arena-Hard's first release, BFCL and vLLM's benchmark."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from gencheck.readers.base import Fields, Unreadable
from gencheck.readers.exports.base import NOT_RECORDED, Export, Record, parsed
from gencheck.readers.parts import is_list_of


def _by_name(numbered: Record) -> list[Any]:
    return [numbered[name] for name in sorted(numbered, key=lambda name: (len(name), name))]


def _lm_eval(record: Record) -> Iterator[Any]:
    """`filtered_resps` holds what a filter left of the reply."""
    arguments = record.get("arguments") or []
    asked = list(map(_by_name, _by_name(arguments))) if isinstance(arguments, dict) else arguments
    asked = asked if is_list_of(list, asked) else [asked]
    for replies, (prompt, settings, *_) in zip(record["resps"], ([*each, None, None] for each in asked), strict=False):
        if not is_list_of(str, replies) or isinstance(settings, str):
            yield Unreadable("it holds log-likelihoods and no generated text; use a generate_until task")
            return
        prompt = prompt[0] if prompt and is_list_of(str, prompt) else prompt
        prompt = chat if is_list_of(dict, chat := parsed(prompt)) else prompt
        yield {"id": record.get("doc_id"), "prompt": prompt, "settings": settings or {}, "completions": replies}
    yield from ({"id": record.get("doc_id"), "completions": replies} for replies in record["resps"][len(asked) :])


def _turns(record: Record) -> Iterator[Any]:
    turns = (turn for choice in record["choices"] for turn in choice["turns"])
    for number, turn in enumerate(turns, 1):
        text = turn["content"] if isinstance(turn, dict) else turn
        label = f"{record.get('question_id', '')}#{number}".removesuffix("#1")
        yield NOT_RECORDED if text in ("$ERROR$", "ERROR") else {"id": label, "completion": text}


def _is_bfcl(record: Record) -> bool:
    is_its_id = isinstance(record.get("id"), str) and re.search(r"_[\d-]+$", record["id"])
    has_counts = record.keys() & {"latency", "output_token_count", "traceback"}
    return bool(is_its_id) and bool(has_counts or record.keys() == {"id", "result"})


def _steps(result: Any) -> Iterator[Any]:
    """A multi-turn result is a list of turns, each a list of steps. An empty step ends its turn."""
    if isinstance(result, list) and result and not is_list_of(dict, result):
        yield from (step for item in result if item != [] for step in _steps(item))
    else:
        yield result


def _bfcl(record: Record) -> Iterator[Any]:
    for number, step in enumerate(_steps(record["result"]), 1):
        reasoning = record.get("reasoning_content") if step is record["result"] else None
        label = {"id": f"{record['id']}#{number}".removesuffix("#1"), "reasoning": reasoning}
        if isinstance(step, str) and step.startswith("Error during inference"):
            yield label | {"error": step}
        elif is_list_of(dict, step) or isinstance(step, dict):
            entries = [step] if isinstance(step, dict) else step
            pairs = (pair for entry in entries for pair in entry.items())
            calls = [{"name": name, "arguments": arguments} for name, arguments in pairs]
            yield label | {"tool_calls": entries if all("arguments" in entry for entry in entries) else calls}
        else:
            yield NOT_RECORDED if step == [] else label | {"completion": step}


def _benchmark(record: Record) -> Iterator[Any]:
    if "generated_texts" not in record:
        yield Unreadable("it holds no generated_texts; run the benchmark with --save-detailed")
    for text, error in zip_longest(record.get("generated_texts", ()), record.get("errors") or ()):
        yield {"completion": text, "error": error and error.strip().splitlines()[-1]}


def _branches(record: Record) -> Iterator[Any]:
    """A chat that is saved as a tree, with a branch for each reply that was written again."""
    nodes = record["mapping"]

    def turns_up_to(name: str | None) -> list[Record]:
        message = (node := nodes[name]).get("message") or {}
        text = "\n".join(map(str, (message.get("content") or {}).get("parts") or ()))
        turn = [{"role": message["author"]["role"], "content": text}] if text else []
        return (turns_up_to(node["parent"]) if node.get("parent") else []) + turn

    for name, message in ((name, node.get("message") or {}) for name, node in nodes.items()):
        if (message.get("author") or {}).get("role") == "assistant":
            *earlier, last = turns_up_to(name)
            yield (
                {"id": name, "messages": earlier, "completion": last["content"]}
                if last["role"] == "assistant"
                else NOT_RECORDED
            )


def _has_turns(record: Record) -> bool:
    return is_list_of(dict, record["choices"]) and "turns" in record["choices"][0]


LM_EVAL = Export(["resps"], bool, _lm_eval, Fields("resps", "arguments"))
CHAT_TREE = Export(["current_node"], lambda record: "mapping" in record, _branches, Fields("mapping", "its parents"))
MT_BENCH = Export(["choices"], _has_turns, _turns, Fields("choices.turns"))
# A model without a tool parser is asked to write its calls as text.
BFCL = Export(["result"], _is_bfcl, _bfcl, Fields("result"), {"calls_may_be_text": True})
VLLM_BENCHMARK = Export(["generated_texts", "request_throughput"], bool, _benchmark, Fields("generated_texts"))
