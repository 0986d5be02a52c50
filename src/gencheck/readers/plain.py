"""Plain text: one reply, perhaps after its templated prompt."""

import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile

from gencheck.readers.base import MAX_RECORD_CHARS, Fields, Reader, Unreadable, as_printed, whole_text
from gencheck.readers.echo import templated_prompt_in, without_bos
from gencheck.readers.logs import LOG, SHELL_PROMPT, unfenced
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request

# Fields of a record, a call or the start of an engine, and a console's statistics.
_OF_A_STRUCTURE = re.compile(
    r"^ *(?:- )?(choices|messages|finish_reason|role|usage):(?= |$)|"
    r"\b(SamplingParams|LLM|\.generate|completions\.create)\(|"
    r"^(?:python3? -m |\./)?(sglang\.launch_server|vllm[ .]|llama-server |trtllm-serve )|^ +(--)\w.* \\$|"
    r"\d ?(tokens\)|[Tt](?:ok(?:ens)?)?/s\b|ms/T)",
    re.M,
)
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.S)


def require_one_reply(text: str, name: str) -> None:
    """Text with a structure that is not known here may hold a sound reply or a broken one."""
    lines = (line for line in _FENCED.sub("", unfenced(text)).splitlines() if not _is_no_reply(line))
    if len({match[match.lastindex or 0] for match in _OF_A_STRUCTURE.finditer("\n".join(lines))}) > 1:
        raise GencheckError(
            f"{name} looks like a log, a script or records in a format that gencheck does not know; "
            'save each reply as a line of JSONL, such as {"prompt": "…", "text": "…"}.'
        )


def _is_no_reply(line: str) -> bool:
    return bool(line.isspace() or LOG.match(line) or SHELL_PROMPT.match(line))


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    text = as_printed(whole_text(lines, MAX_RECORD_CHARS))
    if text.strip() and _is_no_reply(text.lstrip()):
        rest = list(dropwhile(_is_no_reply, text.splitlines(keepends=True)))
        if not (text := "".join(list(dropwhile(_is_no_reply, reversed(rest)))[::-1])):
            raise Unreadable("it holds log lines and no reply")
    prompt = templated_prompt_in(inside := unfenced(text))
    prompt *= bool(inside.removeprefix(prompt).strip())
    text = inside.removeprefix(prompt) if prompt else text
    # The last line end comes from print or from the editor.
    reply = Reply(text=text.removesuffix("\n"))
    yield Exchange(id="", request=Request(prompt=without_bos(prompt.lstrip("\n")) or None), reply=reply)


PLAIN = Reader("plain text", lambda _: True, _read, takes=Fields("the text", "its start, which is in a chat template"))
