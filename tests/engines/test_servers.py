"""What holds of every server adapter, on captured replies and on stand-ins."""

import re
from contextlib import closing

import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.libraries.table import LIBRARIES
from gencheck.engines.registry import open_engine
from gencheck.engines.scripts.table import SCRIPTS
from gencheck.engines.servers.table import SERVERS
from gencheck.engines.transport import Transport
from gencheck.records.errors import EngineLost
from gencheck.records.request import Request
from tests.engines.contract import COUNTING, check_contract
from tests.engines.real_servers import REAL_SERVERS
from tests.engines.standins.captured import replay
from tests.engines.standins.loopback import Log, serve
from tests.engines.standins.mii import DEPLOYMENT, mii_gateway, mii_openai
from tests.engines.standins.openai_shape import model_list
from tests.engines.standins.sglang import sglang
from tests.engines.standins.strict_openai import old_vllm, trtllm_serve
from tests.engines.standins.tgi import tgi
from tests.engines.standins.triton import BLS, ENSEMBLE, FIRST_ENSEMBLE, LLM_API, triton

STAND_INS = {
    "old-vllm": ("vllm-server", old_vllm()),
    "trtllm-serve": ("trtllm-serve", trtllm_serve()),
    "sglang": ("sglang", sglang()),
    "sglang-incremental": ("sglang", sglang(incremental_streaming_output=True)),
    "tgi": ("tgi", tgi()),
    "mii-gateway": ("mii-gateway", mii_gateway()),
    "mii-openai": ("mii-openai", mii_openai()),
    "triton-ensemble": ("triton", triton(deployment=ENSEMBLE)),
    "triton-first-ensemble": ("triton", triton(deployment=FIRST_ENSEMBLE)),
    "triton-bls": ("triton", triton(deployment=BLS)),
    "triton-llm-api": ("triton", triton(deployment=LLM_API)),
}
EVERY_SERVER = STAND_INS | {f"captured-{name}": (real.kind, replay(name)) for name, real in REAL_SERVERS.items()}
PARAMS = {
    "eos-ignored": {"token": "<|end|>", "token_id": 7, "end_ids": [7, 0], "end_tokens": ["<|end|>", "</s>"]},
    "rope-base": {"declared": 1e5, "value": 1e4},
    "bos": {"should_add": "false"},
    "layer": {"layer": 3, "weight_file": "model.gguf", "model": "org/model"},
    "unexplained": {"weight_file": "model.gguf", "model": "org/model"},
    "image-preprocessing": {"gguf_key": "clip.vision.image_mean"},
    "config-field": {"field": "top_k", "as_json": "8", "gguf_key": "llama.expert_used_count", "gguf_value": "int:8"},
}


def connect(url, kind):
    return open_engine(url, EngineOptions(served_name=DEPLOYMENT if kind == "mii-gateway" else None))


def claims(respond):
    with serve(respond) as url, closing(Transport(url, 5)) as transport:
        return [kind for kind, adapter in SERVERS.items() if adapter.recognises(transport)]


@pytest.mark.parametrize("name", REAL_SERVERS)
def test_captured_replies_pass_the_contract(name):
    with serve(replay(name)) as url:
        REAL_SERVERS[name].verify(url)


@pytest.mark.parametrize("name", STAND_INS)
def test_a_stand_in_passes_the_contract(name):
    kind, respond = STAND_INS[name]
    with serve(respond) as url, connect(url, kind) as engine:
        assert engine.info.kind == kind
        check_contract(engine)


@pytest.mark.parametrize("name", EVERY_SERVER)
def test_one_adapter_claims_a_server_and_only_looks_at_it(name):
    kind, respond = EVERY_SERVER[name]
    log = Log(respond)
    assert claims(log) == [kind, "openai"]
    assert {method for method, _, _ in log.calls} == {"GET"}
    assert not [path for _, path, _ in log.calls if "terminate" in path or "generate" in path]


@pytest.mark.parametrize(
    "pages",
    [
        {"/healthz": "ok", "/v1/models": model_list("someone")},
        {"/healthz": "ok", "/health": "ok"},
        {"/v1/models": model_list("me"), "/version": {"version": "0.6.3"}},
        {"/info": {"model_id": "embedder", "model_sha": None, "max_input_length": 512}},
        {"/v2": {"name": "kserve"}},
        {"/health": {"status": "ok"}, "/openapi.json": {"paths": {"/load_model": {}, "/v1/chat/completions": {}}}},
        {"/openapi.json": {"info": "text", "paths": 7}, "/info": [], "/v2": "text"},
    ],
)
def test_a_server_that_only_resembles_one_is_left_to_the_general_adapter(pages):
    assert claims(lambda method, path, body: pages.get(path)) == ["openai"]


@pytest.mark.parametrize("name", EVERY_SERVER)
def test_unset_settings_are_not_sent_and_remedies_can_be_filled_in(name):
    kind, respond = EVERY_SERVER[name]
    with serve(respond) as url, connect(url, kind) as engine:
        sent = str(engine.generate(Request.raw(COUNTING, max_tokens=6)).call.body)
    assert not re.search("temperature|top_[kp]|penalty|do_sample|end_id|seed", sent)
    filled = {finding: text.format(**PARAMS.get(finding, {})) for finding, text in engine.info.remedies.items()}
    assert "7" in filled["eos-ignored"] or "<|end|>" in filled["eos-ignored"]


@pytest.mark.parametrize("name", STAND_INS)
def test_json_of_another_shape_is_reported(name):
    kind, respond = STAND_INS[name]

    def derailed(method, path, body):
        return {"hello": "world"} if COUNTING in str(body) else respond(method, path, body)

    with serve(derailed) as url, connect(url, kind) as engine, pytest.raises(EngineLost, match="no reply of"):
        engine.generate(Request.raw(COUNTING, max_tokens=6))


def test_no_server_is_hidden_by_a_library_or_script_of_the_same_name():
    assert not set(SERVERS) & {*LIBRARIES, *SCRIPTS}
