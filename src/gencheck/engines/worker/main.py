"""The worker process: one JSON message a line on standard input, one answer a line on standard output.

A backend is a file in this folder with `load(argument, options)`, which returns an object with
`describe()` (fields of EngineInfo) and `generate(requests)` (fields of Request in, fields of Reply out).
It raises NotImplementedError to refuse a request.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any


def answer_all(backend: Any, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    try:
        return list(backend.generate(requests))
    except Exception as error:  # The engine's failure is evidence.
        failure = {"error": f"{type(error).__name__}: {error}", "refused": isinstance(error, NotImplementedError)}
        return [failure] * len(requests)


def _load(message: dict[str, Any]) -> Any:
    spec = importlib.util.spec_from_file_location("gencheck_backend", message["backend"])
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.load(message["argument"], message["options"])


def main() -> None:
    # Engines print to standard output and may read standard input, so the protocol moves to private copies.
    questions, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:] = [str(Path.cwd()), *(entry for entry in sys.path if Path(entry) != Path(__file__).parent)]
    try:
        backend = _load(json.loads(questions.readline()))
        print(json.dumps({"info": backend.describe()}), file=answers)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"failed": f"{type(error).__name__}: {error}"}), file=answers)
        return
    for line in questions:
        print(json.dumps({"replies": answer_all(backend, json.loads(line))}), file=answers)


if __name__ == "__main__":
    main()
