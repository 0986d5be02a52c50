"""Recording a baseline, and runs against it."""

import json
import shlex
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

import gencheck
from gencheck.causes.families.prompt_forms import first_token_change
from gencheck.records.errors import GencheckError
from tests.tiny import built_in, make_model, problems, reference_of


def test_a_baseline_is_small_and_the_same_bytes_again(baseline, tiny, command, tmp_path):
    command("record", "--model", tiny, "--out", tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == baseline.read_bytes()
    assert baseline.stat().st_size < 500_000


@pytest.mark.long
def test_a_date_in_the_template_changes_neither_the_bytes_nor_the_verdict(command, tmp_path):
    model, path = make_model(tmp_path), tmp_path / "baseline.json"
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["chat_template"] = "{{ strftime_now('%d %b %Y') }}" + config["chat_template"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert command("record", "--model", model, "--out", path)[0] == 0
    assert f"{datetime.now():%d %b %Y}" not in path.read_text()
    with built_in(reference_of(model)) as url:
        run = gencheck.run(url, baseline=path, precision="32")
    assert (run.verdict, run.findings, run.noise.agreement < 1) == ("pass", [], True)


@pytest.mark.parametrize("kind", ["", "openai:"])
def test_the_whole_path_is_checked(baseline, healthy, kind):
    run = gencheck.run(kind + healthy, baseline=baseline)
    assert (run.verdict, run.noise.agreement) == ("pass", 1)
    assert run.noise.tokens > 800


@pytest.mark.slow
def test_a_baseline_names_a_cause_that_it_holds(wordy_reference, command, tmp_path):
    command("record", "--model", wordy_reference.card.name, "--out", path := tmp_path / "baseline.json")
    with built_in(wordy_reference, "rope-base=10000") as url:
        for kind in ("", "openai:"):
            run = gencheck.run(kind + url, baseline=path, precision="8")
            assert (problems(run), "--model fits" in run.findings[0].evidence.notes[-1]) == (["rope-base"], True)


def test_a_baseline_needs_neither_torch_nor_transformers(baseline, healthy):
    code = f"import gencheck, sys; gencheck.run({healthy!r}, baseline={str(baseline)!r}); print(sorted(sys.modules))"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not any(f"'{name}'" in imported for name in ("torch", "transformers", "huggingface_hub"))


def test_a_baseline_of_another_model_is_an_error(baseline, healthy):
    with pytest.raises(GencheckError, match="record one for this model"):
        gencheck.run(healthy, "openai-community/gpt2", baseline=baseline)


@pytest.mark.long
def test_a_baseline_from_a_trusted_engine(command, tmp_path):
    path, base_model = tmp_path / "baseline.json", make_model(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    reference = reference_of(base_model)
    with built_in(reference) as url:
        assert command("record", "--from", url, "--out", path)[0] == 0
        assert gencheck.run(url, baseline=path).verdict == "pass"
    with built_in(reference, "rope-scale=2") as url:
        assert gencheck.run(url, baseline=path).verdict == "fail"


@pytest.mark.parametrize(("faults", "why"), [(["constant-token"], "repeats '!'"), ([], "it never stops")])
def test_a_broken_engine_is_not_trusted(tiny_reference, command, tmp_path, faults, why):
    with built_in(tiny_reference, *faults) as url:
        status, _, err = command("record", "--from", url, "--out", tmp_path / "baseline.json")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert why in err


@pytest.mark.long
def test_a_harmless_numeric_change_forks_and_passes(baseline, tiny):
    with built_in(reference_of(tiny, dtype="bfloat16")) as url:
        run = gencheck.run(url, baseline=baseline, precision="bf16")
    assert (run.verdict, problems(run)) == ("pass", [])
    assert run.noise.agreement < 1
    assert run.noise.tokens > 800


@pytest.mark.slow
@pytest.mark.parametrize(("placeholder", "most"), [("{prompts}", 3), ("{prompt}", 24)])
def test_a_script_is_launched_a_limited_number_of_times(baseline, healthy, monkeypatch, tmp_path, placeholder, most):
    monkeypatch.setenv("STAND_IN_URL", healthy)
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "launches"))
    script = shlex.join([sys.executable, "-S", str(Path(__file__).parent / "engines" / "scripts" / "generate.py")])
    command = f"cmd:{script} --style jsonl --temperature 0 --max_tokens {{max_tokens}} -- {placeholder}"
    run = gencheck.run(command, baseline=baseline)
    assert (run.verdict, run.noise.tokens > 500) == ("pass", True)
    assert len((tmp_path / "launches").read_text().splitlines()) <= most


def test_a_run_does_not_overwrite_its_baseline(baseline, healthy):
    with pytest.raises(GencheckError, match="also an input"):
        gencheck.run(healthy, baseline=baseline, out=baseline)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([1, 5, 6], None),
        ([5, 6], ("missing", 1)),
        ([1, 1, 5, 6], ("doubled", 1)),
        ([2, 1, 5, 6], ("added", 2)),
        ([2, 5, 6], ("replaced", 2)),
        ([2, 5, 7], None),
    ],
)
def test_a_change_of_the_first_token_is_told_from_others(seen, expected):
    assert first_token_change([1, 5, 6], seen) == expected
