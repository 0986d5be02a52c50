"""A stream that lacks characters: lost in decoding, or another choice at a near tie?"""

import pytest

import gencheck
from gencheck.engines.base import Engine
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply

SPACED, JOINED = "Oui ! Non ? Ah , bon . Oui !", "Oui ! Non ?Ah , bon . Oui !"


class TwoForms(Engine):
    def __init__(self, whole, streamed):
        self.info = EngineInfo(target="two forms", offers={"native": ["prompt", "temperature", "max_tokens", "stream"]})
        self.whole, self.streamed = whole, streamed

    def generate(self, request):
        text, ids = self.streamed if request.settings.stream else self.whole
        return Reply(text=text, token_ids=ids, finish_reason="length")


@pytest.mark.parametrize(
    ("whole", "streamed", "is_a_fault"),
    [
        ((SPACED, [1, 2, 3]), (JOINED, [1, 2, 3]), True),
        ((SPACED, [1, 2, 3]), (JOINED, [1, 9, 3]), False),
        ((SPACED, None), (JOINED, None), False),
        (("one\n\ntwo three", None), ("one\ntwo three", None), False),
        (("🌻 🦊 🌻 🦊 🌻 🦊", None), ("🌻🦊🌻🦊🌻", None), False),
        (("🎈🐙 is what I see", None), ("is what I see", None), True),
        (("猫が窓辺で眠る。", None), ("猫が\ufffd辺で眠る。", None), True),
        (("one\u2028two three", None), ("onetwo three", None), True),
    ],
)
def test_only_what_no_near_tie_could_do_is_a_fault_without_the_model(whole, streamed, is_a_fault):
    run = gencheck.run(TwoForms(whole, streamed), only="streams")
    assert bool(run.finding("stream-mismatch")) == is_a_fault
    assert next(check.status for check in run.checks if check.name == "streams") == ("fail" if is_a_fault else "pass")
