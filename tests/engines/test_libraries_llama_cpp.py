"""The real llama-cpp-python."""

import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.errors import EngineDidNotStart
from gencheck.records.request import Request
from rig.ggufs import gguf_file
from rig.paths import GPT2, python_of, require
from tests.engines.contract import COUNTING, check_contract

pytestmark = pytest.mark.long

TURN_END = 2


def start(file, **options):
    require(python := python_of("llama-cpp-python"))
    options = {"n_threads": 1, "n_threads_batch": 1, "n_gpu_layers": 0, **options}
    return open_engine(f"llama-cpp:{file}", EngineOptions(python=str(python), constructor=options))


@pytest.fixture(scope="module")
def engine():
    with start(gguf_file()) as engine:
        yield engine


def test_contract(engine):
    check_contract(engine)
    assert (engine.info.precision, engine.info.context_limit) == ("8", 4096)
    assert engine.info.weight_bytes == pytest.approx(gguf_file().stat().st_size, rel=0.05)
    assert engine.info.defaults == {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.0}


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_comes_with_its_ids(engine, stream):
    reply = engine.generate(Request.chat("Repeat this word once: apple", max_tokens=20, temperature=0, stream=stream))
    assert (reply.token_ids[-1], reply.finish_reason, reply.prompt_ids.count(TURN_END)) == (TURN_END, "stop", 2)
    assert "apple" in reply.text.lower()


def test_logit_bias_and_seed(engine):
    assert engine.generate(Request.raw(COUNTING, max_tokens=2, logit_bias={500: 100})).token_ids == [500, 500]
    hot = Request.raw("Once", max_tokens=8, temperature=1.5)
    first, again, other = (engine.generate(hot.but(seed=seed)).token_ids for seed in (1, 1, 2))
    assert first == again != other


def test_too_long_is_refused(engine):
    assert engine.generate(Request.raw(COUNTING * 400, max_tokens=1)).refused
    assert engine.generate(Request.raw(COUNTING, max_tokens=4090, stream=True)).refused


def test_a_missed_end_token_and_both_cures():
    request = Request.raw("<|im_start|>user\nRepeat this word once: apple<|im_fin|>\n<|im_start|>assistant\n")
    request = request.but(max_tokens=12, temperature=0)
    with start(gguf_file(damage="no-stop")) as engine:
        missed, cured = engine.generate_each([request, request.but(stop_token_ids=[TURN_END, 0])])
    expected = missed.token_ids[: missed.token_ids.index(TURN_END) + 1]
    assert (missed.finish_reason, cured.finish_reason, cured.token_ids) == ("length", "stop", expected)
    with start(gguf_file(damage="no-stop"), kv_overrides={"tokenizer.ggml.eot_token_id": TURN_END}) as engine:
        assert engine.generate(request).token_ids == expected


def test_a_base_model_with_a_short_context():
    with start(gguf_file(model=GPT2)) as engine:
        assert (engine.info.can("messages"), engine.info.context_limit) == (False, 1024)
        assert engine.generate(Request.raw(COUNTING, max_tokens=1, temperature=0)).text == " seven"


def test_a_file_that_is_no_model():
    with pytest.raises(EngineDidNotStart, match="Failed to load"):
        start(__file__)
