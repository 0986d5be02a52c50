"""Timing, in this process and of whole processes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

GENCHECK = [sys.executable, "-m", "gencheck"]


class Figure(NamedTuple):
    what: str
    measured: str


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def fastest(job: Callable[[], object], tries: int = 3) -> float:
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return min(times)


def process_cost(*command: object, statuses: tuple[int, ...] = (0, 1, 3)) -> Cost:
    """Wall time and peak resident memory. The caller must be small: a child starts with its parent's peak."""
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        raise RuntimeError(f"{command} exited with status {process.returncode}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9)


def job(name: str, *arguments: object) -> Cost:
    """One of `jobs`, in a process of its own."""
    return process_cost(sys.executable, "-m", "benchmarks.speed.jobs", name, *arguments, statuses=(0,))
