"""Runs the last release of gencheck, from git, for a comparison side by side."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gencheck import Run, load_run

RELEASE = "b822f5c"


def run_of(commit: str, *words: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        command = [sys.executable, "-m", "gencheck", "run", *words, "--out", "run.json"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{folder}/src"}, capture_output=True, cwd=folder)
        return load_run(Path(folder, "run.json"))
