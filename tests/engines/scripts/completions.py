"""Where the stand-in scripts get their text: the OpenAI-compatible server that STAND_IN_URL names.

STAND_IN_URL     the server, with or without /v1/completions
STAND_IN_FORMAT  `old` for the flags and the printout of an old release
STAND_IN_LOG     a file to which each launch adds its arguments, as one line of JSON
"""

import json
import os
import sys
import urllib.request
from pathlib import Path

IS_OLD = os.environ.get("STAND_IN_FORMAT") == "old"


def note_launch():
    if log := os.environ.get("STAND_IN_LOG"):
        with Path(log).open("a") as file:
            print(json.dumps(sys.argv[1:]), file=file)


def complete(prompt, **settings):
    """The first choice, with the usage counts."""
    url = os.environ["STAND_IN_URL"].rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1/completions"
    body = {"prompt": prompt, **{name: value for name, value in settings.items() if value is not None}}
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        reply = json.load(response)
    return reply["choices"][0] | (reply.get("usage") or {})
