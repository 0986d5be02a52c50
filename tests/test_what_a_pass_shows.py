"""A check passes only if it exercised what it names, and a headline claims only what was judged."""

import shutil
import threading
from pathlib import Path

import pytest

import gencheck
from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.events import Listener
from gencheck.records.exchange import Reply
from gencheck.reports.text import headline
from rig.ggufs import gguf_file
from rig.loopback import proxy
from rig.servers import llama_server
from tests import families
from tests.tiny import built_in, make_model, problems, reference_of
from tests.watch.test_logs import generated, lines


class Altered(Engine):
    """The built-in engine, with `change` made to each reply."""

    def __init__(self, url, change=lambda request, reply: None):
        self._engine, self._change = open_engine(url, EngineOptions()), change
        self.info = self._engine.info

    def generate(self, request):
        reply = self._engine.generate(request)
        return self._change(request, reply) or reply


def outcome_of(name, target, model, **options):
    run = gencheck.run(target, model, only=name, **options)
    check = next(check for check in run.checks if check.name == name)
    assert (run.verdict == "pass") == (check.status == "pass")
    return "not shown" if check.note.startswith("not shown") else check.status


def with_llama(*flags):
    return llama_server(families.gguf_of("llama"), "-c", "4096", *flags)


@pytest.mark.parametrize(
    ("cached", "expected"), [(None, "not shown"), (0, "not shown"), (5, "not shown"), (384, "pass")]
)
def test_the_cache_passes_only_with_a_hit(healthy, tiny, cached, expected):
    assert (
        outcome_of("cache", Altered(healthy, lambda _, reply: setattr(reply, "cached_tokens", cached)), tiny)
        == expected
    )


@pytest.mark.parametrize(
    ("block", "is_busy", "expected"), [(128, False, "pass"), (400, False, "pass"), (128, True, "not shown")]
)
def test_a_hit_is_read_from_counters_that_other_clients_share(healthy, tiny, block, is_busy, expected):
    counts, known = [0, 0], set()

    def count(request, reply):
        start, tokens = request.text[:200], reply.prompt_tokens or 0
        counts[0] += 1000 if is_busy else tokens // block * block * (start in known)
        counts[1] += tokens + 1000 * is_busy
        known.add(start)

    engine = Altered(healthy, count)
    engine.info.cache_block, engine.cache_counts = block, lambda: tuple(counts)
    assert outcome_of("cache", engine, tiny) == expected


@pytest.mark.parametrize(("caches", "expected"), [(True, "pass"), (False, "not shown")])
def test_llama_server_shows_its_hits(caches, expected):
    with with_llama() as url, proxy(url, lambda body: body.update(cache_prompt=caches)) as front:
        assert outcome_of("cache", front, families.folder_of("llama")) == expected


@pytest.mark.parametrize("window", [380, 400, 420, 440])
def test_a_fault_that_comes_with_length_is_not_laid_on_the_cache(tiny, tiny_reference, window):
    with built_in(tiny_reference, f"prompt-truncated={window}") as url:
        assert not gencheck.run(url, tiny, only="cache").finding("cache")


def test_an_engine_that_takes_turns_does_not_pass_for_concurrency(healthy, tiny):
    engine, turn = Altered(healthy), threading.Lock()
    at_once = engine.generate

    def in_turn(request):
        with turn:
            return at_once(request)

    engine.generate = in_turn
    assert outcome_of("concurrency", engine, tiny) == "not shown"


def test_a_length_that_the_engine_did_not_take_whole_is_not_claimed(healthy, tiny):
    def count_short(_, reply):
        reply.prompt_tokens, reply.prompt_ids = min(reply.prompt_tokens, 600), None

    run = gencheck.run(Altered(healthy, count_short), tiny, only="length")
    note = next(check.note for check in run.checks if check.name == "length")
    assert 500 < int(note.split()[2]) < 600


def test_longropes_harmless_note_does_not_turn_the_length_check_off(tmp_path):
    def model(name, short):
        rope = {"rope_type": "longrope", "short_factor": short, "long_factor": long, "factor": 4.0}
        (folder := tmp_path / name).mkdir()
        return make_model(folder, rope=rope | {"original_max_position_embeddings": 256})

    long = [1, 1.5, 2, 3, 4, 4, 4, 4]
    with built_in(reference_of(model("engine", long)), "attention-window=400") as url:
        run = gencheck.run(url, model("declared", [1.0] * 8), precision="32", only="length")
    failed = [check.name for check in run.checks if check.status == "fail"]
    assert (run.finding("rope-scale").severity, failed) == ("info", ["length"])


def test_a_server_that_ignores_stream_and_logprobs_does_not_pass_for_streams(healthy, tiny):
    with proxy(healthy, lambda body: body.update(stream=False, logprobs=None, top_logprobs=None)) as url:
        assert outcome_of("streams", url, tiny) == "not shown"


