"""An audit's verdict covers only what was judged, however large the file and whatever its order."""

import gzip
import json
import random

import pytest

import gencheck
from gencheck.auditing import batches
from gencheck.stats.budget import SHARES, Budget
from rig.paths import SAVED_RUNS
from tests.playback import RECORDED
from tests.report_files import squeezed
from tests.test_audit import replies, written
from tests.tiny import built_in, problems

SOUND = {"prompt": "Hi", "text": "Hello."}
FAILED_RUN = RECORDED.with_name("run-1.json")


def test_a_file_that_is_mostly_unread(command, files, tmp_path):
    status, out, _ = command("audit", written(tmp_path / "log.jsonl", [SOUND, *[{"note": "x"}] * 999]), *files.flags)
    assert (status, files.run.replies) == (3, 1)
    assert "Judged 1 of 1,000 replies; 999 could not be read." in squeezed(out)
    files.assert_agree(status, out)


def test_a_file_that_is_cut_off(tmp_path):
    lines = "".join(json.dumps(SOUND | {"id": random.Random(n).random()}) + "\n" for n in range(20_000))
    (path := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(lines.encode())[:-5000])
    run = gencheck.audit(path)
    assert (run.verdict, run.coverage.judged > 10_000) == ("inconclusive", True)


def test_replies_without_a_prompt_are_not_replayed(tiny_reference, tiny, tmp_path):
    records = [*replies(tiny_reference, count=2, temperature=0), *[{"text": "Hello."}] * 300]
    run = gencheck.audit(written(tmp_path / "log.jsonl", records), model=tiny)
    assert (run.verdict, run.replies, run.coverage.not_judged) == ("inconclusive", 2, {"no-prompt": 300})
    assert "--prompt-file" in run.next_command


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url"}]}]}, "image"),
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "tool", "content": "12"}]}, "tools"),
    ],
)
def test_a_request_with_more_than_text_is_not_replayed_as_text(tiny, tmp_path, extra, reason):
    run = gencheck.audit(written(tmp_path / "log.jsonl", [SOUND | extra] * 30), model=tiny, temperature=0)
    assert (run.verdict, run.findings, run.coverage.not_judged) == ("inconclusive", [], {reason: 30})


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Hi", "response": None}, ["empty"]),
        ({"prompt": "Hi", "text": "", "stop": ["\n"], "finish_reason": "length"}, ["empty"]),
        ({"prompt": "Hi", "text": "", "stop": ["\n"], "finish_reason": "stop"}, []),
        ({"prompt": "Hi", "text": "It is the same again. " * 100 + "\n"}, ["loop"]),
        ({"choices": [{"message": {"content": None, "reasoning_content": "!" * 200}}]}, ["constant-token"]),
        ({"choices": [{"message": {"content": "Paris.", "reasoning": "So it is. " * 80}}]}, ["loop"]),
    ],
)
def test_broken_text_has_no_hiding_place(tmp_path, record, expected):
    assert problems(gencheck.audit(written(tmp_path / "log.jsonl", [record] * 20))) == expected


def test_reasoning_without_an_answer_is_not_a_pass(tmp_path):
    record = {"choices": [{"message": {"content": None, "reasoning_content": "The answer is 4."}}]}
    run = gencheck.audit(written(tmp_path / "log.jsonl", [record] * 2))
    assert (run.verdict, run.coverage.not_judged) == ("inconclusive", {"reasoning-only": 2})


@pytest.mark.slow
@pytest.mark.parametrize("faults", [None, {"rope-base": 10_000}])
def test_the_order_of_the_records_changes_nothing(monkeypatch, tiny_reference, tiny, tmp_path, faults):
    monkeypatch.setattr(batches, "REPLAYED_AT_ONCE", 8)
    records = [*replies(tiny_reference, faults, 20, temperature=0), *({"id": n, "text": "Hello."} for n in range(8))]

    def summary(order):
        run = gencheck.audit(written(tmp_path / "log.jsonl", order), model=tiny, temperature=0)
        assert [exchange.id for exchange in run.exchanges] == [str(record["id"]) for record in order]
        return run.verdict, problems(run), run.noise, run.coverage

    in_order = summary(records)
    assert in_order == summary(records[::-1])
    assert in_order[:2] == (("fail", ["rope-base"]) if faults else ("inconclusive", []))


