"""An engine's paths: prefill and decoding, alone and in a batch, and chats that it renders in code."""

import json
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import gencheck
from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.model.card import read_card
from gencheck.records.request import Request
from tests.test_blocks import altered
from tests.tiny import built_in, make_model, problems, reference_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Path(make_model(tmp_path_factory.mktemp("model"), initializer_range=0.15))


class Paths(Engine):
    """Each path has an engine of its own."""

    def __init__(self, **paths):
        self.paths, self.info = paths, paths["decoding"].info.model_copy(deep=True)
        self.info.offers["openai"] += ["prompt_logprobs", "prompt_ids"]
        self.info.batches_continuously, self.info.precision = True, "32"

    def generate(self, request):
        is_batched = threading.current_thread() is not threading.main_thread()
        reply = self.paths["batch" if is_batched else "decoding"].generate(request)
        return reply.model_copy(update={"call": None})

    def score(self, request):
        return self.paths["prefill"].score(request)


@contextmanager
def engine_of(model, *faults):
    with built_in(reference_of(model), *faults) as url, open_engine(url, EngineOptions()) as engine:
        yield engine


def run_with(model, wrong, *faults, served=None, precision="32"):
    with engine_of(model) as sound, engine_of(served or model, *faults) as faulty:
        engine = Paths(**{name: faulty if name in wrong else sound for name in ("prefill", "decoding", "batch")})
        return gencheck.run(engine, str(model), depth="quick", precision=precision, time_budget=0 if served else None)


def test_a_sound_engine_passes_on_every_path(model):
    run = run_with(model, ())
    assert (run.verdict, {"prefill", "alone"} <= {c.name for c in run.checks if c.status == "pass"}) == ("pass", True)


@pytest.mark.parametrize(
    ("wrong", "name", "path"),
    [
        (["prefill"], "prefill-decode", "prefill"),
        (["decoding", "batch"], "prefill-decode", "decoding"),
        (["batch"], "batching", "a batch"),
    ],
)
def test_the_path_that_is_wrong_is_named(model, tmp_path, wrong, name, path):
    run = run_with(model, wrong, served=altered(model, tmp_path / "served", hidden_act="tanh"))
    assert (run.verdict, problems(run), run.findings[0].params["path"]) == ("fail", [name], path)


def test_no_path_is_called_sound_where_all_are_far_off(model, tmp_path):
    """At 2 bits, the limit lies above any mismatch."""
    served = altered(model, tmp_path / "served", lambda tensors: tensors["model.norm.weight"].mul_(0.5)[::2].neg_())
    run = run_with(model, ["prefill", "decoding", "batch"], served=served, precision="2")
    assert (run.verdict, {"prefill-decode", "batching"} & {*problems(run)}) == ("fail", set())


@pytest.mark.parametrize(("wrong", "said"), [(["decoding", "batch"], True), (["decoding", "batch", "prefill"], False)])
def test_a_cause_in_one_path_is_one_finding(model, wrong, said):
    run = run_with(model, wrong, "rope-base")
    assert (problems(run), "only in decoding" in run.findings[0].summary) == (["rope-base"], said)


class InCode(Engine):
    def __init__(self, engine, card):
        self.engine, self.card, self.info = engine, card, engine.info.model_copy(update={"renders_in_code": True})

    def generate(self, request):
        if not request.messages:
            return self.engine.generate(request)
        ids = self.card.encode_raw(f"Question\n\n{request.text}\nAnswer")
        reply = self.engine.generate(Request(prompt_ids=ids, settings=request.settings))
        return reply.model_copy(update={"prompt_ids": ids})


@pytest.mark.parametrize(("has_template", "is_mistral"), [(True, True), (False, True), (True, False)])
def test_chats_that_are_rendered_in_code_are_judged_on_the_engines_prompt(model, tmp_path, has_template, is_mistral):
    folder = altered(model, tmp_path / "model")
    if is_mistral:
        (folder / "tekken.json").write_text("{}")
    if not has_template:
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    with engine_of(model) as engine:
        run = gencheck.run(
            InCode(engine, read_card(str(model))), str(folder), depth="standard" if not has_template else "quick"
        )
    assert run.coverage.groups["chats"].judged > 5
    assert problems(run) == ["chat-template"] * (not is_mistral)
    assert any("in code" in line for line in run.not_checked) == is_mistral
