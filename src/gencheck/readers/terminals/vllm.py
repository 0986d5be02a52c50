"""What the offline examples of vLLM, SGLang and TensorRT-LLM print, and what vLLM's server logs."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from gencheck.readers.base import CUT_OFF, BadLine, Fields, Item, Reader, Unreadable
from gencheck.readers.literals import parse_literal
from gencheck.readers.terminals.chat import is_around_a_reply, shown_lines
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request

_LABEL = re.compile(
    r"(?:^(?:\[\d+\] |\([\w ]+ pid=\d+\) |\[rank\d+\]: ?)?|(?<=[,'\"] ))"
    r"(?:(?P<prompt>(?:Input p|P)rompt)|Generated(?: [tT]ext)?|Output): +",
    re.M,
)
_STRING = re.compile(r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+\"""")
_SIGN = re.compile(
    r"""(?:^|['"], )Generated [tT]ext: +['"]|"""
    r"""^Prompt: +['"].*['"](?:, |\s+(?=Output:  |Gen))(?:Output|Generated): +['"]|"""
    r"^Prompt: .*\nGenerated text: ",
    re.M,
)
_LOGGED = re.compile(r"""Generated response (?P<id>[\w-]+)(?P<how> \([\w ]+\))?: output: (?P<text>['"].*)""")
_MOST_OPEN_STREAMS = 4096
_RULE = re.compile(r"[-=]{20,}\s*$|Generated Outputs:|```")


def _quoted(line: str) -> str:
    """As Python's repr prints it, perhaps cut off."""
    whole = _STRING.match(line)
    return str(parse_literal(whole[0] if whole else re.sub(r"\\[ux]?\w{0,3}$", "", line) + line[0]))


def _text(source: str) -> str:
    """In quotes, or as it is, up to a rule or a log line."""
    first = source.partition("\n")[0]
    if first[:1] in ("'", '"'):
        whole = _STRING.match(first)
        if not whole or not first[whole.end() :].strip(" ,").partition(":")[0].count(" ") > 2:
            with contextlib.suppress(Unreadable):
                return _quoted(first)
    lines = source.split("\n")
    end = next((n for n, line in enumerate(lines) if n and (_RULE.match(line) or is_around_a_reply(line))), None)
    return "\n".join(lines[:end]).removesuffix("\n")


def _labels(text: str) -> Iterator[re.Match[str]]:
    place = 0
    while label := _LABEL.search(text, place):
        yield label
        place = quoted.end() if (quoted := _STRING.match(text, label.end())) else label.end()


def _read(lines: Iterable[str]) -> Iterator[Item]:
    text, prompt = "\n".join(shown_lines(lines)), None
    labels = list(_labels(text))
    opening = text[: labels[0].start()].strip() if labels else ""
    # A paste may start inside a reply.
    begun = re.match(r"(?![$>#%] |.*[=(]['\"]).+['\"]$", opening.partition("\n")[0])
    if begun and labels[0]["prompt"] and not is_around_a_reply(opening):
        yield Exchange(id="", request=Request(), reply=Reply(text=_text(begun[0][-1] + begun[0])))
    for label, end in zip(labels, [*(each.start() for each in labels[1:]), len(text)], strict=False):
        source = text[label.end() : end]
        if label["prompt"]:
            prompt = _text(source)
        elif source.strip() in ("", "'", '"') and end == len(text):
            yield BadLine(text.count("\n", 0, label.start()) + 1, CUT_OFF)
        elif "{generated_text" not in source[:40]:  # The script's own print line.
            yield Exchange(id="", request=Request(prompt=prompt or None), reply=Reply(text=_text(source)))


def _read_log(lines: Iterable[str]) -> Iterator[Exchange]:
    """With --enable-log-outputs. A stream is logged piece by piece, and then whole."""
    begun: dict[str, Exchange] = {}
    for logged in filter(None, map(_LOGGED.search, lines)):
        is_a_piece, earlier = logged["how"] == " (streaming delta)", begun.pop(logged["id"], None)
        text = (earlier.reply.text if earlier and is_a_piece else "") + _quoted(logged["text"])
        ending = re.search(r"finish_reason: (stop|length)\s*$", logged["text"])
        reply = Reply(text=text, finish_reason=ending and ending[1])
        begun[logged["id"]] = Exchange(id=logged["id"], request=Request(), reply=reply)
        if not is_a_piece or len(begun) > _MOST_OPEN_STREAMS:
            yield begun.pop(next(iter(begun)) if is_a_piece else logged["id"])
    yield from begun.values()


VLLM_LOG = Reader("vLLM log", lambda head: bool(_LOGGED.search(head)), _read_log, takes=Fields("output"))
VLLM_PRINTOUT = Reader(
    "vLLM printout",
    lambda head: bool(_SIGN.search(head.replace("\xa0", " "))),
    _read,
    takes=Fields("Generated text or Output", "Prompt"),
)
