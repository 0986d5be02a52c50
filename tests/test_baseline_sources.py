"""Baselines from a trusted engine that gives nothing but text."""

import random

import pytest

import gencheck
from gencheck.baseline.from_engine import record_engine
from gencheck.engines.base import Engine
from gencheck.options import Options
from gencheck.records.baseline import save_baseline
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Reply
from tests.playback import WORDS
from tests.tiny import problems

LONG_ANSWER = "It is so." + b"".join(WORDS[:40]).decode()


class Writer(Engine):
    """Each word follows from the text so far. It gives no finish reason, as most scripts do not."""

    info = EngineInfo(
        target="writer", offers={"native": ["prompt", "messages", "temperature", "max_tokens", "logprobs"]}
    )

    def __init__(self, answer="It is so.", strays=0.0, spoil=lambda request: None):
        self.answer, self.strays, self.spoil, self.random = answer, strays, spoil, random.Random(0)

    def generate(self, request):
        if request.messages:
            return Reply(text=self.answer)
        text = request.prompt
        for _ in range(request.settings.max_tokens):
            text += (self.random if self.random.random() < self.strays else random.Random(text)).choice(WORDS).decode()
        return self.spoil(request) or Reply(text=text.removeprefix(request.prompt))


def on_most(reply):
    return Writer(spoil=lambda request: reply if len(request.prompt) % 3 else None)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    refuses_logprobs = Writer(
        spoil=lambda r: Reply(error="HTTP 400: no", refused=True) if r.settings.logprobs else None
    )
    save_baseline(
        record_engine(refuses_logprobs, Options(), Listener()), path := tmp_path_factory.mktemp("b") / "b.json"
    )
    return path


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (Writer(), []),
        (Writer(strays=0.25), []),
        (Writer("It is so.<|im_end|>"), []),
        (Writer(strays=0.7), ["unexplained"]),
        (Writer(LONG_ANSWER), ["eos-suppressed"]),
        (Writer(LONG_ANSWER.replace(".", ".<|im_end|>")), ["eos-ignored"]),
    ],
)
def test_what_a_baseline_without_logprobs_tells(recorded, engine, expected):
    run = gencheck.run(engine, baseline=recorded)
    assert (run.verdict, problems(run)) == ("fail" if expected else "pass", expected)


@pytest.mark.parametrize(
    ("engine", "why"),
    [
        (Writer(LONG_ANSWER), "it never stops"),
        (Writer("It is so.<|im_end|> And then it went on."), "or add --model if it serves a base model"),
        (Writer(strays=0.4), "of its own greedy tokens"),
        (
            on_most(Reply(text=" a\ufffd\ufffd b\ufffd c")),
            "bytes that make no character; check it with gencheck run[.]",
        ),
        (on_most(Reply(text="")), "a reply is empty"),
        (on_most(Reply(error="HTTP 500: broken")), "HTTP 500"),
    ],
)
def test_a_broken_engine_is_not_trusted(engine, why):
    with pytest.raises(GencheckError, match=why):
        record_engine(engine, Options(), Listener())
