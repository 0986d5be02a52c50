"""Five public reports, acted out by the built-in engine behind each engine's own protocol or printout."""

import shlex
import sys
from pathlib import Path

import pytest

import gencheck
from gencheck.records.request import Request
from gencheck.server.generator import Generator
from rig.paths import GPT2, SMOLLM
from tests.engines.standins.loopback import serve
from tests.engines.standins.mii import mii_gateway
from tests.engines.standins.models import END_OF_TEXT, completions
from tests.engines.standins.strict_openai import old_vllm
from tests.engines.standins.triton import FIRST_ENSEMBLE, triton
from tests.tiny import built_in, problems, reference_of

pytestmark = pytest.mark.long

SENTENCES = ("The old ferry leaves at dawn.", "A green kite flies high.", "My sister has a red bicycle.")
CLOSED = {
    "prompts": [f"Repeat this sentence: {text}" for text in SENTENCES],
    "temperature": 0,
    "max_tokens": 22,
    "only": "case",
}


def script(name):
    return shlex.join([sys.executable, "-S", str(Path(__file__).parent / "engines" / "scripts" / name)])


def test_never_stops_on_mii_and_what_remains_after_the_cure(smollm):
    topics = [f"Write a story about {topic}." for topic in ("a fox", "the sea", "a clock", "a baker")]
    options = CLOSED | {"prompts": CLOSED["prompts"] + topics, "max_tokens": 40}
    with built_in(smollm, "rope-base=10000") as url, serve(mii_gateway(completions(url), eos=END_OF_TEXT)) as gateway:
        run = gencheck.run(f"{gateway}/mii/deployment", SMOLLM, **options)
    found = run.findings[0]
    assert problems(run) == ["eos-ignored", "rope-base"]
    assert (found.params["token"], found.fix_trial.cured) == ("<|im_end|>", True)
    assert "<|im_end|>" in found.fix


def test_runs_on_behind_triton_without_an_end_id(smollm):
    with built_in(smollm) as url, serve(triton(completions(url), FIRST_ENSEMBLE)) as front:
        found = gencheck.run(front, SMOLLM, **CLOSED).findings[0]
    assert (found.id, found.fix_trial.cured) == ("eos-ignored", True)
    assert "end_id" in found.fix


def test_the_example_script_pads(smollm, monkeypatch):
    with built_in(smollm) as url:
        for name, value in {"URL": url, "FORMAT": "old", "EOS": "<|im_end|>", "BOS": ""}.items():
            monkeypatch.setenv(f"STAND_IN_{name}", value)
        assert problems(gencheck.run(f"trtllm-run:{script('run.py')}", SMOLLM, **CLOSED)) == ["eos-padding"]


def test_a_base_model_simply_goes_on():
    with built_in(reference_of(GPT2)) as url:
        run = gencheck.run(
            url, GPT2, **CLOSED | {"prompts": ["Q: What is a tide?\nA: The rise of the sea."], "max_tokens": 48}
        )
    found = run.finding("run-on")
    assert (run.verdict, found.blame, found.fix_trial.cured) == ("pass", "model", True)
    assert 0 < found.params["value"] < 0.5


def test_garbled_when_sampling_is_the_models_doing_or_the_engines(smollm):
    templated = smollm.card.render(Request.chat("Write a poem.").messages)
    poems = [Request.raw(templated, seed=seed) for seed in range(4)]
    with built_in(smollm) as url, serve(old_vllm(completions(url))) as vllm:
        fair = gencheck.run(vllm, SMOLLM, prompts=poems, temperature=1.9, max_tokens=24, only="case")
    with built_in(smollm, "salad") as url, serve(old_vllm(completions(url))) as vllm:
        unfair = gencheck.run(
            vllm, SMOLLM, prompts=poems[:2], temperature=0.7, max_tokens=32, only="case", precision="32"
        )
    garbled = [finding for finding in fair.findings if "reference_derails" in finding.params]
    assert (fair.verdict, garbled[0].blame) == ("pass", "model")
    assert garbled[0].evidence.seen >= 2
    assert garbled[0].params["reference_derails"] > 0
    assert garbled[0].params["safe_settings"]["temperature"] < 1
    assert (unfair.verdict, unfair.finding("salad").blame) == ("fail", "engine")


def test_garbage_under_some_flags_of_habanas_script(smollm, monkeypatch):
    with built_in(smollm, "wrong-position") as url:
        monkeypatch.setenv("STAND_IN_URL", url)
        prompts = [f"{start} is" for start in ("The sea", "DeepSpeed", "My dog", "Winter", "A prime number", "Rome")]
        run = gencheck.run(
            f"habana:{script('run_generation.py')} --ignore_eos", SMOLLM, raw=True, **CLOSED | {"prompts": prompts}
        )
    assert problems(run)[0] == "wrong-position"


def test_garbage_on_one_machine_and_whether_the_model_would_do_it_too(tmp_path):
    def first_finding(prompt, text):
        printed = {"id": "cmpl-1", "object": "text_completion", "choices": [{"text": text, "finish_reason": "length"}]}
        (tmp_path / "printed.txt").write_text(f"llama_print_timings: total time = 9 ms\n{printed!r}\n")
        run = gencheck.audit(tmp_path / "printed.txt", prompt=prompt, model=GPT2, temperature=0)
        return next((f.id, f.blame) for f in run.findings if f.id != "run-on")

    assert first_finding("Q: Name the planets? A:", "\t" * 8 + "#" * 600) == ("constant-token", "engine")
    generator, request = Generator(reference_of(GPT2)), Request.raw("I am", temperature=0, max_tokens=80)
    own = "".join(step.text for step in generator.steps(generator.prompt_ids(request), request.settings))
    assert first_finding("I am", own) == ("loop", "model")
