"""Properties of a watch: every request is counted, only a replay excuses, and an excuse never makes it deaf."""

import json
import random
import threading
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gencheck.checks.base import Judgement, finding
from gencheck.checks.defects.replies import defect_in
from gencheck.judging.tally import Tally
from gencheck.options import Options
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.watch.copies import traffic_in
from gencheck.watch.investigator import Investigator
from gencheck.watch.relay import Copy
from gencheck.watch.settings import Watch
from gencheck.watch.signals import TEXT, Signal
from gencheck.watch.traffic import Seen
from gencheck.watch.watcher import Watcher
from tests.watch.test_alarms import seen
from tests.watch.test_logs import generated

BANGS, SOUND = "!" * 200, "The river flows north through the valley."
CHAT, KEY = "/v1/chat/completions", "made-up-0123456789abcdef"


def events(*texts, last=None):
    deltas = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in texts]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in [*deltas, *[last] * bool(last)])


def finish(reason, index=0, **delta):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": reason}]}


def begun_call(text):
    added = {"type": "response.output_item.added", "item": {"type": "function_call", "name": "say", "call_id": "1"}}
    return events(last=added) + events(last={"type": "response.function_call_arguments.delta", "delta": text})


def whole(text, reason="stop", **message):
    return json.dumps({"choices": [{"finish_reason": reason, "message": {"content": text, **message}}]})


def copy_of(number, response, path=CHAT, status=200, body=None, **ending):
    asked = {"messages": [{"role": "user", "content": f"Question {number}"}]} | (body or {})
    request, ending = bytearray(json.dumps(asked).encode()), ending or {"is_whole": True}
    return Copy(path, request, bytearray(response.encode()), status, **ending)


# How a request may end: the copy's fields, the ledger's entry, and whether its text can be seen.
ENDINGS = {
    "whole": (lambda text: {"response": whole(text)}, "judged", True),
    "left by its client": (lambda text: {"response": events(text) + "data: {", "was_left": True}, "abandoned", True),
    "left before any text": (lambda _: {"response": "", "status": 0, "was_left": True}, "no-reply", False),
    "reset in mid-stream": (lambda text: {"response": events(text), "has_failed": True}, "error", True),
    "closed in mid-stream": (lambda text: {"response": events(text)}, "error", True),
    "reset before any text": (lambda _: {"response": "", "status": 0, "has_failed": True}, "error", False),
    "half a reply": (lambda text: {"response": whole(text)[:30], "has_failed": True}, "error", False),
    "an error event": (lambda text: {"response": events(text, last={"error": "CUDA"})}, "error", True),
    "an error field": (
        lambda text: {"response": events(text) + 'error: {"message": "CUDA"}\n\ndata: [DONE]\n'},
        "error",
        True,
    ),
    "an error that sounds like the client's": (
        lambda t: {"response": events(t, last={"error": "too large"})},
        "error",
        True,
    ),
    "the finish reason error": (lambda text: {"response": events(text, last=finish("error"))}, "error", True),
    "aborted by the engine": (lambda text: {"response": events(text, last=finish("abort"))}, "error", True),
    "Ollama's error": (
        lambda t: {"response": f'{{"response": "{t}", "done": false}}\n{{"error": "CUDA"}}\n'},
        "error",
        True,
    ),
    "a call that is left": (lambda text: {"response": begun_call(text), "was_left": True}, "abandoned", True),
    "a key in its text": (lambda t: {"response": whole(f"{KEY} {t}"), "body": {"issueKey": KEY}}, "judged", True),
    "another route": (lambda text: {"response": json.dumps({"text": text}), "path": "/generate"}, "other-route", True),
    "an unknown route": (lambda _: {"response": "RIFF", "path": "/v2/new"}, "other-route", False),
    "no JSON": (lambda _: {"response": "<html>"}, "unreadable", False),
    "two fields": (lambda _: {"response": '{"response": "a", "output": "b"}'}, "unreadable", False),
    "queued": (lambda _: {"response": '{"status": "queued", "output": []}', "path": "/v1/responses"}, "pending", False),
}


