"""The lines that stand around pasted output: logs, shell prompts, HTTP headers and Markdown fences."""

import re

FENCE = re.compile(r"\s*(?:```+|~~~) ?[\w+-]*\s*$")
SHELL_PROMPT = re.compile(
    r"(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+(?:[: ][^$#%\n]{0,200})?[$#%]|"
    r"PS [^>\n]{1,200}>|[A-Z]:\\[^>\n]{0,200}>|[❯➜]|\$ ?$)"
)
LLAMA_CPP_LOG = re.compile(
    r"\d+\.\d\d\.\d{3}\.\d{3} [IWED]\b|"
    r"(?:(?:llama|llm|ggml|gguf|common|clip|mtmd|sched|print|load|register|init|system)_\w+ ?:|"
    r"(?:main|build|load|generate|sampler (?:seed|params|chain)|sampling(?: order)?): |"
    r"Llama\.generate: |Log (?:start|end))"
)
LOG = re.compile(
    r"(?:\([\w ]+ pid=\d+\) ?|\[rank\d+\]: ?)?(?:\[?(?:INFO|WARN(?:ING)?|DEBUG|ERROR)[ :\]]|"
    r"(?:\[|time=)?\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d|\[GIN\] |.{0,60}\d%\|.*\||.{1,200}\.py:\d+: \w+Warning: )|"
    + LLAMA_CPP_LOG.pattern
)
# Headers, what curl -v prints, the sizes of chunks, and the other fields of a server-sent event.
_HTTP = re.compile(r"[<>*] |HTTP/\d|[\w-]*: |:|[0-9a-fA-F]{1,5}$|[<>]$|[$%] \w")
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
_SPINNER = re.compile(r"\A(?:[⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏] )+|[|/\\ -]\x08")


def is_beside_records(line: str) -> bool:
    return "{" not in line[:40] and any(kind.match(line) for kind in (FENCE, SHELL_PROMPT, LOG, _HTTP))


def as_shown(line: str) -> str:
    """Without the colours and the spinner of a terminal."""
    return _SPINNER.sub("", _ESCAPES.sub("", line))


def unfenced(text: str) -> str:
    """Blank lines stand for the fence around the whole text, so that line numbers hold. Its end may be missing."""
    opening, _, rest = text.lstrip().partition("\n")
    if not FENCE.match(opening):
        return text
    body, _, closing = rest.rstrip().rpartition("\n")
    return "\n" * (text.count("\n") - rest.count("\n")) + (f"{body}\n" if FENCE.match(closing) else rest)
