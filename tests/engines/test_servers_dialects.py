"""The ways in which servers differ from plain OpenAI."""

import json

import pytest

from tests.engines.real_servers import ASK, CHAT, COUNT, HOT
from tests.engines.standins.captured import replay
from tests.engines.standins.loopback import Answer, Log
from tests.engines.standins.mlx_lm import mlx_lm
from tests.engines.standins.opened import opened
from tests.engines.standins.sglang import sglang
from tests.engines.standins.strict_openai import old_vllm, trtllm_serve
from tests.engines.standins.tgi import tgi


def test_old_vllm_gives_prompt_ids_through_its_tokenize_route():
    with opened(old_vllm()) as engine:
        reply = engine.generate(COUNT)
    assert (len(reply.prompt_ids), reply.token_ids, engine.info.context_limit) == (12, None, 8192)


def test_an_older_vllm_is_sent_and_offered_less():
    with opened(old_vllm(version="0.4.2")) as engine:
        assert "stream_options" not in engine.generate(COUNT.but(stream=True)).call.body
        assert (engine.info.can("min_tokens"), engine.info.can("json_schema")) == (True, False)


def test_vllm_built_from_source_is_judged_by_its_fields():
    real = replay("vllm")
    with opened(lambda *call: {"version": "0.1.dev1"} if call[1] == "/version" else real(*call)) as engine:
        assert engine.generate(ASK).token_ids[-1] == 2
        assert engine.info.can("json_schema")


def test_ids_that_a_stream_gives_only_in_part_are_dropped():
    real = replay("vllm")

    def lossy(method, path, body):
        answer = real(method, path, body)
        return Answer(answer.body.split("\n\n", 1)[1]) if body and body.get("stream") else answer

    with opened(lossy) as engine:
        reply = engine.generate(ASK.but(stream=True))
    assert (reply.error, reply.token_ids) == (None, None)


@pytest.mark.parametrize("stand_in", [old_vllm, trtllm_serve, sglang, tgi])
@pytest.mark.parametrize("top_k", [0, -1])
def test_sampling_with_no_top_k_is_accepted(stand_in, top_k):
    with opened(stand_in()) as engine:
        replies = [engine.generate(request.but(top_k=top_k, temperature=1.0)) for request in (COUNT, CHAT)]
    assert [reply.text[:9] for reply in replies] == [" a sample"] * 2


def test_trtllm_serve_is_made_greedy_by_top_k():
    with opened(trtllm_serve()) as engine:
        body = engine.generate(COUNT).call.body
    assert (body["top_k"], "temperature" in body) == (1, False)


@pytest.mark.parametrize("respond", [sglang(), sglang(incremental_streaming_output=True), tgi()])
@pytest.mark.parametrize("stream", [None, True])
def test_a_native_route_gives_ids_and_logprobs_with_the_end_token(respond, stream):
    with opened(respond) as engine:
        reply = engine.generate(ASK.but(stream=stream, logprobs=True, min_p=None, presence_penalty=None))
    assert (reply.text, reply.finish_reason, reply.token_ids[1:]) == ("apple", "stop", [2])
    assert (len(reply.logprobs), reply.logprobs[0].text) == (2, "apple")


def test_sglang_offers_a_seed_only_where_it_acts():
    with opened(sglang()) as usual, opened(sglang(enable_deterministic_inference=True)) as seeded:
        assert (usual.info.can("seed"), seeded.info.can("seed")) == (False, True)
        assert "sampling_seed" not in usual.generate(HOT).call.body["sampling_params"]
        assert seeded.generate(HOT).call.body["sampling_params"]["sampling_seed"] == 1


def test_min_p_never_reaches_a_deterministic_sglang():
    with opened(log := Log(sglang(enable_deterministic_inference=True))) as engine:
        assert not engine.info.can("min_p")
        assert engine.generate(HOT.but(min_p=0.7)).refused
    assert [call for call in log.calls if call[0] == "POST"] == []


def test_an_adapter_is_asked_for_on_the_native_route_too():
    real, cards = (
        sglang(),
        [{"id": name, "owned_by": "sglang", "parent": parent} for name, parent in (("m", None), ("a", "m"))],
    )
    for name, adapter in (("m", None), ("a", "a")):
        with opened(
            lambda *call: {"data": cards} if call[1] == "/v1/models" else real(*call), served_name=name
        ) as engine:
            assert engine.generate(COUNT).call.body.get("lora_path") == adapter
    for name in (None, "a"):
        with opened(tgi(), served_name=name) as engine:
            assert engine.generate(COUNT).call.body["parameters"].get("adapter_id") == name


