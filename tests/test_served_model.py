"""`gencheck run URL` finds the model, and the precision that its checkpoint declares."""

import json
import shlex
import shutil

import pytest

import gencheck
from gencheck.records.engine_info import EngineInfo, names_in_metadata
from gencheck.records.events import Listener
from gencheck.runner import served_model
from rig.ggufs import gguf_file
from rig.paths import SMOLLM, llama_cpp_program, require
from rig.servers import llama_server
from tests.engines.standins.opened import opened
from tests.engines.standins.sglang import sglang
from tests.test_gateways import gateway
from tests.tiny import built_in, make_model, reference_of

FP8 = "acme/Wide-2B-FP8"
HERE, THERE = "http://127.0.0.1:8000", "http://gpu-7.example:8000"
INSTRUCT, BASE, AWQ = "acme/Tiny-1B-Instruct", "acme/Tiny-1B", "acme/Tiny-1B-Instruct-AWQ"


@pytest.fixture
def cache(monkeypatch, tmp_path, tiny):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for number, name in enumerate((INSTRUCT, BASE, AWQ, FP8, "acme/Unfinished")):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        folder = shutil.copytree(tiny, repository / "snapshots" / f"c0ffee{number}")
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(folder.name)
        if method := {AWQ: "awq", FP8: "fp8"}.get(name):
            (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("said", "model"),
    [
        ({"served_name": INSTRUCT}, INSTRUCT),
        ({"served_name": "hosted_vllm/acme/tiny-1b-instruct"}, INSTRUCT),
        ({"served_name": "alias", "checkpoint": BASE}, BASE),
        ({"served_name": BASE, "checkpoint": "other/Fine-Tune"}, None),
        ({"checkpoint": AWQ}, AWQ),
        ({"weight_file": "/models/Tiny-1B-Instruct.Q4_K_M.gguf"}, INSTRUCT),
        ({"weight_file": "/models/Tiny-1B-Instruct-medical-Q4_K_M.gguf"}, None),
        ({"served_name": BASE, "model_names": ["Tiny 1B Instruct"]}, None),
        ({"served_name": "prod", "model_names": ["Tiny 1B Instruct"]}, INSTRUCT),
        ({"served_name": INSTRUCT, "has_adapter": True}, None),
        ({"checkpoint": "other/Tiny-1B"}, None),
        ({"checkpoint": "/mnt/model", "served_name": "tiny-1b"}, BASE),
        ({"served_name": "ollama/tiny-1b:instruct"}, INSTRUCT),
        ({"served_name": "acme/Wide-2B"}, None),
        ({"served_name": FP8}, FP8),
        ({"model_names": ["C0Ffee1"]}, BASE),
        ({"model_names": names_in_metadata({"general.name": "Tuned", "general.base_model.0.name": "Tiny 1B"})}, None),
        ({"kind": "ollama", "served_name": "tiny:1b"}, None),
        ({"kind": "ollama", "served_name": "hf.co/someone/Tiny-1B-Instruct-GGUF:Q8_0"}, INSTRUCT),
        ({"served_name": "acme/Unfinished"}, None),
        ({"served_name": "\0/" + "x" * 5000}, None),
    ],
)
def test_the_model_is_found_by_its_name(cache, said, model):
    assert served_model.model_on_this_machine(EngineInfo(target=HERE, **said)) == model


def test_a_path_counts_only_on_the_same_machine(tiny):
    found = [served_model.model_on_this_machine(EngineInfo(target=url, checkpoint=tiny)) for url in (HERE, THERE)]
    assert found == [tiny, None]


@pytest.mark.parametrize(
    ("started", "precision"),
    [
        ({"dtype": "auto", "model_path": INSTRUCT}, "bf16"),
        ({"dtype": "half", "model_path": INSTRUCT}, "fp16"),
        ({"dtype": "half", "model_path": AWQ}, "4"),
        ({"dtype": "half", "model_path": "/elsewhere"}, None),
        ({"dtype": "bfloat16", "model_path": INSTRUCT, "quantization": "fp8"}, "fp8"),
        ({"dtype": "float16", "model_path": INSTRUCT, "quantization": "gptq"}, None),
    ],
)
def test_the_checkpoint_has_the_last_word_on_the_precision(cache, started, precision):
    with opened(sglang(**started)) as engine:
        assert served_model.declared_precision(engine.info) == precision


def test_a_url_is_enough(command, healthy, tiny):
    with gateway(healthy, tiny) as url:
        status, _, err = command("run", url, "--depth", "quick")
    assert (status, "as the model" in " ".join(err.split())) == (0, True)


@pytest.mark.slow
def test_a_fine_tune_under_its_parents_name_is_not_accused(tiny, tmp_path):
    tuned = make_model(tmp_path, initializer_range=0.3)  # The same random weights, a little larger.
    with built_in(reference_of(tuned)) as engine, gateway(engine, tiny) as url:
        found, named = (gencheck.run(url, model, depth="quick", precision="8") for model in (None, tiny))
    assert (found.verdict, named.verdict, "--model" in found.next_command) == ("inconclusive", "fail", True)
    assert "fail" not in {check.status for check in found.checks}


def test_a_model_that_is_not_here_is_named_before_anything_is_asked(command, monkeypatch, healthy):
    monkeypatch.setattr(served_model, "download_size", lambda name: 6_150_000_000 * (name == "acme/Large-3B"))
    with gateway(healthy, "openai/acme/Large-3B-FP8") as url:
        status, out, err = command("run", url, "--depth", "quick")
    before, wanted = err.partition("Asking the engine")[0], f"gencheck run {url} --depth quick --model acme/Large-3B"
    assert "openai/acme/Large-3B-FP8" in before
    assert "6.2 GB" in " ".join(before.split())
    assert (status, f"  {wanted}\n" in before, f"Next: {wanted}\n" in out) == (3, True, True)


@pytest.mark.long
def test_llama_servers_file_names_its_source(command, tmp_path):
    require(llama_cpp_program("llama-server"))
    with llama_server(
        shutil.copyfile(gguf_file(damage="zeroed.15"), tmp_path / "model.gguf"), "--alias", "prod"
    ) as url:
        run = gencheck.run(url, depth="quick")
    assert (run.model, run.model_was_found, run.passed) == (SMOLLM, True, False)
    assert run.verdict == "fail" or command(*shlex.split(run.next_command)[1:])[0] == 1


def test_progress_runs_once_through_all_of_the_main_probes(healthy, tiny):
    listener, shares = Listener(), []
    listener.progress = lambda share, _seconds: shares.append(share)
    run = gencheck.run(healthy, tiny, depth="quick", collect_only=True, listener=listener)
    count = sum(exchange.check == "agreement" for exchange in run.exchanges)
    assert shares[:count] == [done / count for done in range(count)]