def watched(traffic, **options):
    alarms = []
    run = Watcher(Watch("-", Options(**options)), Listener(), alarms.append).consume(iter(traffic), lambda: None)
    return run, alarms


def relayed(copies):
    return watched(item for copy in copies for item in traffic_in(copy, "http://engine", None))


def ending(name, number, text=SOUND):
    return copy_of(number, **ENDINGS[name][0](text))


@given(st.lists(st.sampled_from(list(ENDINGS)), min_size=1, max_size=90))
@settings(max_examples=15)
def test_every_request_is_counted_once(names):
    run, _ = relayed(ending(name, number) for number, name in enumerate(names))
    expected = [ENDINGS[name][1] for name in names]
    assert +run.coverage.outcomes == {outcome: expected.count(outcome) for outcome in expected}


@pytest.mark.parametrize("name", [name for name, (*_, has_text) in ENDINGS.items() if has_text])
def test_text_that_arrived_is_checked(name):
    run, _ = relayed([*(ending("whole", n) for n in range(200)), *(ending(name, n, BANGS) for n in range(12))])
    assert (run.verdict, bool(run.finding("constant-token"))) == ("fail", True)


@pytest.mark.parametrize("name", [name for name, (_, outcome, _) in ENDINGS.items() if outcome == "error"])
def test_an_engine_that_breaks_off_raises_an_alarm(name):
    _, (alarm,) = relayed([*(ending("whole", n) for n in range(200)), *(ending(name, n) for n in range(12))])
    assert (alarm.alarm.signal, alarm.findings[0].id, alarm.findings[0].blame) == ("errors", "engine-error", "engine")


