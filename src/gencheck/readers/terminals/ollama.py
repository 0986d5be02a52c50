"""`ollama run`, as a chat or with one prompt."""

import re
from collections.abc import Iterable, Iterator

from gencheck.readers.base import Fields, Reader
from gencheck.readers.logs import FENCE, SHELL_PROMPT
from gencheck.readers.terminals.chat import Turn, exchanges_of, is_around_a_reply, shown_lines
from gencheck.records.exchange import Exchange

_COMMAND = re.compile(r"""^(?:.{0,200}[$#%>❯➜] ?)?[\w./\\ ~:()-]{0,60}?\bollama(?:\.exe)? run (?P<words>.*)""", re.M)
_QUOTED = re.compile(r"""(["'“])(.+)["'”]""")
_FLAG = re.compile(r"--(?:(?:format|keepalive) \S+|\S+)")
_PROMPT = re.compile(r"^>>>(?: (.*))?$", re.M)
_STATISTIC = re.compile(r"^(?:total|load|(?:prompt )?eval) (?:duration|count|rate): +\d", re.M)
_CHATTER = re.compile(
    r"pulling (?:manifest|\w{12})|verifying sha256|writing manifest|removing any unused|success\s*$|Added image '|"
    r"Use Ctrl \+ d or /bye|Loading model '"
)
_PYTHON = re.compile(r"import \w|from [\w.]+ import|(?:def|class|with) .*:$|[\w.\[\], ]+ = |.*\w\(.*\)$")
# A command, or a step of Ollama's installer, which has the same marker.
_NO_QUESTION = re.compile(
    r"/(?:\?|\w+)(?: |$)|"
    r"(?:Install|Download|Creat|Add|Enabl|Clean)ing .*\b(?:ollama\b|bundle$|(?:CUDA|NVIDIA) .*\.\.\.$)|"
    r"The Ollama API is now|Install complete\.|(?:NVIDIA|AMD) GPU (?:installed|ready)\."
)
_WAITING = "Send a message (/? for help)"
# It wraps long lines itself, after a space.
_WRAPPED = re.compile(r"(?<=[^\n]{50}\S) \n(?=\S)")


def _prompt_in(command: re.Match[str]) -> str:
    words = command["words"]
    return quoted[2] if (quoted := _QUOTED.search(words)) else " ".join(_FLAG.sub("", words).split()[1:])


def _recognises(head: str) -> bool:
    """Python's own prompt is the same."""
    text = "\n".join(shown_lines([head]))
    prompts, command = [prompt for prompt in _PROMPT.findall(text) if prompt], _COMMAND.search(text)
    if _STATISTIC.search(text) or _WAITING in text or (command and (prompts or _prompt_in(command))):
        return True
    return bool(prompts) and not any(map(_PYTHON.match, prompts)) and not all(map(_is_a_run, prompts))


def _is_a_run(prompt: str) -> bool:
    return not any(character.isalnum() for character in prompt)


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    turns, is_new, is_in_the_shell = [Turn(None, [])], False, False
    for line in shown_lines(lines):
        if command := _COMMAND.match(line):
            turns, is_new = [*_without_comment(turns), Turn(_prompt_in(command) or None, [], True)], True
        elif (typed := _PROMPT.match(line)) and not _is_code(line, turns[-1]):
            prompt = (typed[1] or "").removesuffix(_WAITING).strip()
            turns = _without_comment(turns)
            # Neither the answer to a command nor what follows an empty prompt is a reply.
            is_new |= prompt == "/clear"
            turns.append(Turn(prompt, [], is_new))
            is_new &= not _is_asked(turns[-1])
        elif line.startswith("... ") and turns[-1].prompt and not turns[-1].lines:
            turns[-1] = turns[-1]._replace(prompt=f"{turns[-1].prompt}\n{line[4:]}".replace('"""', ""))
        elif len(turns) == 1 and (is_in_the_shell or line.startswith(("$ ", "curl ")) or SHELL_PROMPT.match(line)):
            is_in_the_shell |= bool(SHELL_PROMPT.match(line))  # What another command prints is no reply.
        elif not (_STATISTIC.match(line) or _CHATTER.match(line) or is_around_a_reply(line)):
            turns[-1].lines.append(line)
    kept = [turn for turn in turns if turn.prompt is None or _is_asked(turn)]
    ending = [] if kept and kept[-1] is turns[-1] else [Turn(None, [])]
    unwrapped = [turn._replace(lines=_WRAPPED.sub(" ", "\n".join(turn.lines)).split("\n")) for turn in kept]
    return exchanges_of(unwrapped + ending)


def _is_code(line: str, turn: Turn) -> bool:
    """A reply may show a session of Python."""
    return (
        bool(turn.prompt)
        and sum(bool(FENCE.match(each)) for each in turn.lines) % 2 == 1
        and bool(_PYTHON.match(line[4:]))
    )


def _is_asked(turn: Turn) -> bool:
    return bool(turn.prompt) and not _NO_QUESTION.match(turn.prompt or "")


def _without_comment(turns: list[Turn]) -> list[Turn]:
    """What stands before the fence that opens a paste."""
    shown = [line for line in turns[0].lines if line.strip()]
    if len(turns) == 1 and sum(bool(FENCE.match(line)) for line in shown) % 2:
        turns[0].lines.clear()
    return turns


OLLAMA_RUN = Reader(
    "ollama run transcript", _recognises, _read, takes=Fields("what follows each prompt", "its >>> line")
)
