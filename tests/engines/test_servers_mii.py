import threading
import time

import pytest

from gencheck.records.errors import GencheckError
from tests.engines.real_servers import ASK, COUNT, HOT
from tests.engines.standins.mii import DEPLOYMENT, mii_gateway, mii_openai
from tests.engines.standins.models import END_OF_TEXT, END_OF_TURN, scripted
from tests.engines.standins.opened import opened

ROUTE = f"/mii/{DEPLOYMENT}"
both = pytest.mark.parametrize(("stand_in", "route"), [(mii_gateway, ROUTE), (mii_openai, "")])


@both
def test_the_missed_end_token_is_sent_by_name(stand_in, route):
    with opened(stand_in(eos=END_OF_TEXT), route) as engine:
        assert END_OF_TURN in engine.generate(ASK).text
        cured = engine.generate(ASK.but(stop_tokens=[END_OF_TURN, END_OF_TEXT]))
    assert (cured.text, cured.finish_reason, cured.call.body["stop"]) == ("apple", "stop", END_OF_TURN)
    assert [engine.info.can(name) for name in ("stop_tokens", "stop", "stop_token_ids")] == [True, False, False]


@both
def test_mixed_settings_take_turns(stand_in, route):
    running, batches = [], []

    def slow(prompt, settings):
        running.append(str(settings))
        batches.append(set(running))
        time.sleep(0.03)
        running.remove(str(settings))
        return scripted(prompt, settings)

    with opened(stand_in(slow), route) as engine:
        replies = engine.generate_together([COUNT, HOT, COUNT.but(stop=[","])] * 2)
    assert [reply.error for reply in replies] == [None] * 6
    assert {len(batch) for batch in batches} == {1}


@both
def test_equal_settings_are_in_flight_together(stand_in, route):
    meeting = threading.Barrier(2, timeout=10)

    def meet(prompt, settings):
        meeting.wait()
        return scripted(prompt, settings)

    with opened(stand_in(meet), route) as engine:
        assert [reply.finish_reason for reply in engine.generate_together([COUNT, ASK])] == ["length", "stop"]


def test_a_stream_is_read_to_its_end():
    with opened(mii_openai()) as engine:
        assert engine.generate(COUNT.but(stream=True, abort_after=1)).finish_reason == "length"


def test_the_gateway_answers_whole_when_a_stream_is_asked_for():
    with opened(mii_gateway(), ROUTE) as engine:
        assert engine.generate(ASK.but(stream=True)).text == "apple"


@pytest.mark.parametrize(("model", "name"), [("org/phi", "org/phi-mii-deployment"), ("./phi/", "phi-mii-deployment")])
def test_the_usual_deployment_name_is_found(model, name):
    with opened(mii_gateway(deployment=name), model=model) as engine:
        assert (engine.info.served_name, engine.generate(ASK).text) == (name, "apple")


@pytest.mark.parametrize("route", ["", "/mii/other"])
def test_an_unknown_deployment_asks_for_the_whole_url(route):
    with pytest.raises(GencheckError, match="/mii/DEPLOYMENT_NAME"), opened(mii_gateway(), route, model="org/phi"):
        pass
