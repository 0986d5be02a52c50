"""Faults that released engines have in their ports, and their controls."""

import shutil
from collections import Counter

import pytest
from transformers import AutoConfig

import gencheck
from rig.paths import SMOLLM, model_folder
from rig.port_engines import ollama
from rig.shipped_ports import CONTROLS, FAULTS, WITH_TWO_FAULTS

pytestmark = pytest.mark.long


@pytest.fixture
def conformed(tmp_path, monkeypatch):
    def run(port):
        monkeypatch.chdir(tmp_path)
        port.model.write_config(tmp_path / "source")
        return gencheck.conform("./source", out="run.json", launch_log="engine.log", **port.engine())

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_finding_that_names_it(name, conformed):
    run = conformed(port := FAULTS[name])
    assert len(run.findings) == 1, (run.trials, run.findings)
    assert run.findings[0].id == port.cause, run.findings
    assert port.params.items() <= run.findings[0].params.items(), run.findings


@pytest.mark.xfail(strict=True, reason="A huge epsilon flattens the logits, and gains more than either fault alone.")
def test_both_faults_of_a_router_are_named(conformed):
    run = conformed(WITH_TWO_FAULTS)
    assert sorted(finding.params.get("kind") for finding in run.findings) == ["biased-weights", "scoring"], run.findings


@pytest.mark.parametrize("name", CONTROLS)
def test_its_control_agrees(name, conformed):
    run = conformed(CONTROLS[name])
    assert run.verdict == "pass", (run.trials, run.findings)


@pytest.mark.parametrize("has_the_newer_layout", [True, False])
def test_ollama_imports_the_real_smollm2_without_its_rope_base(has_the_newer_layout, tmp_path):
    source = shutil.copytree(model_folder(SMOLLM), tmp_path / "source")
    if has_the_newer_layout:
        AutoConfig.from_pretrained(source).save_pretrained(source)
    launch = ollama(imports_safetensors=True)["launch"].replace("{model}", str(source))
    run = gencheck.run(None, SMOLLM, launch=launch, depth="quick", launch_log=str(tmp_path / "engine.log"))
    found = Counter(finding.id for finding in run.findings)
    assert (found["rope-base"], found["tokenizer"], found["unexplained"]) == (has_the_newer_layout, 1, 0), run.findings
    assert not has_the_newer_layout or run.finding("rope-base").params["value"] == pytest.approx(10_000, rel=0.05)
