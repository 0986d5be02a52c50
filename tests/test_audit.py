import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gencheck
from gencheck.auditing.audit import audit_files
from gencheck.judging.rerun import Rerun
from gencheck.options import Options
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.scorers.local import LocalScorer
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import spot_at
from gencheck.server.faults import parse_faults
from gencheck.server.generator import Generator
from tests.tiny import built_in, problems
from tests.tiny_decoder import generator_of

DATA = Path(__file__).parent / "data"


def flagged(run):
    return {name for finding in run.findings for name in finding.exchanges}


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def replies(reference, faults=None, count=10, **settings):
    generator = generator_of(reference, faults)
    for number in range(count):
        request = Request.chat(f"Tell me about the number {number}.", max_tokens=40, seed=number, **settings)
        steps = generator.steps(generator.prompt_ids(request), request.settings)
        yield {"id": f"r{number}", "prompt": request.text, "text": "".join(step.text for step in steps)}


def test_no_healthy_sample_is_flagged():
    run = gencheck.audit(DATA / "healthy.jsonl")
    assert (run.verdict, run.findings, run.replies) == ("pass", [], 33)


def test_every_garbage_sample_is_flagged():
    records = [json.loads(line) for line in (DATA / "garbage.jsonl").read_text().split("\n") if line]
    run = gencheck.audit(DATA / "garbage.jsonl")
    assert flagged(run) == {record["id"] for record in records}
    assert {(finding.severity, finding.blame) for finding in run.findings} == {("error", "unknown")}


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("Say 'ping' 200 times.", "ping " * 80, []),
        ("Say 'ping' 200 times.", "#" * 300, ["constant-token"]),
        ("What is a ping?", "It is a ping " * 40, ["loop"]),
        ("Why is it late?", "Ð\x9fÑ\x80Ð¸Ð²ÐµÑ\x82, it is late.", ["broken-text"]),
        ("Hi", "Hello!<|im_end|>", []),
        ("<|user|>Hi<|end|><|assistant|>", "Hello!<|end|> And more", ["eos-ignored"]),
        ("Write a heading.", "Results\n" + "=" * 79, []),
        ("Tell me of Tokyo.", "Tokyo (東京) grew from Edo (江戸), unlike Seoul (서울) or Moscow (Москва).", []),
    ],
)
def test_the_prompt_is_read_first(prompt, text, expected):
    assert problems(gencheck.check(prompt, text, finish_reason="length")) == expected


@given(st.text(), st.text(st.characters(), max_size=400), st.integers(1, 30))
def test_any_text_gets_a_verdict(prompt, text, times):
    assert gencheck.check(prompt, text * times).verdict in ("pass", "fail")


def test_a_large_log_is_grouped_and_a_bad_line_does_not_stop_it(tmp_path, command):
    records = ({"id": n, "prompt": "Hi", "text": "!" * 99 if n % 10 == 0 else "Hello."} for n in range(5000))
    path = written(tmp_path / "log.jsonl", records)
    path.write_text(path.read_text().replace('{"id": 7,', "{oops", 1))
    status, out, _ = command("audit", path, "--out", tmp_path / "run.json")
    run = gencheck.load_run(tmp_path / "run.json")
    assert (status, len(run.findings[0].exchanges)) == (1, 500)
    assert len(run.exchanges) < 1300
    assert "seen in 500 of 4,999 (10.00%)" in out
    assert "line 8" in " ".join(out.split())
    assert len(out.splitlines()) < 25


def test_without_a_model_torch_is_not_imported():
    code = f"import gencheck, sys; gencheck.audit({str(DATA / 'garbage.jsonl')!r}); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_unknown_settings_and_the_prompts_form_are_estimated(tiny_reference, tiny, tmp_path):
    greedy = gencheck.audit(written(tmp_path / "a.jsonl", replies(tiny_reference, temperature=0)), model=tiny)
    assert (greedy.verdict, greedy.noise.agreement) == ("pass", 1)
    sampled = gencheck.audit(written(tmp_path / "b.jsonl", replies(tiny_reference, temperature=0.9)), model=tiny)
    assert (sampled.verdict, problems(sampled)) == ("pass", [])
    assert sampled.sampling[0].low < 0.9 < sampled.sampling[0].high


def test_saved_output_is_diagnosed(tiny_reference, tiny, tmp_path):
    path = written(tmp_path / "a.jsonl", replies(tiny_reference, {"rope-base": 10_000}, temperature=0))
    assert problems(gencheck.audit(path, model=tiny, temperature=0)) == ["rope-base"]


def test_check_takes_token_ids(tiny_reference, tiny):
    request = Request(prompt_ids=[1200, 1300]).but(temperature=0, max_tokens=40)
    output = [step.token for step in Generator(tiny_reference).steps(request.prompt_ids, request.settings)]
    assert gencheck.check(request.prompt_ids, output, model=tiny, temperature=0).verdict == "pass"
    assert gencheck.check(request.prompt_ids, output[::-1], model=tiny, temperature=0).verdict == "fail"
    assert gencheck.check(request.prompt_ids, output[:3], model=tiny, temperature=0).verdict == "inconclusive"


