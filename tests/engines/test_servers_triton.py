from contextlib import closing
from dataclasses import replace

import pytest

from gencheck.engines.transport import Transport
from gencheck.records.errors import GencheckError
from tests.engines.real_servers import ASK, COUNT
from tests.engines.standins.loopback import Answer, event_stream, serve
from tests.engines.standins.models import completions
from tests.engines.standins.opened import opened
from tests.engines.standins.strict_openai import old_vllm
from tests.engines.standins.triton import BLS, ENSEMBLE, FIRST_ENSEMBLE, LLM_API, triton


def answering(answer, deployment=FIRST_ENSEMBLE):
    respond = triton(deployment=deployment)
    return lambda method, path, body: answer if "/generate" in path else respond(method, path, body)


@pytest.mark.parametrize("route", ["", "/v2/models/custom", "/v2/models/custom/versions/1/generate_stream"])
def test_a_model_of_another_name_is_found_in_the_index_or_the_url(route):
    with opened(triton(deployment=replace(ENSEMBLE, name="custom")), route) as engine:
        reply = engine.generate(ASK)
    assert (reply.text, reply.call.url) == ("apple", f"{engine.info.target}/v2/models/custom/generate")
    assert "/v2" not in engine.info.target


def test_a_wrong_model_name_is_answered_with_the_right_one():
    with pytest.raises(GencheckError, match="--served-name to ensemble"), opened(triton(), served_name="other"):
        pass


def test_a_restricted_index_is_not_taken_for_a_missing_key():
    def restricted(method, path, body):
        return Answer({"error": "restricted"}, 403) if method == "POST" else triton()(method, path, body)

    with pytest.raises(GencheckError, match="--served-name to ensemble"), opened(restricted, served_name="other"):
        pass


def test_a_model_of_another_backend_is_refused():
    other = replace(ENSEMBLE, inputs={"text_input": "BYTES", "sampling_parameters": "BYTES"})
    with pytest.raises(GencheckError, match="no model with TensorRT-LLM's"), opened(triton(deployment=other)):
        pass


@pytest.mark.parametrize(
    ("deployment", "name"), [(FIRST_ENSEMBLE, "random_seed"), (ENSEMBLE, "seed"), (LLM_API, "sampling_param_seed")]
)
def test_a_setting_goes_under_the_name_that_the_model_lists(deployment, name):
    with opened(triton(deployment=deployment)) as engine:
        body = engine.generate(COUNT.but(seed=5)).call.body
    assert body[name] == 5
    assert set(body) <= set(deployment.inputs)


def test_it_offers_only_what_the_deployment_has():
    with opened(triton(deployment=FIRST_ENSEMBLE)) as first, opened(triton(deployment=LLM_API)) as newest:
        assert [first.info.can(name) for name in ("stream", "min_p", "stop_token_ids")] == [False, False, True]
        assert [newest.info.can(name) for name in ("stream", "min_p", "stop_token_ids")] == [True, False, False]
        assert (first.info.gives_finish_reason, newest.info.gives_finish_reason) == (False, True)


def test_the_missed_end_token_becomes_end_id():
    with opened(triton(deployment=FIRST_ENSEMBLE)) as engine:
        assert "And once more?" in engine.generate(ASK).text
        cured = engine.generate(ASK.but(stop_token_ids=[2, 0]))
    assert (cured.text, cured.call.body["end_id"]) == ("apple", 2)


def test_a_reply_that_repeats_its_prompt_is_kept_where_the_deployment_does_not_echo():
    with opened(triton(deployment=replace(FIRST_ENSEMBLE, excludes_input=True))) as engine:
        assert engine.generate(COUNT.but(prompt=" and so on")).text == " and so on and so on"


def test_an_echo_that_cannot_be_cut_off_is_not_passed_on_as_output():
    with opened(answering({"text_output": "one, ?, three seven"})) as engine:
        reply = engine.generate(COUNT)
    assert (reply.text, reply.refused) == ("", True)
    assert "exclude_input_in_output" in reply.error


def test_the_first_beam_is_the_reply():
    with opened(answering({"text_output": ["best", "second"]}, BLS)) as engine:
        assert engine.generate(COUNT).text == "best"


def test_an_error_inside_a_stream_is_the_reply():
    with opened(answering(event_stream([{"text_output": "a"}, {"error": "out of memory"}]), ENSEMBLE)) as engine:
        assert "out of memory" in engine.generate(COUNT.but(stream=True)).error


def test_an_openai_server_can_stand_behind_it():
    with (
        serve(old_vllm()) as url,
        opened(triton(completions(url, return_token_ids=None), FIRST_ENSEMBLE)) as engine,
    ):
        assert "And once more?" in engine.generate(ASK).text
        assert engine.generate(ASK.but(stop_token_ids=[2])).text == "apple"


def test_a_route_url_keeps_its_credentials_and_query():
    with closing(Transport("http://me:secret@127.0.0.1:1/v2/models/m?key=1", 1).above("/v2/models/m")) as root:
        assert (root.url, str(root._client.params)) == ("http://127.0.0.1:1", "key=1")
        assert root._client.base_url.password == "secret"
