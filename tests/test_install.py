"""The package works from a wheel, outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import built_in


@pytest.mark.slow
def test_an_installed_wheel_runs_the_main_job(tiny_reference, tiny, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*pip, Path(__file__).parent.parent], check=True)
    code = "import gencheck.cli as cli; assert 'site' in cli.__file__.split('/'); cli.main()"
    with built_in(tiny_reference) as url:
        arguments = ["run", url, "--model", tiny, "--depth", "quick", "--out", "run.json", "--html", "page.html"]
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "run.json").read_text())["verdict"] == "pass"
    assert "PASS" in (tmp_path / "page.html").read_text()
