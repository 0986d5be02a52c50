"""The install without torch, made by the GitHub Action's own script."""

import os
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from gencheck.cli import exit_status_of
from gencheck.records.installed import LEFT_OUT
from rig.paths import llama_cpp_program, require
from tests import families

ROOT = Path(__file__).parent.parent


def test_it_is_the_same_package_with_fewer_dependencies():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, ROOT / "light")
    )
    assert light["dependencies"] == [each for each in full["dependencies"] if not each.startswith(LEFT_OUT)]
    assert all(light[name] == full[name] for name in ("name", "version", "requires-python", "scripts", "entry-points"))


@pytest.mark.slow
def test_the_action_gates_an_engine_and_the_rest_says_what_to_install(tmp_path):
    require(program := llama_cpp_program("llama-server"))
    model, summary = families.folder_of("llama"), tmp_path / "summary.md"
    assert (
        exit_status_of(["record", "--model", str(model), "--depth", "quick", "--out", str(tmp_path / "baseline.json")])
        == 0
    )
    launch = f"{shlex.join(map(str, [program, '-m', families.gguf_of('llama'), '-t', 1]))} -a 'a b' --port {{port}}"
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    inputs = {"INPUT_BASELINE": "baseline.json", "INPUT_PRECISION": "fp16", "INPUT_ARGUMENTS": "--served-name 'a b'"}
    inputs["INPUT_DEPTH"] = "quick"
    environment = clean | inputs | {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(summary)}
    for flags, status, verdict in (("", 0, "# PASS"), (" --rope-scaling linear --rope-scale 2", 1, "# FAIL")):
        summary.write_text("")
        ran = subprocess.run(
            [ROOT / "action" / "gate.sh"], cwd=tmp_path, env=environment | {"INPUT_LAUNCH": launch + flags}
        )
        assert (ran.returncode, summary.read_text()[:6]) == (status, verdict)

    def light(*arguments):
        command = [tmp_path / "gencheck-light" / "bin" / "gencheck", *map(str, arguments)]
        return subprocess.run(command, env=clean, capture_output=True, text=True, input="The Nile is a river.")

    assert not list((tmp_path / "gencheck-light").glob("lib/*/site-packages/torch"))
    assert [light(*words).returncode for words in (("audit", "-"), ("lint", model))] == [0, 0]
    for words in (("audit", "-", "--model", model), ("generate", "Hi", "--model", model)):
        refused = light(*words)
        assert (refused.returncode, "pip install torch" in refused.stderr, "Traceback" in refused.stderr) == (
            2,
            True,
            False,
        )