@pytest.mark.parametrize(
    ("body", "response", "is_right"),
    [
        ({"max_tokens": 0}, whole("", "length"), True),
        ({"max_tokens": 1}, whole("\n", "length"), True),
        ({"max_tokens": 1}, whole("", "length"), True),
        ({"suffix": "return x"}, whole(""), True),
        ({"modalities": ["audio"]}, whole(None, audio={"transcript": SOUND}), True),
        ({"max_tokens": 100}, whole("", "length"), False),
        ({"max_tokens": 1}, whole(""), False),
        ({}, whole("\n"), False),
    ],
)
@pytest.mark.parametrize("source", ["relay", "log"])
def test_a_reply_that_is_rightly_empty_raises_no_alarm(command, tmp_path, source, body, response, is_right):
    if source == "relay":
        assert bool(relayed(copy_of(n, response, body=body) for n in range(12))[1]) != is_right
    else:
        (log := tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Hi"} | body | json.loads(response)))
        assert (command("audit", log)[0] == 1) != is_right


@given(
    st.sampled_from(
        ["Authorization: Bearer {}", "x-api-key: {}", "Cookie: a=1; session={}", "?key={}", "api_key", "headers"]
    ),
    st.sampled_from(["an error", "a long error", "its text", "a stream", "a header"]),
)
def test_a_relayed_key_is_in_nothing_that_is_kept(sent, echoed):
    body = {"api_key": {"api_key": KEY}, "headers": {"tools": [{"headers": {"Authorization": f"Bearer {KEY}"}}]}}
    response, status = {
        "an error": (json.dumps({"error": {"message": f"no backend for {KEY}"}}), 500),
        "a long error": ("x" * 180 + KEY, 500),
        "a stream": (events(KEY[:12], KEY[12:]), 200),
    }.get(echoed, (whole(f"It is {KEY}."), 200))
    copy = copy_of(0, response, status=status, body=body.get(sent))
    copy.headers = {"x-served-by": KEY} if echoed == "a header" else {}
    copy.query = sent.format(KEY)[1:] if sent.startswith("?") else ""
    copy.request_headers = [tuple(sent.format(KEY).split(": "))] if ": " in sent else []
    assert KEY[:14] not in repr(traffic_in(copy, "http://engine", None))


@pytest.mark.parametrize(("before", "after"), [(100, 0), (100, 500), (0, 500)])
def test_too_few_broken_replies_for_an_alarm_are_no_pass(before, after):
    texts = [SOUND] * before + [BANGS] * 7 + [SOUND] * after
    run, alarms = relayed(ending("whole", number, text) for number, text in enumerate(texts))
    assert (run.verdict, alarms) == ("inconclusive", [])


def test_each_choice_of_a_stream_is_a_reply():
    first, second = events(SOUND, last=finish("stop")), events(last=finish(None, 1, reasoning_content=BANGS))
    run, _ = relayed([copy_of(0, first + second + events(last=finish("length", 1)))])
    assert (run.coverage.asked, run.findings[0].id) == (2, "constant-token")
    assert relayed([copy_of(0, first + second, has_failed=True)])[0].coverage.count("error") == 2


@pytest.mark.parametrize("silent", [{"status": 0, "was_left": True}, {"status": 502, "is_whole": True}])
def test_an_engine_that_has_gone_silent_is_no_pass(silent):
    run, alarms = relayed([*(ending("whole", n) for n in range(300)), *(copy_of(n, "", **silent) for n in range(20))])
    assert (run.verdict, alarms) == ("inconclusive", [])


def test_a_short_watch_that_could_not_keep_its_replies_is_no_pass(monkeypatch):
    monkeypatch.setattr("gencheck.watch.traffic.MOST_KEPT_BYTES", 1000)
    run, _ = relayed(ending("whole", n, BANGS if n < 7 else SOUND) for n in range(50))
    assert run.verdict == "inconclusive"


@pytest.mark.parametrize("field", [{"openaiApiKey": KEY}, {"api_base": f"https://me:{KEY}@example.org"}])
def test_a_key_under_another_name_is_hidden_too(field):
    assert KEY not in repr(traffic_in(copy_of(0, whole(SOUND), body=field), "http://engine", None))


@pytest.mark.parametrize(("sent", "echo"), [({"headers": {"x-api-key": KEY}}, KEY), ({}, f"Bearer {KEY}")])
def test_a_key_that_a_logged_error_quotes_is_hidden(command, files, tmp_path, sent, echo):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Hi", "error": f"HTTP 500 for {echo}"} | sent))
    status, *said = command("audit", log, *files.flags)
    assert (status, KEY in f"{said}{files.text}") == (1, False)


def test_one_broken_reply_again_and_again_is_no_pass():
    run, _ = relayed([*(ending("whole", n) for n in range(100)), *[ending("whole", 0, BANGS)] * 50])
    assert run.verdict == "inconclusive"


def first_alarm(kinds):
    """Each reply is sound, the model's own loop, or broken; each kind may lie in a slice of its own."""
    signal = Signal(TEXT)
    for number, kind in enumerate(kinds, 1):
        signal.add(seen(number, model="small" if kind == "loop" else "large"), kind != "sound")
        while suspicion := signal.suspicion:
            suspects, looked_into = suspicion.suspects, [*suspicion.evidence, *suspicion.others]
            for each, score in looked_into:
                each.is_excused = bool(score) and each.labels["model"] == "small"
            if suspects == suspicion.suspects or signal.count_the_unexcused(looked_into):
                return number
            signal.settle(is_raised=False)
    return None


@given(st.integers(0, 99), st.floats(0.06, 0.6), st.floats(0.2, 0.4))
@settings(max_examples=15)
def test_the_models_own_loops_neither_raise_an_alarm_nor_hide_one(seed, loops, broken):
    draw = random.Random(seed).choices
    healthy = draw(["loop", "broken", "sound"], [loops, 0.01, 0.99 - loops], k=2000)
    faulty = draw(["loop", "broken", "sound"], [loops, broken, 1 - loops - broken], k=600)
    assert (first_alarm(healthy + faulty) or 0) > len(healthy)


def test_replies_that_come_while_a_suspicion_is_looked_into_still_count():
    signal, numbers = Signal(TEXT), count(1)
    while not signal.suspicion:
        signal.add(seen(next(numbers)), 1)
    signal.suspicion.is_closed = True
    for _ in range(10):
        signal.add(seen(next(numbers)), 1)
    signal.settle(is_raised=False)
    assert len(signal.suspicion.suspects) == 10


@pytest.fixture(scope="module")
def own_loops(tiny_reference):
    replies = map(exchange_of, generated(tiny_reference, 3000, temperature=0, tokens=120))
    loops = (exchange for exchange in replies if defect_in(exchange))
    return [next(loops) for _ in range(9)]


def exchange_of(record):
    request = Request.raw(record["prompt"], temperature=0, max_tokens=record["max_tokens"])
    return Exchange(id="", request=request, reply=Reply(text=record["output"], finish_reason="length"))


CUT_CALL = Reply(calls=[{"name": "weather", "arguments": '{"city": "Par'}], tool_calls=True, finish_reason="tool_calls")
UNREPLAYABLE = {
    "no prompt": lambda n: (Request(), Reply(text=BANGS)),
    "a bad image": lambda n: (
        Request.chat(f"What is {n}?").adding_images(["data:image/png;base64,AAAA"]),
        Reply(text=BANGS),
    ),
    "a cut call": lambda n: (Request.chat(f"Weather in {n}?", temperature=0), CUT_CALL.model_copy()),
}


def looked_into(tiny, exchanges):
    alarms, signal = [], Signal(TEXT)
    watch = Watch("-", Options(model=tiny, raw=True, precision="32", time_budget=0.1))
    investigator = Investigator(watch, Listener(), threading.RLock(), alarms.append)
    for number, exchange in enumerate(exchanges, 1):
        signal.add(Seen(exchange.model_copy(update={"id": f"reply-{number}"}), number=number), 1)
        if number % 9 == 0:
            investigator.look_into(signal, is_last=True)
    return [alarm.alarm.first_reply for alarm in alarms], investigator.excused


@pytest.mark.parametrize("kind", UNREPLAYABLE)
def test_what_cannot_be_replayed_is_not_excused(tiny, kind):
    exchanges = [Exchange(id="", request=request, reply=reply) for request, reply in map(UNREPLAYABLE[kind], range(9))]
    assert looked_into(tiny, exchanges) == ([1], 0)


@pytest.mark.slow
def test_what_a_replay_excuses_leaves_the_alarm_as_keen(tiny, own_loops):
    broken = [Exchange(id="", request=Request(), reply=Reply(text=BANGS))] * 9
    assert looked_into(tiny, own_loops + broken) == ([10], 9)


def test_a_new_precision_gets_a_limit_from_as_many_replies(tiny, tiny_reference):
    investigator = Investigator(Watch("-", Options(model=tiny, raw=True)), Listener(), threading.RLock(), print)
    investigator.loader.start(EngineInfo())
    replays, limits = investigator.replays, []
    records = list(generated(tiny_reference, 10, temperature=0))
    for _ in range(2):
        for record in records:
            replays.of([Seen(exchange_of(record))], EngineInfo(precision="4"))
        limits.append(replays.inputs.calibration.warn_at)
        replays.start_afresh()
    assert limits[0] == pytest.approx(limits[1])


_JUDGEMENTS = st.builds(
    lambda ids, outcome: Judgement(
        "{} replies",
        [finding(name, "", [], out_of=9) for name in ids],
        counts=(9,) * (outcome == "made"),
        outcome=outcome,
    ),
    st.sets(st.sampled_from(["temperature", "loop", "unexplained"])),
    st.sampled_from(["made", "skipped", "inconclusive"]),
)


@given(st.lists(_JUDGEMENTS, min_size=1, max_size=5))
def test_merging_tallies_loses_no_error_and_no_doubt(judgements):
    merged = sum((Tally(judgements={"check": each}) for each in judgements), Tally()).judgements["check"]
    assert sorted(f.id for f in merged.findings) == sorted({f.id for each in judgements for f in each.findings})
    assert (merged.outcome == "inconclusive") == any(each.outcome == "inconclusive" for each in judgements)