def test_stop_strings_that_no_reply_came_to_do_not_pass(healthy, tiny):
    def fork(request, _):
        return Reply(text="Another reply.", finish_reason="stop") if request.settings.stop else None

    assert outcome_of("stops", Altered(healthy, fork), tiny) == "not shown"


def test_a_stream_that_sends_the_start_of_a_stop_string(healthy, tiny):
    def leak(request, reply):
        if request.settings.stream and request.settings.stop and reply.finish_reason == "stop":
            reply.text += request.settings.stop[0][:-1]

    assert problems(gencheck.run(Altered(healthy, leak), tiny, only="stops")) == ["stream-mismatch"]


@pytest.mark.slow
@pytest.mark.parametrize(("build", "expected"), [(6191, {"stream-mismatch", "stop-string"}), (None, set())])
def test_the_streamed_stop_strings_that_llama_cpp_shipped(build, expected):
    with llama_server(gguf_file(), "--jinja", build=build) as url:
        run = gencheck.run(url, baseline=Path(__file__).parent / "data" / "formats" / "baseline-1.json", only="stops")
    assert {finding.id for finding in run.findings if finding.severity == "error"} == expected


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty"])
@pytest.mark.parametrize("is_reported", [True, False])
def test_a_small_default_penalty_is_named_with_its_own_fix(name, is_reported):
    flag = f"--{name.replace('_', '-')}"
    with with_llama(*[flag, "0.15"] * is_reported) as url:
        default = proxy(url, lambda body: is_reported or body.setdefault(name, 0.15))
        with default as front:
            found = gencheck.run(front, families.folder_of("llama"), depth="quick", precision="4").finding(
                "repetition-penalty"
            )
    assert (found.severity, found.params["parameter"], flag in found.fix) == ("warning", name, True)
    assert found.params["value"] == pytest.approx(0.15, abs=0.05)


def test_sampled_replies_alone_do_not_earn_the_full_headline(healthy, tiny, tiny_reference, tmp_path):
    (log := tmp_path / "log.jsonl").write_text(lines(generated(tiny_reference, 12)))
    sampled, live = gencheck.audit(log, model=tiny, raw=True), gencheck.run(healthy, tiny, depth="quick")
    assert (sampled.verdict, live.verdict) == ("pass", "pass")
    assert ["what the model should" in headline(run) for run in (sampled, live)] == [False, True]


def test_a_run_can_be_sent_to_a_process_without_torch(healthy, tiny):
    assert type(gencheck.run(healthy, tiny, depth="quick").versions["torch"]) is str


def test_lint_without_the_sources_weights_is_inconclusive(command, tmp_path):
    shutil.copytree(
        families.folder_of("llama"), source := tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors")
    )
    status, out, _ = command("lint", families.gguf_of("llama"), "--model", source)
    assert (status, "hf download" in " ".join(out.split())) == (3, True)


class Interrupting(Listener):
    def found(self, finding):
        raise KeyboardInterrupt


@pytest.mark.parametrize("fault", ["constant-token", "rope-base"])
def test_an_interrupted_run_keeps_what_it_announced(tiny, tiny_reference, files, fault):
    with built_in(tiny_reference, fault) as url:
        run = gencheck.run(url, tiny, listener=Interrupting(), **files.paths)
    assert (run.verdict, run.was_cancelled, problems(run), problems(files.run)) == ("fail", True, [fault], [fault])


def test_so_does_an_audit(tiny, tiny_reference, files, tmp_path):
    (log := tmp_path / "log.jsonl").write_text(lines(generated(tiny_reference, 12, "rope-base", temperature=0)))
    run = gencheck.audit(log, model=tiny, raw=True, listener=Interrupting(), **files.paths)
    assert (run.verdict, run.was_cancelled, problems(files.run)) == ("fail", True, ["rope-base"])


@pytest.mark.parametrize(("temperature", "sampled"), [(0.8, 2), (0.3, 6), (0.15, 24)])
def test_a_log_without_temperatures_accuses_no_healthy_engine(tiny, tiny_reference, tmp_path, temperature, sampled):
    records = [
        *generated(tiny_reference, 24 - sampled, temperature=0),
        *generated(tiny_reference, sampled, temperature=temperature, start=50),
    ]
    (log := tmp_path / "log.jsonl").write_text(lines(record | {"temperature": None} for record in records))
    assert gencheck.audit(log, model=tiny, raw=True, precision="fp16", time_budget=1).verdict != "fail"


def test_an_audit_keeps_a_bounded_number_of_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("gencheck.auditing.audit.KEPT_BYTES", 10**5)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 50_000}}
    records = [
        {"messages": [{"role": "user", "content": [image]}], "output": text}
        for text in ["A cat."] * 40 + ["!" * 200] * 40
    ]
    (log := tmp_path / "log.jsonl").write_text(lines(records))
    run = gencheck.audit(log)
    assert (run.coverage.judged, len(run.exchanges)) == (80, 4)
    assert run.findings[0].example in [exchange.id for exchange in run.exchanges]
