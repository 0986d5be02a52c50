"""The real transformers: the installed release, and an old one under its own interpreter."""

import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.message import Message
from gencheck.records.request import Request, Settings
from rig.paths import SMOLLM, python_of, require
from tests.engines.contract import COUNTING, check_contract

TURN_END, EIGHT = 2, " eight"


@pytest.fixture(scope="module")
def pair():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32"), AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def engine(pair):
    return open_engine(pair, EngineOptions())


@pytest.mark.slow
def test_contract_in_a_worker():
    with open_engine(f"transformers:{SMOLLM}", EngineOptions(constructor={"dtype": "float32"})) as engine:
        check_contract(engine)
        assert (engine.info.precision, engine.info.context_limit) == ("32", 8192)
        assert engine.generate(Request.raw(COUNTING, max_tokens=8192)).refused


def test_a_loaded_model_or_pipeline(pair):
    from transformers import pipeline

    for loaded in (pair[0], pipeline("text-generation", model=pair[0], tokenizer=pair[1])):
        engine = open_engine(loaded, EngineOptions())
        assert engine.info.kind == "transformers"
        assert engine.generate(Request.raw(COUNTING, max_tokens=1, temperature=0)).text == " seven"


def test_a_stop_string_is_cut_and_a_batchs_padding_is_not_output(engine):
    request = Request.raw(COUNTING, max_tokens=3, temperature=0, stop=[EIGHT])
    on_the_limit, early = engine.generate_together([request, request.but(prompt=COUNTING + " seven,")])
    assert (on_the_limit.text, on_the_limit.finish_reason) == (" seven,", "stop")
    assert (early.text, early.finish_reason, early.completion_tokens) == ("", "stop", 1)


@pytest.mark.long
@pytest.mark.parametrize(("options", "runs_on"), [({}, False), ({"prompt_lookup_num_tokens": 10}, True)])
def test_prompt_lookup_in_4_43_runs_past_the_end_token(options, runs_on):
    require(python := python_of("transformers-4"))
    turns = [("user", "What is 2+2?"), ("assistant", "2 + 2 = 4."), ("user", "What is 2+2?")]
    messages = [Message(role=role, content=content) for role, content in turns]
    with open_engine(f"transformers:{SMOLLM}", EngineOptions(python=str(python), constructor=options)) as engine:
        check_contract(engine)
        reply = engine.generate(Request(messages=messages, settings=Settings(max_tokens=40, temperature=0)))
    assert engine.info.version == "4.43.4"
    assert (TURN_END in reply.token_ids[:-1]) == runs_on
