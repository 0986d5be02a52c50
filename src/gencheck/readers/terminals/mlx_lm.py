"""mlx-lm's `generate`, which prints each reply between two rules, and its `chat`."""

import re
from collections.abc import Iterable, Iterator

from gencheck.readers.base import Fields, Reader
from gencheck.readers.terminals.chat import Turn, exchanges_of, is_around_a_reply, shown_lines
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request

_RULE = "=========="
_COMMAND = re.compile(r"\bmlx_v?lm[. ](?:generate|chat)\b")
_ARGUMENT = re.compile(r"""\s(?:-p|--prompt)[ =]+(?:"([^"]*)"|'([^']*)'|(\S+))""")
_SPEED = re.compile(r"^(?:Prompt|Generation): .*tokens-per-sec|^No text generated for this prompt", re.M)
# Older releases print the prompt in its template, and the reply after it.
_ECHOED = re.compile(
    r"\A(?:(?:Files|Image): .*?\n+)?"
    r"Prompt: (.*?(?:\[/INST\]|(?:assistant|model|Assistant)(?:<[^<>\s]+>|[|｜]>|:)?)\n+|[^\n]*\n)",
    re.S,
)
_OTHER_SIGN = re.compile(r"\[INFO\] Starting chat|^={10}\n(?:Prompt|Files): ", re.M)
_CHAT_HEADER = re.compile(r"\[INFO\] Starting chat|The command list:|- '\w' to ")


def _recognises(head: str) -> bool:
    lines = shown_lines([head])
    has_a_sign = _COMMAND.search(head) or _SPEED.search(head) or _OTHER_SIGN.search(head)
    return bool(has_a_sign) and any(line.rstrip() == _RULE or line.startswith(">> ") for line in lines)


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    shown = shown_lines(lines)
    blocks = re.split(rf"(?m)^{_RULE} *(?:\n|\Z)", "\n".join(shown).lstrip("\n"))
    if len(blocks) == 1:
        yield from _chat(shown)
        return
    for before, block, after in zip([None, *blocks], blocks, [*blocks[1:], None], strict=False):
        is_closed, is_opened = after is not None and _SPEED.match(after), before is not None and not _SPEED.match(block)
        if not (is_closed or (is_opened and block.strip() and (after is None or not after.strip()))):
            continue
        text, given = block.removesuffix("\n"), before and _COMMAND.search(before) and _ARGUMENT.search(before)
        request = Request.chat("".join(given.groups(""))) if given else Request()
        if echoed := _ECHOED.match(text):
            request, text = Request(prompt=echoed[1].removesuffix("\n")), text[echoed.end() :]
        yield Exchange(id="", request=request, reply=Reply(text=text))


def _chat(lines: list[str]) -> Iterator[Exchange]:
    turns = [Turn(None, [])]
    for line in lines:
        if line.rstrip() == ">>" or line.startswith(">> "):
            prompt = line[3:].strip()
            turns.append(Turn(None if prompt in ("", "q", "r", "h") else prompt, []))
        elif not (is_around_a_reply(line) or _CHAT_HEADER.match(line) or _COMMAND.search(line)):
            turns[-1].lines.append(line)
    return exchanges_of(turns)


MLX_LM = Reader(
    "mlx-lm printout", _recognises, _read, takes=Fields("what follows each rule or prompt", "--prompt or its >> line")
)
