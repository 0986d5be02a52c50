"""vLLM, TensorRT-LLM and MII, against fakes."""

import json
import sys
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.request import Request
from tests.engines.contract import COUNTING, QUESTION, check_contract
from tests.engines.fake_libraries import fake  # noqa: F401

pytestmark = pytest.mark.usefixtures("fake")

LOADED = {
    "vllm": lambda: __import__("vllm").LLM("m"),
    "trtllm": lambda: __import__("tensorrt_llm").LLM("m", max_seq_len=64),
    "mii-pipeline": lambda: __import__("mii").Pipeline("m"),
    "mii-client": lambda: __import__("mii").Client("m"),
}


def adopted(name):
    loaded = LOADED[name]()
    return loaded, open_engine(loaded, EngineOptions())


@pytest.mark.parametrize("kind", ["vllm", "trtllm"])
def test_contract_in_a_worker(kind):
    with open_engine(f"{kind}:m", EngineOptions()) as engine:
        check_contract(engine)
        assert (engine.info.kind, engine.info.version, engine.info.served_name) == (kind, "0.0.fake", "m")
        assert not engine.info.can("min_p"), "this release has no such parameter"


@pytest.mark.parametrize("name", LOADED)
def test_contract_of_a_loaded_object(name):
    _, engine = adopted(name)
    check_contract(engine)
    assert engine.info.kind == name.partition("-")[0]


@pytest.mark.parametrize("name", LOADED)
def test_remedies_take_the_findings_params(name):
    params = {"token": "<|end|>", "token_id": 7, "end_ids": [7, 0], "end_tokens": ["<|end|>"], "declared": 1e4}
    remedies = {finding: text.format(**params) for finding, text in adopted(name)[1].info.remedies.items()}
    assert "<|end|>" in remedies["eos-ignored"] or "[7, 0]" in remedies["eos-ignored"]


@pytest.mark.parametrize("name", LOADED)
def test_the_offered_cure_ends_a_missed_turn(name):
    _, engine = adopted(name)
    request = Request.raw(QUESTION, max_tokens=20, temperature=0)
    cure = {"stop_token_ids": [1, 0], "stop_tokens": ["<|im_end|>", "<|endoftext|>"]}
    (offered,) = filter(engine.info.can, cure)
    assert "and more" in engine.generate(request).text
    assert engine.generate(request.but(**{offered: cure[offered]})).text == "apple"


@pytest.mark.parametrize("name", LOADED)
def test_a_prompt_that_is_too_long_is_refused(name):
    assert adopted(name)[1].generate(Request.raw(COUNTING * 9, max_tokens=1)).refused


@pytest.mark.parametrize("name", ["vllm", "trtllm", "mii-pipeline"])
def test_a_reply_that_would_not_fit_is_refused(name):
    _, engine = adopted(name)
    assert engine.generate(Request.raw(COUNTING, max_tokens=52)).completion_tokens == 52
    assert engine.generate(Request.raw(COUNTING, max_tokens=53)).refused


def test_vllm_options_reach_the_constructor_and_usage_statistics_are_off(monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    options = EngineOptions(constructor={"dtype": "float16", "max_model_len": 99})
    with open_engine("vllm:reports-usage", options) as engine:
        assert (engine.info.precision, engine.info.context_limit) == ("fp16", 99)
        reply = engine.generate(Request.raw(COUNTING, max_tokens=1, logit_bias={3: 1.0}, logprobs=True))
    assert [(entry.text, entry.logprob) for entry in reply.logprobs] == [(" seven", -0.5)]


def test_vllm_batches_mixed_settings_and_keeps_the_order():
    llm, engine = adopted("vllm")
    requests = [Request.raw(COUNTING, max_tokens=1), Request.raw(COUNTING, max_tokens=3), Request.chat("France")]
    texts = [reply.text for reply in engine.generate_together(requests)]
    assert texts == [" seven", " seven, eight", "The capital of France is Paris."]
    assert list(map(len, llm.batches)) == [2, 1]


def test_a_value_that_the_engine_rejects_is_a_refusal():
    _, engine = adopted("vllm")
    assert engine.generate(Request.raw(COUNTING, top_p=0)).refused
    assert engine.generate(Request.raw(COUNTING).but(extra={"top_k": 0})).refused


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({}, (None, None, None)),
        ({"temperature": 0, "top_k": 0, "top_p": 1}, (None, 1, None)),
        ({"temperature": 0.7, "top_k": -1, "top_p": 1}, (0.7, 0, 1)),
    ],
)
def test_trtllm_settings(settings, sent):
    llm, engine = adopted("trtllm")
    engine.generate(Request.raw(COUNTING, **settings))
    ((params,),) = llm.batches
    assert (params.temperature, params.top_k, params.top_p) == sent


def test_mii_never_gets_mixed_settings_in_one_call():
    pipeline, engine = adopted("mii-pipeline")
    plain = Request.raw(COUNTING)
    replies = engine.generate_together([plain, plain, plain.but(temperature=0, top_k=0, max_tokens=2, stop=["x"])])
    assert [reply.error for reply in replies] == [None] * 3
    assert pipeline.calls == [{}, {"do_sample": False, "max_new_tokens": 2}]


def test_mii_runs_a_models_own_code_only_when_asked(tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\nraise RuntimeError('own code')\n")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    from gencheck.engines.worker.mii_backend import load

    with pytest.raises(ValueError, match="trust_remote_code"):
        load(str(tmp_path), {})
    assert not ran.exists()
    with pytest.raises(RuntimeError, match="own code"):
        load(str(tmp_path), {"trust_remote_code": True})


def test_miis_pipeline_listens_on_loopback(monkeypatch):
    bound, zmq = [], SimpleNamespace(Socket=type("Socket", (), {"bind": lambda _, url: bound.append(url)}))
    monkeypatch.setitem(sys.modules, "zmq", zmq)
    monkeypatch.setitem(sys.modules, "mii", SimpleNamespace(pipeline=lambda _: zmq.Socket().bind("tcp://*:25555")))
    spec = find_spec("gencheck.engines.worker.mii_backend")
    spec.loader.exec_module(backend := module_from_spec(spec))
    backend.Backend = lambda _: None
    backend.load("model", {})
    assert bound == ["tcp://127.0.0.1:25555"]
