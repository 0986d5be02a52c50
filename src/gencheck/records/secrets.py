"""Keeps API keys out of files and logs."""

import os
import re

KEY_VARIABLES = ("GENCHECK_API_KEY", "OPENAI_API_KEY")
HIDDEN = "[hidden]"

# A shorter key is a placeholder such as EMPTY, and replacing it would damage ordinary text.
_SHORTEST_SECRET = 8
_SECRET_VARIABLES = (*KEY_VARIABLES, "HF_TOKEN")
_SECRET_NAME = r"api[-_]?key|(?:hf|auth|access|api)[-_]?token|secret|password"
# A bare `token` is looked for only as an argument, since logs are full of tokens that are no secret.
_SECRET_ARGUMENT = re.compile(
    rf"""((?:(?:{_SECRET_NAME})(?:["']?\s*[=:]\s*|\s+)|\btoken(?:=|\s+))\[?["']?)[^\s"'&]+""", re.I
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


def api_key() -> str | None:
    return next((key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())), None)


def without_secrets(text: str) -> str:
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return text


def printable_command(command: str) -> str:
    """A target or command line, without the credentials that were typed into it."""
    return without_secrets(_SECRET_ARGUMENT.sub(rf"\1{HIDDEN}", _URL_CREDENTIALS.sub("", command)))