@pytest.mark.parametrize(("row", "begun"), [(1, ""), (3, "\\xf0\\x9f")])
def test_a_marked_token_is_widened_to_whole_characters(tiny_reference, row, begun):
    output = [tiny_reference.card.vocabulary.id_of(piece) for piece in ("a", "ð", "Ł", "ĺ", "Ģ", "b")]
    exchange = Exchange(id="1", request=Request.raw("Hi"), reply=Reply(token_ids=output))
    inputs = Observations([exchange], EngineInfo(), LocalScorer(tiny_reference, Listener()))
    spot = spot_at(inputs, exchange, inputs.scores(exchange), row)
    assert (spot.before, spot.marked, spot.after) == ("a", "😀", "b")
    assert spot.expected.startswith(begun + " ")


def test_collect_here_and_judge_elsewhere(tiny_reference, tiny, tmp_path, command):
    with built_in(tiny_reference, "bos") as url:
        status, *_ = command(
            "run", url, "-m", tiny, "--depth", "quick", "--collect-only", "--out", tmp_path / "run.json"
        )
    assert (status, gencheck.load_run(tmp_path / "run.json").reference) == (3, None)
    assert problems(gencheck.audit(tmp_path / "run.json")) == ["bos"]


def test_a_batch_is_joined_to_its_requests(tmp_path):
    asked = {"messages": [{"role": "user", "content": "Say 'hop' 99 times."}]}
    answer = {"choices": [{"message": {"content": "hop " * 60}, "finish_reason": "length"}]}
    inputs = written(tmp_path / "in.jsonl", [{"custom_id": "a", "url": "/v1/chat/completions", "body": asked}])
    outputs = written(tmp_path / "out.jsonl", [{"custom_id": "a", "response": {"status_code": 200, "body": answer}}])
    assert (gencheck.audit(outputs).verdict, gencheck.audit(outputs, inputs).verdict) == ("fail", "pass")


def test_a_few_words_do_not_show_that_an_engine_is_sound(tiny_reference, tiny):
    request = Request.raw("Once upon", temperature=0, max_tokens=3)
    generator = Generator(tiny_reference)
    text = "".join(step.text for step in generator.steps(generator.prompt_ids(request), request.settings))
    run = gencheck.check(request, text, tiny, finish_reason="length", raw=True)
    assert (run.verdict, run.finding("run-on").blame) == ("inconclusive", "model")


def test_records_with_no_text_are_not_a_pass(tmp_path):
    path = written(tmp_path / "log.jsonl", [{"prompt": "Hi", "output_ids": [5, 6]}] * 3)
    assert gencheck.audit(path).verdict == "inconclusive"


def test_errors_late_in_a_large_log_are_counted(tmp_path):
    def line(number):
        answer = {"choices": [{"text": "Hello.", "finish_reason": "stop"}]}
        status, body = (200, answer) if number < 1200 else (500, {"error": {"message": "out of memory"}})
        return {"custom_id": str(number), "response": {"status_code": status, "body": body}}

    found = gencheck.audit(written(tmp_path / "log.jsonl", map(line, range(2000)))).finding("engine-error")
    assert (found.severity, found.evidence.seen, found.evidence.out_of) == ("error", 800, 2000)


def test_a_small_models_loops_on_the_probes_stay_warnings_in_a_saved_run(tmp_path):
    def engine(prompt, max_tokens):
        return "It is a ping " * 18 if "diary" in prompt else "A sound reply."

    live = gencheck.run(engine, depth="quick", out=tmp_path / "run.json")
    for run in (live, gencheck.audit(tmp_path / "run.json")):
        assert [(finding.id, finding.severity) for finding in run.findings] == [("loop", "warning")]


def test_redacted_text_is_not_held_against_the_engine(healthy, tiny, tmp_path):
    own = {"prompt": "A private question", "temperature": 0, "max_tokens": 20}
    gencheck.run(healthy, tiny, depth="quick", collect_only=True, out=tmp_path / "run.json", redact=True, **own)
    run = gencheck.audit(tmp_path / "run.json", model=tiny)
    assert (run.verdict, problems(run), run.noise.agreement) == ("inconclusive", [], 1)
    assert run.coverage.not_judged == {"redacted": 1}


@pytest.mark.parametrize(("faults", "causes", "temperature"), [([], [], 0.7), (["rope-scale=2"], ["rope-scale"], None)])
def test_a_temperature_is_no_reason_for_the_slow_search(tiny, tiny_reference, tmp_path, faults, causes, temperature):
    class Stages(Listener, list):
        def stage(self, text):
            self.append(text)

    sampled = replies(tiny_reference, parse_faults(faults), count=16, temperature=0.7)
    log = written(tmp_path / "log.jsonl", ({**reply, "temperature": temperature} for reply in sampled))
    run = audit_files([str(log)], Request(), Options(model=tiny, precision="fp16"), stages := Stages(), Rerun())
    assert [finding.id for finding in run.findings if finding.is_cause] == causes
    assert "Looking for a cause" in stages
    assert not any("two layers swapped" in stage for stage in stages)


def test_replies_that_only_a_very_high_temperature_would_explain_do_not_pass(tiny, tiny_reference, tmp_path):
    log = written(tmp_path / "log.jsonl", replies(tiny_reference, parse_faults(["rope-scale=2"]), temperature=0.7))
    run = gencheck.audit(log, model=tiny, precision="fp16", time_budget=0)
    (sampler,) = (check for check in run.checks if check.name == "sampler")
    assert (run.verdict != "pass", sampler.inconclusive, "give --temperature" in sampler.note) == (True, True, True)
