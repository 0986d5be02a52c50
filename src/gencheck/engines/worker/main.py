"""The worker process: one JSON message a line on standard input, one answer a line on standard output.

A backend is a file in this folder with `load(argument, options)`, which returns an object with
`describe()` (fields of EngineInfo) and `generate(requests)` (fields of Request in, fields of Reply out).
It raises NotImplementedError to refuse a request. Its `adopt(loaded)` does as `load` for an engine that is loaded.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

GREETING = "gencheck worker"
_FOLDER = Path(__file__).resolve().parent
_NO_TELEMETRY = ("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY")


def answer_all(backend: Any, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    try:
        return list(backend.generate(requests))
    except Exception as error:  # The engine's failure is evidence.
        failure = {"error": f"{type(error).__name__}: {error}", "refused": isinstance(error, NotImplementedError)}
        return [failure] * len(requests)


def _load(message: dict[str, Any]) -> Any:
    # This interpreter need not have gencheck, so the folder is imported as a package of its own.
    spec = importlib.util.spec_from_file_location("gencheck_worker", _FOLDER / "__init__.py")
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{spec.name}.{message['backend']}").load(message["argument"], message["options"])


def _with_integer_keys(request: dict[str, Any]) -> dict[str, Any]:
    """JSON made strings of them."""
    if bias := request["settings"].get("logit_bias"):
        request["settings"]["logit_bias"] = {int(token): value for token, value in bias.items()}
    return request


def main() -> None:
    # Engines print to standard output and may read standard input, so the protocol moves to private copies.
    questions, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _FOLDER]
    os.environ.update(dict.fromkeys(_NO_TELEMETRY, "1"))
    print(GREETING, file=answers)
    try:
        backend = _load(json.loads(questions.readline()))
        print(json.dumps({"info": backend.describe()}), file=answers)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"failed": f"{type(error).__name__}: {error}"}), file=answers)
        return
    for line in questions:
        replies = answer_all(backend, [_with_integer_keys(request) for request in json.loads(line)])
        print(json.dumps({"replies": replies}, default=repr), file=answers)


if __name__ == "__main__":
    main()
