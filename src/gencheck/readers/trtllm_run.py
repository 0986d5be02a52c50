"""What TensorRT-LLM's examples/run.py prints among its log lines. Its texts are quoted but not escaped."""

import re
from collections.abc import Iterable, Iterator

from gencheck.readers.base import MAX_RECORD_CHARS, TOO_LONG, Fields, Reader, Unreadable, as_printed
from gencheck.readers.echo import without_bos
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request

ENGINE = EngineInfo(
    kind="trtllm-run",
    name="TensorRT-LLM's run.py",
    gives_finish_reason=False,
    stops_on_text=False,
    remedies={
        "eos-ignored": "Pass --end_id {token_id} to run.py, so that it stops on {token}. A run.py without that flag "
        "has the id in its source, as EOS_TOKEN.",
        "eos-padding": "Generation did stop, but this run.py prints its whole output buffer; use a newer run.py, "
        "or cut the output at its sequence length.",
        "prompt-truncated": "Raise --max_input_length; run.py keeps only the last 923 tokens by default.",
        "chat-template": "Pass --no_prompt_template to run.py, and apply the model's own template to the prompt.",
        "bos": "Pass --no_add_special_tokens to run.py if the prompt already starts with the BOS token, "
        "and leave that flag out if it does not.",
        "temperature": "Pass --top_k 0 --top_p 1.0 with --temperature; run.py's default of --top_k 1 is greedy.",
        "repetition-penalty": "Pass --repetition_penalty 1.0 to run.py.",
        "attention-window": "Leave out --max_attention_window_size and --sink_token_length.",
    },
)

# A launcher or a CI log may put a rank or a time in front of each line.
_LABEL = re.compile(r'(Input|Output) \[Text (\d+)(?: Seq (\d+))?(?: Beam (\d+))?\]: "')
_OLD_LABEL = re.compile(r'^(Input|Output)()()(): "', re.M)
_LOG = re.compile(r"(?:\[[\d/: -]+\] )?\[(?:TensorRT-LLM|TRT-LLM|TRT)\]")
_OLD_SIGNS = re.compile(r"TensorRT|\[TRT|run\.py|</s>|<s>")


def _recognises(head: str) -> bool:
    if any(label[1] == "Output" for label in _LABEL.finditer(head)):
        return True
    # A reply about a coding exercise has lines like the old labels too.
    labels = list(_OLD_LABEL.finditer(head))
    if not any(label[1] == "Output" for label in labels):
        return False
    stands_alone = head.lstrip().startswith('Input: "') and len(labels) == 2
    return stands_alone or bool(_OLD_SIGNS.search(head))


def _blocks(lines: Iterable[str]) -> Iterator[tuple[re.Match[str], str]]:
    """A text ends at the last quote that ends a line before the next label or log line."""
    opened: re.Match[str] | None = None
    body: list[str] = []
    size = closed_at = 0
    is_new = False
    for line in map(as_printed, lines):
        label = _LABEL.search(line)
        is_new = is_new or bool(label)
        if not is_new and (not opened or closed_at):
            label = _OLD_LABEL.match(line)
        if opened and (label or (closed_at and (_LOG.match(line) or size > MAX_RECORD_CHARS))):
            yield opened, _unquoted(body, closed_at)
            opened = None
        if label:
            opened, body, size, closed_at, line = label, [], 0, 0, line[label.end() :]
        if opened and not _LOG.match(line):
            body.append(line if label else line.removeprefix(_margin(opened)))
            closed_at = len(body) if line.rstrip().endswith('"') else closed_at
            if (size := size + len(line)) > MAX_RECORD_CHARS and not closed_at:
                raise Unreadable(TOO_LONG)
    if opened:
        yield opened, _unquoted(body, closed_at)


def _margin(label: re.Match[str]) -> str:
    return label.string[: label.start()]


def _unquoted(body: list[str], closed_at: int) -> str:
    """A paste that was cut off has no closing quote."""
    return "".join(body[:closed_at]).rstrip()[:-1] if closed_at else "".join(body).removesuffix("\n")


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    prompt, place = None, None
    for label, text in _blocks(lines):
        if label[1] == "Input":
            prompt, place = without_bos(text), label[2]
        else:
            request = Request(prompt=prompt if place == label[2] else None)
            yield Exchange(id=".".join(filter(None, label.groups()[1:])), request=request, reply=Reply(text=text))


TRTLLM_PRINTOUT = Reader("run.py printout", _recognises, _read, ENGINE, takes=Fields("Output", "Input"))
