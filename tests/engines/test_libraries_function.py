"""`python:` targets and plain callables."""

import asyncio
import functools
from types import SimpleNamespace

import numpy as np
import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import model_of, open_engine
from gencheck.engines.servers.openai import TOOL_FEATURES
from gencheck.engines.worker.function_backend import SETTINGS
from gencheck.records.errors import EngineDidNotStart, EngineLost, GencheckError
from gencheck.records.request import Request, Settings
from tests.engines.contract import COUNTING, QUESTION, check_contract
from tests.engines.fake_libraries import toy_model


def engine_of(function):
    return open_engine(function, EngineOptions())


def seen_by(function, request):
    """For functions that return the repr of what they were given."""
    reply = engine_of(function).generate(request)
    assert reply.error is None
    return reply.text


def chats_too(prompt=None, messages=None, max_tokens=8):
    return toy_model.complete(prompt or toy_model.render(messages), max_tokens)


async def awaitable(prompt, max_tokens):
    await asyncio.sleep(0)
    return toy_model.complete(prompt, max_tokens)


async def async_stream(prompt, max_tokens):
    for character in toy_model.complete(prompt, max_tokens):
        yield character


def with_details(prompt, max_tokens, stop=()):
    ids, reason = toy_model.generate(toy_model.encode(prompt), max_tokens, stop=stop)
    return SimpleNamespace(text=toy_model.decode(ids), token_ids=np.array(ids), finish_reason=reason)


@pytest.mark.parametrize(
    ("function", "offers"),
    [
        (lambda prompt: toy_model.complete(prompt), "prompt"),
        (lambda text, max_tokens, /: toy_model.complete(text, max_tokens), "prompt max_tokens"),
        (
            lambda p, max_new_tokens=9, temperature=1: toy_model.complete(p, max_new_tokens),
            "prompt max_tokens temperature",
        ),
        (lambda prompt, **kw: toy_model.complete(prompt, kw["max_tokens"]), "prompt max_tokens temperature"),
        (lambda *args, **kw: toy_model.complete(*args, kw["max_tokens"]), "prompt max_tokens temperature"),
        (lambda prompt: prompt + toy_model.complete(prompt), "prompt"),
        (lambda prompt: iter(toy_model.complete(prompt)), "prompt"),
        (functools.partial(toy_model.complete, limit=6), "prompt"),
        (chats_too, "prompt messages max_tokens"),
        (awaitable, "prompt max_tokens"),
        (async_stream, "prompt max_tokens"),
        (with_details, "prompt max_tokens stop"),
    ],
)
def test_contract(function, offers):
    engine = engine_of(function)
    assert engine.info.offers == {"native": offers.split()}
    check_contract(engine)


def test_every_setting_but_logprobs_and_tools_can_be_named():
    assert set(SETTINGS) == set(Settings.model_fields) - {"logprobs", "top_logprobs", *TOOL_FEATURES}


def test_absent_settings_are_passed_only_where_the_call_needs_them():
    def function(prompt, max_tokens, top_k, temperature="own", seed="own"):
        return repr((max_tokens, top_k, temperature, seed))

    assert seen_by(function, Request.raw("Hi", seed=3, top_p=0.5)) == "(256, 0, 'own', 3)"


def test_kwargs_get_everything_given_and_offers_says_what_works():
    def function(prompt, max_new_tokens=1, **settings):
        return repr((max_new_tokens, settings))

    request = Request.raw("Hi", max_tokens=4, top_p=0.5).but(prompt_ids=[1], extra={"beams": 2})
    assert seen_by(function, request) == "(4, {'top_p': 0.5, 'beams': 2})"
    function.offers = ["top_p"]
    assert engine_of(function).info.offers == {"native": ["prompt", "top_p"]}
    function.offers = ["topp"]
    with pytest.raises(GencheckError, match="topp"):
        engine_of(function)


def test_do_sample_follows_the_temperature():
    def function(prompt, temperature=1, do_sample=None):
        return repr(do_sample)

    seen = [seen_by(function, Request.raw("Hi", temperature=value)) for value in (None, 0, 0.7)]
    assert seen == ["None", "False", "True"]


