"""Runs gencheck watch as a process of its own, and reads what it says."""

import contextlib
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families

_CLIENT = httpx2.Client(trust_env=False, timeout=60)  # A new one for each poll would take a third of a core.


def wait_for(condition: Callable[[], Any], seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return result


@dataclass
class Watching:
    process: subprocess.Popen[bytes]
    folder: Path

    @property
    def output(self) -> str:
        return (self.folder / "output.txt").read_text()

    def _said(self, pattern: str) -> str:
        wait_for(lambda: re.search(pattern, self.output) or self.process.poll() is not None)
        if not (found := re.search(pattern, self.output)):
            raise RuntimeError(self.output)
        return found[1]

    @property
    def url(self) -> str:
        return self._said(r"Relaying (\S+) to")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        text = _CLIENT.get(self._said(r"Metrics are on (\S+)\s")).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_until_judged(self, replies: int, seconds: float = 120) -> None:
        wait_for(lambda: self.metric("gencheck_outcomes_total") >= replies, seconds)

    @property
    def alarms(self) -> list[dict[str, Any]]:
        """What --on-alarm got."""
        path = self.folder / "alarms.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def stop(self) -> int:
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)


@contextlib.contextmanager
def watching(folder: Path, *arguments: object) -> Iterator[Watching]:
    folder.mkdir(parents=True, exist_ok=True)
    own = "--port", 0, "--metrics-port", 0, "--on-alarm", f"cat >> {shlex.quote(str(folder / 'alarms.jsonl'))}"
    command = [sys.executable, "-m", "gencheck", "watch", *map(str, (*own, *arguments))]
    with (folder / "output.txt").open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=output, stderr=output)
    try:
        yield Watching(process, folder)
    finally:
        process.kill()
        process.wait()