@pytest.mark.parametrize("cached", [[], ["some/model"], ["some/model", "other/model"]])
def test_mlx_lm_is_not_made_to_load_another_model(cached):
    with opened(mlx_lm(cached), model="some/model") as engine:
        replies = [engine.generate(request.but(logprobs=True, top_logprobs=20, top_k=-1)) for request in (COUNT, CHAT)]
    assert [(reply.error, reply.call.body["model"]) for reply in replies] == [(None, "default_model")] * 2


def test_a_fastapi_server_is_not_taken_for_mlx_lm():
    alike = mlx_lm(["mine"])
    with opened(lambda *call: {"openapi": "3.1.0"} if call[1] == "/openapi.json" else alike(*call)) as engine:
        assert (engine.info.kind, engine.info.served_name) == ("openai", "mine")


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_llama_server_reports_an_adapter_that_is_applied(scale):
    pages = {"/props": {"default_generation_settings": {}}, "/lora-adapters": [{"id": 0, "scale": scale}]}
    with opened(lambda _method, path, _body: pages.get(path)) as engine:
        assert (engine.info.kind, engine.info.has_adapter) == ("llama-server", bool(scale))


def test_tgis_failed_generation_is_no_refusal():
    real = tgi()
    with opened(lambda *call: Answer({"error": "CUDA error"}, 424) if call[0] == "POST" else real(*call)) as engine:
        reply = engine.generate(COUNT)
    assert (reply.error_status, reply.refused) == (424, False)


def test_tgi_stays_greedy_when_truncation_is_given_too():
    with opened(tgi()) as engine:
        assert engine.generate(COUNT.but(top_k=40, top_p=0.9)).text.startswith(" seven")
        assert "presence_penalty" not in engine.generate(CHAT).call.body


def test_transformers_serve_keeps_the_repetition_penalty_beside_a_neutral_frequency_penalty():
    with opened(replay("transformers-serve")) as engine:
        body = engine.generate(COUNT.but(repetition_penalty=5.0)).call.body
    assert (json.loads(body["generation_config"])["repetition_penalty"], "frequency_penalty" in body) == (5.0, False)


@pytest.mark.parametrize(("said", "most"), [("logprobs of 20 is greater than max allowed: 8", 8), ("bad logprobs", 5)])
def test_logprobs_are_taken_at_the_number_that_each_route_allows(said, most):
    real = old_vllm()

    def respond(method, path, body):
        is_refused = path == "/v1/completions" and body["logprobs"] > most
        return Answer({"error": said}, 400) if is_refused else real(method, path, body)

    with opened(respond) as engine:
        raw, chat = (engine.generate(each.but(logprobs=True, top_logprobs=20)) for each in (COUNT, CHAT))
    assert (raw.error, raw.call.body["logprobs"], chat.call.body["top_logprobs"]) == (None, most, 20)


def test_mlx_lms_logprobs_are_read_by_id_in_any_order():
    tops = [{"id": 9, "token": "Ġb", "logprob": -1.0}, {"id": 7, "token": "Ġa", "logprob": -1.0}]
    choice = {"text": " a", "logprobs": {"content": [tops[0] | {"top_logprobs": tops}]}}
    usage, real = {"prompt_tokens": 3, "completion_tokens": 1}, mlx_lm(["/models/mine"])
    answer = {"choices": [choice], "usage": usage, "system_fingerprint": "0.32.2-0.32.5-Linux"}
    with opened(lambda *call: answer if call[0] == "POST" else real(*call)) as engine:
        reply = engine.generate(COUNT.but(logprobs=True, top_logprobs=20, wants_ids=True))
    assert (reply.token_ids, reply.logprobs[0].text, len(reply.logprobs[0].best)) == ([7], "token_id:7", 2)
    assert (engine.info.version, engine.info.checkpoint) == ("0.32.2", "/models/mine")


def test_an_older_mlx_lm_is_asked_for_its_rivals_in_its_own_way():
    def respond(method, path, body):
        if method == "GET":
            return mlx_lm([])(method, path, body)
        top = [[9, -2.0], [7, -1.0], [8, -3.0]][: body["logprobs"]]
        logprobs = {"tokens": [7], "token_logprobs": [-1.0], "top_logprobs": [top] if body["logprobs"] > 0 else []}
        return {
            "choices": [{"text": " a", "logprobs": logprobs}],
            "usage": {"prompt_tokens": 3, "completion_tokens": 1},
        }

    with opened(respond) as engine:
        first, plain = engine.generate(COUNT.but(logprobs=True, top_logprobs=3)), engine.generate(COUNT)
    assert first.logprobs[0].best == [("token_id:7", -1.0), ("token_id:9", -2.0), ("token_id:8", -3.0)]
    assert (first.token_ids, plain.token_ids, plain.logprobs) == ([7], [7], None)
