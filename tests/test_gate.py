"""A standard-depth baseline, own prompts and regressions, on real llama-server with a tiny model and faulty proxies."""

import json
import shutil
from itertools import count

import httpx2
import pytest

import gencheck
from gencheck.cli import exit_status_of
from gencheck.records.baseline import load_baseline
from rig.known_setups import ADD_BOS
from rig.loopback import proxy
from rig.paths import llama_cpp_program, require
from rig.servers import llama_server
from tests import families
from tests.playback import RECORDED, Playback
from tests.tiny import problems

OWN = "Tell me about the harbour of Zanzibar."
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}
FURTHER = {"stops", "limits", "parameters", "streams", "structured", "cache", "concurrency", "length"}


def serving(*flags):
    require(llama_cpp_program("llama-server"))
    return llama_server(families.gguf_of("llama"), "-c", "4096", "-np", "4", *flags)


@pytest.fixture(scope="module")
def server():
    with serving() as url:
        yield url


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    bodies = [{"prompt": OWN, "max_tokens": 20}, {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL]}]
    (prompts := folder / "prompts.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))
    arguments = ["record", "--model", families.folder_of("llama"), "--prompts", prompts, "--out", folder / "b.json"]
    assert exit_status_of(list(map(str, arguments))) == 0
    return folder / "b.json"


def gate(url, baseline, **options):
    return gencheck.run(url, baseline=baseline, precision="fp16", **options)


def errors(run):
    return [(f.id, f.params.get("parameter")) for f in run.findings if f.severity == "error"]


def test_a_healthy_engine_passes_every_check_but_the_samplers(server, recorded):
    for _ in range(3):  # A tiny model's streams last milliseconds, and on a busy core may not be seen to overlap.
        run = gate(server, recorded)
        assert (run.verdict, errors(run)) == ("pass", []), run.reason
        if (statuses := {check.name: check.status for check in run.checks})["concurrency"] == "pass":
            break
    assert {name for name in FURTHER if statuses[name] == "pass"} >= FURTHER - {"stops"}
    assert statuses["sampler"] == "skipped"
    assert [case.not_judged for case in run.cases] == [{}, {}]


def test_an_extra_bos_is_named_from_the_ids_that_the_engine_reports(recorded):
    with serving(*ADD_BOS) as url:
        run = gate(url, recorded, depth="quick")
    assert (run.verdict, run.findings[0].id) == ("fail", "bos")


def without(field):
    return lambda body: body.pop(field, None)


def forgetting_the_start(condition):
    def change(body):
        if isinstance(body.get("prompt"), str) and condition(body):
            body["prompt"] = body["prompt"][len(body["prompt"]) // 2 :]

    return change


def seen_before():
    seen = set()
    return lambda body: "Packing" in body["prompt"] and (body["prompt"] in seen or bool(seen.add(body["prompt"])))


def in_the_second_batch():
    calls = count()
    return lambda body: "Packing" in body["prompt"] and next(calls) > 0


@pytest.mark.parametrize(
    ("check", "change", "expected"),
    [
        pytest.param(
            "parameters", without("repeat_penalty"), ("parameter-ignored", "repetition_penalty"), marks=pytest.mark.long
        ),
        pytest.param(
            "parameters", lambda body: body.update(top_k=0), ("parameter-ignored", "top_k"), marks=pytest.mark.long
        ),
        pytest.param("parameters", without("logit_bias"), ("parameter-ignored", "logit_bias"), marks=pytest.mark.long),
        ("streams", forgetting_the_start(lambda body: body.get("stream")), ("stream-mismatch", None)),
        ("cache", forgetting_the_start(seen_before()), ("cache", None)),
        pytest.param(
            "concurrency", forgetting_the_start(in_the_second_batch()), ("batching", None), marks=pytest.mark.long
        ),
        pytest.param(
            "length",
            forgetting_the_start(lambda body: len(body["prompt"]) > 1000),
            ("prompt-truncated", None),
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_fault_beyond_the_main_probes_fails(server, recorded, check, change, expected):
    with proxy(server, change) as url:
        assert errors(gate(url, recorded, only=check)) == [expected]


def mangling_the_own_prompt(body):
    for turn in body.get("messages", ()):
        turn["content"] = "Other words." if "Zanzibar" in turn["content"] else turn["content"]


def test_a_fault_on_your_own_prompt_alone_fails(server, recorded):
    with proxy(server, mangling_the_own_prompt) as url:
        run = gate(url, recorded, depth="quick")
    assert (run.verdict, run.cases[0].seen) == ("fail", {"unexplained": 1})


def test_a_bug_is_found_added_and_guarded(server, tmp_path, command):
    model, baseline, found = families.folder_of("llama"), tmp_path / "b.json", tmp_path / "run.json"
    assert command("record", "--model", model, "--depth", "quick", "--out", baseline)[0] == 0
    with proxy(server, mangling_the_own_prompt) as broken:
        assert gate(broken, baseline, depth="quick").passed
        prompts = [f"{OWN} Part {number}." for number in range(3)]
        run = gencheck.run(
            broken, model, prompts=prompts, temperature=0, max_tokens=24, precision="fp16", depth="quick", out=found
        )
        assert run.verdict == "fail"
        for _ in range(2):
            assert command("add", found, "--baseline", baseline, "--finding", run.findings[0].id)[0] == 0
        assert command("record", "--model", model, "--depth", "quick", "--out", baseline)[0] == 0
        assert (load_baseline(baseline).format, len(load_baseline(baseline).regressions)) == (2, 1)
        assert problems(gate(broken, baseline, depth="quick")) == [run.findings[0].id]
    assert gate(server, baseline, depth="quick").passed


@pytest.mark.long
def test_a_bug_of_a_further_check_then_fails_at_any_depth(server, recorded, tmp_path, command):
    baseline = shutil.copy(recorded, tmp_path)
    with proxy(server, without("logit_bias")) as broken:
        gate(broken, baseline, only="parameters", out=tmp_path / "run.json")
        assert command("add", tmp_path / "run.json", "--baseline", baseline)[0] == 0
        assert errors(gate(broken, baseline, depth="quick")) == [("parameter-ignored", "logit_bias")]
    assert gate(server, baseline, depth="quick").passed


def test_a_run_without_a_fault_cannot_be_added(server, recorded, tmp_path, command):
    gencheck.run(Playback(), baseline=RECORDED, out=tmp_path / "run.json")
    before = recorded.read_bytes()
    status, _, error = command("add", tmp_path / "run.json", "--baseline", recorded)
    assert (status, "found no fault" in error, recorded.read_bytes()) == (2, True, before)


def test_an_old_baseline_lists_what_it_cannot_do():
    run = gencheck.run(Playback(), baseline=RECORDED)
    assert run.passed
    assert "record it again" in next(check.note for check in run.checks if check.name == "cache")


def test_an_old_baseline_gets_a_further_check_only_if_it_is_named(mock):
    url = mock().url  # It ignores stop strings.
    assert gencheck.run(url, baseline=RECORDED).passed
    assert problems(gencheck.run(url, baseline=RECORDED, only="stops")) == ["stop-string"]


def test_the_curl_line_tells_the_broken_engine_from_a_healthy_one(server, recorded, tmp_path):
    def text(url, call):
        answer = httpx2.post(url + httpx2.URL(call.url).path, json=call.body, trust_env=False, timeout=60).json()
        return answer["content"] if "content" in answer else answer["choices"][0]["message"]["content"]

    with serving("--rope-scaling", "linear", "--rope-scale", "2") as broken:
        for source in ({"baseline": recorded}, {"model": families.folder_of("llama")}):
            files = {"html": tmp_path / "page.html", "markdown": tmp_path / "report.md"}
            shown = gencheck.run(broken, depth="quick", precision="fp16", **source, **files).findings[0].reproduction
            assert (text(broken, shown.call), text(server, shown.call).strip()) == (shown.seen, shown.expected.strip())
            assert shown.seen.strip() != shown.expected.strip()
            for page in (path.read_text() for path in files.values()):
                assert all(words in page for words in ("curl -sS", "gencheck run http", "The reference is the same"))


@pytest.mark.long
def test_a_fault_that_no_single_reply_proves_gets_no_curl_line(server, tmp_path):
    def hotter(body):
        body["temperature"] = 2 * body.get("temperature", 0)

    with proxy(server, hotter) as url:
        run = gencheck.run(url, families.folder_of("llama"), only="sampler", markdown=tmp_path / "report.md")
    assert (run.findings[0].id, run.findings[0].reproduction.call) == ("temperature", None)
    assert "curl" not in (tmp_path / "report.md").read_text().split("\n## ")[1]
