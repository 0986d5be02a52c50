"""infer-check as released: its own `diff` command, against a server that plays the kept replies back."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

from rig.loopback import handled_by
from rig.paths import python_of


class Comparison(NamedTuple):
    is_failure: bool
    answer_flipped: bool
    similarity: float


def compare(pairs: Sequence[tuple[str, str]]) -> list[Comparison]:
    """Each pair is the reference's text and the engine's."""

    class Playback(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = pairs[int(request["messages"][-1]["content"])][self.path.startswith("/engine")]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    with tempfile.TemporaryDirectory() as folder, handled_by(Playback) as url:
        prompts = (json.dumps({"id": str(number), "text": str(number)}) for number in range(len(pairs)))
        Path(folder, "prompts.jsonl").write_text("\n".join(prompts))
        command = [python_of("infer-check").with_name("infer-check"), "diff", "--model", "model", "--output", "."]
        command += ["--backends", "openai-compat,openai-compat", "--base-urls", f"{url}/reference,{url}/engine"]
        subprocess.run([*command, "--prompts", "prompts.jsonl"], cwd=folder, check=True, capture_output=True)
        written = json.loads(next(Path(folder).glob("diff_*.json")).read_text())
    by_number = {int(entry["test"]["prompt_id"]): entry for entry in written}
    entries = (by_number[number] for number in range(len(pairs)))
    return [Comparison(each["is_failure"], each["metadata"]["flipped"], each["text_similarity"]) for each in entries]
