"""MII's real pipeline, scheduler and stop rules, with transformers as the forward pass."""

import shlex
from pathlib import Path

import pytest

import rig
from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.request import Request
from rig.paths import SMOLLM, python_of, require
from tests.engines.contract import COUNTING, QUESTION, check_contract

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """With a tokenizer whose end token is not the one that ends a turn, as in Phi-3."""
    from transformers import AutoTokenizer

    require(python_of("mii"))
    folder = tmp_path_factory.mktemp("mii")
    AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}'
    )
    command = shlex.join(map(str, [python_of("mii"), Path(rig.__file__).with_name("mii_pipeline_main.py")]))
    (python := folder / "python").write_text(f'#!/bin/sh\nDS_ACCELERATOR=cpu exec {command} "$@"\n')
    python.chmod(0o755)
    options = EngineOptions(python=str(python), timeout=60, constructor={"max_length": 256, "tokenizer": str(folder)})
    with open_engine(f"mii:{SMOLLM}", options) as engine:
        yield engine


def test_contract(engine):
    check_contract(engine)
    assert engine.info.context_limit == 256


def test_a_missed_end_of_turn_shows_and_stop_tokens_cure_it(engine):
    request = Request.raw(QUESTION, max_tokens=16, temperature=0)
    missed, cured = engine.generate_each([request, request.but(stop_tokens=["<|im_end|>", "<|endoftext|>"])])
    assert (missed.finish_reason, cured.finish_reason) == ("length", "stop")
    assert missed.text.startswith(cured.text + "<|im_end|>")


def test_it_lives_through_refusals_and_mixed_settings(engine):
    greedy = Request.raw(COUNTING, max_tokens=2, temperature=0)
    assert all(reply.refused for reply in engine.generate_together([greedy, greedy.but(prompt=COUNTING * 30)]))
    assert engine.generate(greedy.but(top_p=0)).refused
    replies = engine.generate_together([greedy, greedy.but(temperature=1.5, top_k=1)])
    assert [reply.text for reply in replies] == [" seven,"] * 2
