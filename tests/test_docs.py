"""The generated pages are current, and the examples in the others work."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest
import yaml

import gencheck
from gencheck.checks.table import CHECKS
from gencheck.cli import cli
from gencheck.cli.options import CHECK_NAMES
from gencheck.records.catalogue import CATALOGUE
from gencheck.sweep.specification import Specification
from rig.generated_docs import DOCS, PAGES
from rig.paths import SMOLLM
from tests.playback import RECORDED, Playback
from tests.tiny import built_in

WRITTEN = [DOCS.parent / "README.md", *(page for page in sorted(DOCS.glob("*.md")) if page.name not in PAGES)]


def blocks(language, pages=WRITTEN):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


ROOT = click.Context(cli, **cli.context_settings)  # click keeps the help option of a command's first context.
COMMANDS = [
    line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines() if line.startswith("gencheck ")
]


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_current(page):
    assert (DOCS / page).read_text() == PAGES[page](), "run `make docs`"


def test_every_finding_of_a_check_is_explained():
    assert {name.partition(":")[0] for check in CHECKS for name in check.finds} <= set(CATALOGUE)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_in_the_docs_parses(line):
    _, name, *arguments = shlex.split(line, comments=True)
    assert cli.commands[name].make_context(name, arguments, ROOT).command.name == name


def test_the_matrix_example_is_valid():
    (example,) = blocks("toml")
    assert len(Specification.model_validate(tomllib.loads(example)).combinations()) > 1


def test_the_python_examples_run(tiny_reference, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with built_in(tiny_reference) as url:
        code = (
            "\n".join(blocks("python", [DOCS / "python.md"]))
            .replace("http://127.0.0.1:8080", url)
            .replace(SMOLLM, tiny)
        )
        exec(code, {})
    assert Path("run.json").exists()


def test_links_lead_somewhere():
    for page in WRITTEN:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_help_imports_nothing_heavy():
    code = "import sys; from gencheck.cli import exit_status_of; exit_status_of(['--help']); print(list(sys.modules))"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not any(f"'{name}'" in imported for name in ("torch", "numpy", "pydantic", "rich", "httpx2"))


def test_the_ci_job_gives_the_action_the_inputs_that_it_needs():
    (job,) = blocks("yaml")
    assert job == (DOCS.parent / "examples" / "github-actions.yml").read_text()
    inputs = yaml.safe_load((DOCS.parent / "action.yml").read_text())["inputs"]
    given = next(step["with"] for step in yaml.safe_load(job)["jobs"]["gencheck"]["steps"] if "gencheck@" in str(step))
    assert {name for name, each in inputs.items() if each.get("required")} <= set(given) <= set(inputs)


def test_the_ci_command_stops_an_engine_that_is_noisier_than_its_precision(monkeypatch, tmp_path):
    _, name, *arguments = shlex.split(next(line for line in COMMANDS if "--junit gencheck.xml" in line))
    options = cli.commands[name].make_context(name, arguments, ROOT).params
    kept = {name: options[name] for name in ("precision", "junit")}
    monkeypatch.chdir(tmp_path)
    assert [gencheck.run(Playback(noise), baseline=RECORDED, **kept).exit_status for noise in (0.08, 0.45)] == [0, 1]


def test_the_help_lists_every_check_and_command_and_its_examples_parse():
    assert CHECK_NAMES.split(", ") == [check.name for check in CHECKS]

    assert (cli.list_commands(ROOT)[0], sorted(cli.list_commands(ROOT))) == ("run", sorted(cli.commands))
    for name, command in cli.commands.items():
        example = command.get_help(click.Context(command, ROOT, name)).split("Example:\n")[1].splitlines()[0]
        assert command.make_context(name, shlex.split(example)[2:], ROOT).command is command
