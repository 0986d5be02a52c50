"""Replies captured from a real server, and played back to the same requests."""

import json
from pathlib import Path

import httpx2

from tests.engines.standins.loopback import Answer

FOLDER = Path(__file__).parents[2] / "data" / "engines"
_MISSING = (404, 405)


def replay(name):
    lines = [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text(encoding="utf-8").split("\n") if line]
    answers = {
        _key(line["method"], line["path"], line["body"]): Answer(line["reply"], line["status"]) for line in lines
    }

    def respond(method, path, body):
        stale = Answer({"error": f"not captured; run `python -m tests.engines.capture {name}`"}, 404)
        return answers.get(_key(method, path, body), stale)

    return respond


class Capture:
    """Passes requests on to the server at `url`, and keeps the first answer to each."""

    def __init__(self, url):
        self.url, self.lines = url, {}

    def __call__(self, method, path, body):
        response = httpx2.request(method, self.url + path, json=body, timeout=300, trust_env=False)
        if response.status_code not in _MISSING:
            line = {"method": method, "path": path, "body": body, "status": response.status_code}
            self.lines.setdefault(_key(method, path, body), line | {"reply": _trimmed(path, response)})
        return Answer(response.text, response.status_code)

    def save(self, name, local_folders):
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in self.lines.values())
        for folder in local_folders:
            text = text.replace(f"{folder}/", "")
        (FOLDER / f"{name}.jsonl").write_text(text, encoding="utf-8")


def _key(method, path, body):
    return method, path, json.dumps(body, sort_keys=True)


def _trimmed(path, response):
    """The reply without the server's own prose and pages, which no adapter reads."""
    if "html" in response.headers.get("Content-Type", "") and response.text.lstrip().startswith("<"):
        return "<html></html>"
    try:
        reply = response.json()
    except ValueError:
        return response.text
    if "vllm_config" in reply:
        sections = {name: reply["vllm_config"][name] for name in ("model_config", "structured_outputs_config")}
        read = ("dtype", "quantization", "reasoning_parser")
        return {"vllm_config": {name: {k: each[k] for k in read if k in each} for name, each in sections.items()}}
    if path != "/openapi.json":
        return reply
    schemas = {
        name: {
            "properties": {field: {"default": about.get("default")} for field, about in schema["properties"].items()}
        }
        for name, schema in reply.get("components", {}).get("schemas", {}).items()
        if name in ("CompletionRequest", "CreateCompletionRequest")
    }
    return {"info": reply["info"], "paths": {path: {} for path in reply["paths"]}, "components": {"schemas": schemas}}
