"""llama.cpp's llama-cli and llama-completion, and the older `main`."""

import re
from collections.abc import Iterable, Iterator

from gencheck.readers.base import Fields, Reader
from gencheck.readers.echo import templated_prompt_in, without_bos, without_echo
from gencheck.readers.logs import LLAMA_CPP_LOG
from gencheck.readers.terminals.chat import Turn, exchanges_of, is_around_a_reply, shown_lines
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request

_COMMAND = re.compile(r"^.{0,200}?\b(?:llama-(?:mtmd-)?cli|llama-completion|(?<=[/\\])main)(?:\.exe)? +\\?\s*-.*", re.M)
_ARGUMENT = re.compile(r"""\s(?:-p|--prompt) +(?:"([^"]*)"|'([^']*)'|(\S+))""")
# The last lines before the text starts.
_HEADER = re.compile(
    r"(?:[\d.]+ [IWED] )?(?:generate: n_ctx =|== Running in (?:interactive|chat) mode|"
    r" - (?:Press|To return|If you want|Not using system)|available commands:|  /\w+.{0,20}  \w|"
    r"using custom system prompt)"
)
_SPEED = re.compile(r"^\[ Prompt: [\d.,]+ t/s \| Generation: .*\]", re.M)
_FAREWELL = re.compile(r"Exiting\.\.\.|Interrupted by user|(?:> )?EOF by user|Loading model\.\.\.|\t\w+ = |\.{20,}$")
_END = re.compile(r" ?\[end of text\]\s*\Z")
# A chat template as it is echoed, with its special tokens or without.
_ECHOED_CHAT = re.compile(
    r"\A\s*(?:(?:<[^<>\s]+>)*system\b.*?\n)?(?:<[^<>\s]+>)*user(?:<[^<>\s]+>)?\n+(?P<prompt>.*?)(?:<[^<>\s]+>|\n)*"
    r"(?:assistant|model)(?:<[^<>\s]+>)?\n+",
    re.S,
)
_PROMPT = re.compile(r">(?: (.*))?$")


def _recognises(head: str) -> bool:
    lines = shown_lines([head])
    text = "\n".join(lines)
    has_logs = sum(bool(LLAMA_CPP_LOG.match(line)) for line in lines) >= 2 or "[end of text]" in text
    starts_with_its_command = bool(_COMMAND.match(text.lstrip()))
    is_waiting = bool(re.search(r"\n> ?\s*\Z", text)) and bool(re.search(r"^> \S", text, re.M))
    has_a_header = "== Running in interactive mode" in text or "available commands:\n  /" in text
    return bool(
        has_logs
        or has_a_header
        or starts_with_its_command
        or is_waiting
        or _SPEED.search(text)
        or _ECHOED_CHAT.match(text)
    )


def _runs(lines: list[str]) -> Iterator[tuple[str | None, list[str]]]:
    """For each start of the program: its prompt argument, and the lines after its header."""
    prompt, body, is_continued = None, list[str](), False
    is_loading = False
    for line in lines:
        if is_continued or _COMMAND.match(line):
            if not is_continued:
                yield prompt, body * (not is_loading)
                prompt, body, is_loading = None, [], False
            prompt = "".join(found.groups("")) if (found := _ARGUMENT.search(line)) else prompt
            is_continued = line.endswith("\\")
        elif _HEADER.match(line):
            body, is_loading = [], False
        elif re.search(r"llama_model_loader: |\bllama_model_load\w*: ", line[:60]):
            if not is_loading and any(_SPEED.match(each) or _END.search(each) or _PROMPT.match(each) for each in body):
                yield prompt, body
            body, is_loading = [], True
        elif not (is_around_a_reply(line) or (_FAREWELL.match(line) and not (line[0] == "." and body))):
            # Its timings may start on the reply's last line.
            body.append(re.split(r"(?:llama|common)_(?:print_timings|perf_\w+):", line)[0])
    yield prompt, body * (not is_loading or any(map(_END.search, body)))


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    for prompt, body in _runs(shown_lines(lines)):
        text = "\n".join(body)
        echoed = _ECHOED_CHAT.match(text)
        if echoed or any(_is_typed(body, place) for place in range(len(body))):
            yield from _chat(echoed["prompt"] if echoed else None, text[echoed.end() if echoed else 0 :].split("\n"))
        elif text.strip():
            text, ended = _END.subn("", _SPEED.sub("", text).lstrip("\n"))
            prompt = templated_prompt_in(text) or prompt
            text = without_echo(prompt, text) if prompt else without_bos(text.lstrip(" "))
            reply = Reply(text=text if ended else re.sub(r"(?<!\n)\n{1,4}\Z", "", text))
            reply.finish_reason = "stop" if ended else None
            yield Exchange(id="", request=Request(prompt=prompt and without_bos(prompt)), reply=reply)


def _is_typed(lines: list[str], place: int) -> bool:
    """A reply may hold a Markdown quotation, which has a blank line or more of the quotation after it."""
    if not (typed := _PROMPT.match(lines[place])):
        return False
    before, after = "".join(lines[:place][-3:]), lines[place + 1 : place + 2]
    if not typed[1] or not before.strip() or _SPEED.search(before):
        return not (after and after[0].startswith(">") and place and lines[place - 1].startswith(">"))
    has_speeds = any(map(_SPEED.match, lines[place:][:500])) and any(map(_SPEED.match, lines[:place][-500:]))
    return not has_speeds and not lines[place - 1].startswith(">") and bool(after and after[0][:1] not in ("", ">"))


def _chat(first_prompt: str | None, lines: list[str]) -> Iterator[Exchange]:
    turns = [Turn(first_prompt, [])]
    for place, line in enumerate(lines):
        if _is_typed(lines, place):
            turns.append(Turn(line[2:].strip() if line[2:3] != "/" else "", []))
        elif not _SPEED.match(line):
            turns[-1].lines.append(_END.sub("", line))
    if first_prompt is None and re.match(r"\s*(?:<[^<>\s]+>\s*)*system\b", "\n".join(turns[0].lines)):
        turns[0].lines.clear()  # The echo of the system prompt.
    return exchanges_of([turn if turn.prompt else turn._replace(prompt=None) for turn in turns])


LLAMA_CLI = Reader(
    "llama-cli transcript", _recognises, _read, takes=Fields("what follows each prompt", "-p or its > line")
)
