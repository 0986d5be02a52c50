"""Runs against a baseline, on engines of every shape."""

import json
import re
from itertools import count

import pytest

import gencheck
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Reply
from tests.playback import RECORDED, WORDS, Playback
from tests.tiny import problems

END = b"<|im_end|>"


def stripped(request, pieces):
    return [b"".join(pieces).strip()]


def with_a_line_end(request, pieces):
    return [*pieces, b"\n"]


def chats_only(request, pieces):
    return pieces if request.messages else Reply(error="HTTP 404: not found", refused=True)


def wrong_from(row, words=WORDS):
    return lambda request, pieces: (pieces[:row] + words * 64)[: len(pieces)]


def on_chats(spoil):
    return lambda request, pieces: spoil(request, pieces) if request.messages else pieces


@pytest.mark.parametrize(("noise", "precision"), [(0.0, "32"), (0.08, "8"), (0.55, None)])
@pytest.mark.parametrize("says_why", [True, False])
@pytest.mark.parametrize("spoil", [None, stripped, with_a_line_end])
def test_a_healthy_engine_passes_however_it_trims_its_text(noise, precision, says_why, spoil):
    run = gencheck.run(Playback(noise, spoil, says_why=says_why), baseline=RECORDED, precision=precision)
    assert (run.verdict, problems(run)) == ("pass", [])
    assert run.noise.tokens > 600
    reached, stored = map(int, re.findall(r"\d+", next(check.note for check in run.checks if check.name == "path")))
    assert 600 < reached <= stored


def test_a_fault_that_a_baseline_cannot_name_is_referred_to_the_model():
    assert gencheck.run(Playback(1.5), baseline=RECORDED).findings[0].fix.startswith("Run it with --model in place of")


@pytest.mark.parametrize(("file", "shown"), [("my models/a;b.gguf", "'my models/a;b.gguf'"), (None, "FILE.gguf")])
def test_a_command_in_a_fix_names_the_engines_file_and_the_model(file, shown):
    engine = Playback(1.5)
    engine.info.weight_file, engine.info.remedies = file, {"unexplained": "gencheck lint {weight_file} --model {model}"}
    run = gencheck.run(engine, baseline=RECORDED)
    assert run.findings[0].fix.endswith(f"gencheck lint {shown} --model {engine.baseline.model}")


def test_causes_that_were_not_tried_are_not_listed_as_passed():
    checks = {check.name: check for check in gencheck.run(Playback(), baseline=RECORDED).checks}
    assert (checks["causes"].status, checks["other causes"].status) == ("pass", "skipped")
    assert "layers" in checks["other causes"].note
    assert "layers" not in checks["causes"].note


def test_what_lies_past_a_fork_is_not_given_as_the_models_view(tmp_path):
    (base := tmp_path / "base.json").write_text(json.dumps(json.loads(RECORDED.read_text()) | {"is_chat_model": False}))
    run = gencheck.run(Playback(0.08), baseline=base)
    (note,) = run.findings
    assert (note.id, run.verdict) == ("run-on", "pass")
    assert note.params["value"] < 0.5
    assert note.evidence.out_of <= len(Playback().baseline.paths)


@pytest.mark.parametrize("engine", [Playback(0.08, chats_only), Playback(0.08, takes=["messages"])])
def test_raw_prompts_are_not_judged_as_chats(engine):
    run = gencheck.run(engine, baseline=RECORDED, precision="8")
    assert (run.verdict, problems(run), len(run.exchanges)) == ("pass", [], 12)


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (Playback(stops=False), "eos-suppressed"),
        (Playback(stops=False, says_why=False, takes=["prompt"]), "eos-suppressed"),
        (Playback(spoil=lambda request, pieces: (pieces + [END] * 64)[: request.settings.max_tokens]), "eos-padding"),
        (Playback(0.08, on_chats(wrong_from(0))), "unexplained"),
        (Playback(0.08, on_chats(lambda *_: Reply(error="HTTP 500: no template"))), "engine-error"),
        (Playback(0.02, wrong_from(12)), "unexplained"),
        (Playback(0.0, wrong_from(35)), "unexplained"),
        (Playback(0.5, off_path=[b"#"]), "constant-token"),
        (Playback(1.5), "unexplained"),
    ],
)
def test_putting_an_engine_back_on_the_path_hides_no_fault(engine, expected):
    run = gencheck.run(engine, baseline=RECORDED)
    assert (run.verdict, problems(run)[0]) == ("fail", expected)


def test_a_reply_that_ends_at_once_in_the_middle_of_a_path_is_not_called_empty():
    def ends_when_resumed(request, pieces):
        return pieces if request.settings.max_tokens > 12 else Reply(finish_reason="stop")

    assert problems(gencheck.run(Playback(0.3, ends_when_resumed), baseline=RECORDED)) == ["early-stop"]


@pytest.mark.parametrize("obeys", [True, False])
def test_a_fix_is_called_a_cure_only_if_it_is_one(obeys):
    def goes_on(request, pieces):
        has_ended = len(pieces) < request.settings.max_tokens
        return [*pieces, END, *WORDS[:5]] if has_ended and not (obeys and request.settings.stop) else pieces

    run = gencheck.run(Playback(spoil=goes_on, takes=["prompt", "messages", "stop"]), baseline=RECORDED)
    assert (problems(run), run.findings[0].fix_trial.cured) == (["eos-ignored"], obeys)


def test_little_of_the_path_is_no_pass():
    number = count()
    busy = Playback(spoil=lambda _, pieces: pieces if next(number) < 2 else Reply(error="HTTP 400: no", refused=True))
    runs = [gencheck.run(engine, baseline=RECORDED) for engine in (busy, Playback(1.5, takes=["messages"], seed=1))]
    assert [run.verdict for run in runs] == ["inconclusive"] * 2
    assert all(any(c.name == "path" and c.status == "skipped" for c in run.checks) for run in runs)


@pytest.mark.parametrize(
    "damage",
    [
        lambda baseline: baseline["noise"].pop("4"),
        lambda baseline: baseline["noise"].update({"8": float("nan")}),
        lambda baseline: baseline["pieces"].clear(),
        lambda baseline: baseline["paths"][1]["shifts"].clear(),
        lambda baseline: baseline["paths"][1]["resumable"].append(99),
    ],
)
def test_a_damaged_baseline_is_refused(damage, tmp_path):
    damage(baseline := json.loads(RECORDED.read_text()))
    (tmp_path / "baseline.json").write_text(json.dumps(baseline))
    with pytest.raises(GencheckError, match="is a damaged baseline"):
        gencheck.run(Playback(), baseline=tmp_path / "baseline.json")


def test_a_quantised_file_of_the_same_model_is_not_another_model():
    assert gencheck.run(Playback(), "models/SmolLM2-135M-Instruct-Q4_K_M.gguf", baseline=RECORDED).passed
    with pytest.raises(GencheckError, match="record one for this model"):
        gencheck.run(Playback(), "HuggingFaceTB/SmolLM2-135M", baseline=RECORDED)