def test_a_fault_outside_the_first_batch_is_found(monkeypatch, tiny_reference, tiny, tmp_path):
    monkeypatch.setattr(batches, "REPLAYED_AT_ONCE", 8)
    records = [*replies(tiny_reference, count=16, temperature=0), {"id": "bad", "text": "!" * 200}]
    run = gencheck.audit(written(tmp_path / "log.jsonl", records), model=tiny, temperature=0)
    assert (run.verdict, run.findings[0].exchanges, run.findings[0].evidence.out_of) == ("fail", ["bad"], 17)


@pytest.fixture
def levels(monkeypatch):
    """The p-value of each test that is asked for, by its family."""
    asked, level = {}, Budget.level
    monkeypatch.setattr(
        Budget, "level", lambda self, family, tests: asked.setdefault(family, level(self, family, tests))
    )
    return asked


def test_batches_share_one_budget(monkeypatch, levels, tiny_reference, tiny, tmp_path):
    monkeypatch.setattr(batches, "REPLAYED_AT_ONCE", 2)
    assert gencheck.audit(written(tmp_path / "log.jsonl", replies(tiny_reference, temperature=0)), model=tiny).passed
    assert 5 * levels["noise"].p_value < SHARES["noise"]


def test_own_prompts_share_one_budget(levels, healthy, tiny):
    prompts = [f"Number {n}?" for n in range(30)]
    assert gencheck.run(healthy, tiny, prompts=prompts, only="case", temperature=0, max_tokens=4).passed
    assert 30 * levels["own prompts"].p_value < SHARES["own prompts"]


def test_the_run_file_of_a_failed_run_does_not_pass(command, files, tmp_path):
    status, out, _ = command("audit", FAILED_RUN, *files.flags)
    assert (status, files.run.findings[0].id) == (1, "rope-base")
    files.assert_agree(status, out)
    assert files.run.engine.target == gencheck.load_run(FAILED_RUN).engine.target
    assert gencheck.audit(FAILED_RUN, written(tmp_path / "log.jsonl", [SOUND] * 9)).findings[0].id == "rope-base"


@pytest.mark.parametrize("path", sorted(SAVED_RUNS.glob("*.json.gz")), ids=lambda path: path.name)
def test_a_saved_failure_stands_without_the_model(path):
    saved = json.loads(gzip.decompress(path.read_bytes()))
    if not saved.get("checks"):
        pytest.skip("It holds only the replies, so an audit would load its model.")
    run = gencheck.audit(path)
    assert {found["id"] for found in saved["findings"] if found["severity"] != "info"} - {"unexplained"} <= set(
        problems(run)
    )
    assert saved["verdict"] != "fail" or run.verdict == "fail"


def test_a_failure_on_redacted_text_stands(tiny_reference, tiny, files):
    with built_in(tiny_reference, "constant-token") as url:
        gencheck.run(url, tiny, prompt="Hi", only="case", temperature=0, precision="32", redact=True, **files.paths)
    for model in (None, tiny):
        assert gencheck.audit(files.paths["out"], model=model).finding("constant-token").severity == "error"


def test_the_run_file_of_a_large_audit_holds_only_a_part(files, tmp_path):
    assert gencheck.audit(written(tmp_path / "log.jsonl", [SOUND] * 1500), **files.paths).passed
    again = gencheck.audit(files.paths["out"])
    assert (again.verdict, again.coverage.not_judged) == ("inconclusive", {"not-kept": 500})