def test_a_function_of_ids_gets_ids_and_its_echo_goes():
    engine = engine_of(lambda prompt_ids: np.array([[*prompt_ids, 7, 8]]))
    reply = engine.generate(Request(prompt="Hi", prompt_ids=[4, 5]))
    assert (engine.info.offers, reply.token_ids, reply.text) == ({"native": ["prompt_ids"]}, [7, 8], "")
    assert engine.generate(Request.raw("Hi")).refused


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([7, 8], {"token_ids": [7, 8]}),
        (("yes", [7]), {"text": "yes", "token_ids": [7]}),
        ([{"generated_text": "yes"}], {"text": "yes"}),
        ({"text": "yes", "finish_reason": "EOS", "tokens_per_second": 3}, {"text": "yes", "finish_reason": "stop"}),
        (
            {"choices": [{"message": {"content": "yes"}, "finish_reason": "length"}], "usage": {"prompt_tokens": 2}},
            {"text": "yes", "finish_reason": "length", "prompt_tokens": 2},
        ),
        (
            [SimpleNamespace(prompt_token_ids=[1], outputs=[SimpleNamespace(text="yes", token_ids=(7,))])],
            {"text": "yes", "token_ids": [7], "prompt_ids": [1]},
        ),
    ],
)
def test_forms_of_result(result, expected):
    reply = engine_of(lambda prompt: result).generate(Request.raw("Hi"))
    assert reply.model_dump(exclude_defaults=True, exclude={"seconds"}) == expected


def test_several_choices():
    reply = engine_of(lambda prompt, n=1: ["a", "b", "c"][:n]).generate(Request.raw("Hi", n=3))
    assert (reply.text, reply.other_texts) == ("a", ["b", "c"])


def test_a_result_that_is_no_reply():
    assert "NoneType with neither text" in engine_of(lambda prompt: None).generate(Request.raw("Hi")).error
    with pytest.raises(EngineLost, match="wrong form"):
        engine_of(lambda prompt: {"text": "yes", "token_ids": ["yes"]}).generate(Request.raw("Hi"))


@pytest.mark.parametrize(
    ("prompt", "echo"),
    [
        (COUNTING, "<s> " + COUNTING),
        (QUESTION, "user\nRepeat this word once: apple\nassistant\n"),
        (QUESTION, "<s>" + QUESTION),
        ("[INST] Is it so ? [/INST]", "<s> [INST] Is it so? [/INST]"),
    ],
)
def test_an_echo_that_was_decoded_from_ids_goes(prompt, echo):
    assert seen_by(lambda prompt: echo + "\n yes", Request.raw(prompt)) == "\n yes"


def test_a_model_that_repeats_its_prompt_is_no_echo():
    engine = engine_of(lambda prompt: "0 0 0 0 ")
    assert [engine.generate(Request.raw(prompt)).text for prompt in ("Zeros:", "0 0 ")] == ["0 0 0 0 "] * 2


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "words.py").write_text("WORD = 'yes'\n")
    (tmp_path / "app" / "my-script.py").write_text("from words import WORD\ndef run(prompt): return WORD\n")
    (tmp_path / "main.py").write_text(
        "class Model:\n    def run(self, prompt, device): return device\nmodel = Model()\ndef nothing(): pass\n"
    )
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("target", "options"), [("python:app/my-script.py:run", {}), ("python:main:model.run", {"device": "yes"})]
)
def test_targets(target, options):
    with open_engine(target, EngineOptions(constructor=options)) as engine:
        assert engine.generate(Request.raw("Hi")).text == "yes"
    assert model_of(target) is None


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("python:main", {}, "MODULE:FUNCTION"),
        ("python:main:absent", {}, "no attribute 'absent'"),
        ("python:absent.py:run", {}, "No such file"),
        ("python:main:model", {}, "not a callable"),
        ("python:main:nothing", {}, "no parameter for the prompt"),
        ("python:main:model.run", {}, "`device`"),
        ("python:main:model.run", {"devise": 1}, "devise"),
    ],
)
def test_bad_targets(target, options, message):
    with pytest.raises(EngineDidNotStart, match=message):
        open_engine(target, EngineOptions(constructor=options))
