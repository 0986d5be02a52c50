"""Each real server: how it is started, and what must hold of it, live and in its captured replies alike."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.request import NEUTRAL, Request
from rig import python_servers, servers
from rig.paths import SMOLLM, llama_cpp_program, ollama_program, python_of
from tests.engines.contract import COUNTING, QUESTION, check_contract
from tests.engines.standins.loopback import serve
from tests.engines.standins.models import END_OF_TEXT, END_OF_TURN, SPECIAL
from tests.engines.standins.triton import ENSEMBLE, FIRST_ENSEMBLE, LLM_API, triton

COMMA = 28
COUNT = Request.raw(COUNTING, max_tokens=6, temperature=0, **NEUTRAL)
ASK = COUNT.but(prompt=QUESTION, max_tokens=24)
CHAT = Request.chat("What is the capital of France?", max_tokens=4, temperature=0, **NEUTRAL)
HOT = COUNT.but(temperature=2.0, seed=1)


@dataclass(frozen=True)
class RealServer:
    kind: str
    check: Callable
    program: Path | None = None
    start: Callable | None = None
    """None where the rig cannot install it, so that a capture needs the URL of a running one."""
    route: str = ""

    def verify(self, url):
        with open_engine(url + self.route, EngineOptions(timeout=120)) as engine:
            assert engine.info.kind == self.kind
            check_contract(engine)
            self.check(engine)


def _samples(engine):
    reply = engine.generate(HOT)
    assert reply.error is None
    assert not reply.text.strip().startswith("seven, eight, nine")


def _llama_server(engine):
    reply = engine.generate(ASK)
    assert (reply.token_ids[-1], reply.finish_reason) == (SPECIAL[END_OF_TURN], "stop")
    assert len(engine.generate(CHAT).prompt_ids) == 37


def _ollama(engine):
    assert engine.generate(ASK).finish_reason == "stop"
    assert engine.info.context_limit


def _llama_cpp_python(engine):
    _samples(engine)
    assert engine.info.defaults["repetition_penalty"] == 1.1
    reply = engine.generate(COUNT.but(logprobs=True, top_k=-1))
    assert (len(reply.prompt_ids), len(reply.logprobs), reply.token_ids) == (12, 6, None)
    for penalty in ("repetition_penalty", "frequency_penalty"):
        assert "ten, eleven" not in engine.generate(COUNT.but(max_tokens=12, **{penalty: 2.0})).text
    assert engine.generate(COUNT.but(logit_bias={COMMA: 100.0})).text == ",,,,,,"
    assert engine.generate(ASK.but(min_tokens=24)).completion_tokens == 24
    assert engine.generate(CHAT).prompt_tokens == 37


def _transformers_serve(engine):
    _samples(engine)
    assert engine.generate(HOT.but(top_k=1)).text == engine.generate(COUNT).text
    assert engine.generate(HOT.but(min_p=1.0)).text == engine.generate(COUNT).text
    assert engine.generate(COUNT.but(repetition_penalty=5.0)).text != engine.generate(COUNT).text
    assert engine.generate(COUNT.but(stop_token_ids=[COMMA])).completion_tokens == 2
    assert engine.generate(ASK.but(min_tokens=24)).completion_tokens == 24
    assert engine.generate(CHAT.but(stream=True)).prompt_tokens == 37
    assert engine.generate(COUNT.but(extra={"top_k": 1})).refused


def _vllm(engine):
    _samples(engine)
    assert engine.info.context_limit
    whole, streamed = engine.generate(ASK), engine.generate(ASK.but(stream=True))
    assert whole.token_ids[-1] == SPECIAL[END_OF_TURN]
    assert (streamed.token_ids, streamed.prompt_ids) == (whole.token_ids, whole.prompt_ids)
    assert engine.generate(ASK.but(prompt=None, prompt_ids=whole.prompt_ids)).text == whole.text
    assert engine.generate(COUNT.but(stop_token_ids=[COMMA])).token_ids[1:] == [COMMA]
    assert len(engine.generate(HOT.but(n=2)).token_ids) == 6
    chat = engine.generate(CHAT.but(logprobs=True, stream=True))
    assert (len(chat.prompt_ids), len(chat.token_ids), len(chat.logprobs)) == (37, 4, 4)
    assert engine.generate(COUNT.but(max_tokens=10**6)).refused
    asked = COUNT.but(logprobs=True, top_logprobs=30, wants_ids=True)  # It allows 20.
    decoded = engine.generate(asked)
    scored = engine.score(asked.but(prompt=None, prompt_ids=decoded.prompt_ids, given_ids=decoded.token_ids))
    for ours, theirs, token in zip(decoded.logprobs, scored.logprobs, decoded.token_ids, strict=True):
        assert (ours.text, theirs.text, len(ours.best)) == (f"token_id:{token}", f"token_id:{token}", 20)
        assert abs(ours.logprob - theirs.logprob) < 0.1


def _sglang(engine):
    assert engine.generate(HOT.but(seed=None)).text != engine.generate(COUNT).text  # A seed needs a kernel.
    asked = COUNT.but(logprobs=True, top_logprobs=5, wants_ids=True)
    decoded, prompt = engine.generate(asked), engine.generate(CHAT).prompt_ids
    assert [entry.text for entry in decoded.logprobs] == [f"token_id:{token}" for token in decoded.token_ids]
    scored = engine.score(asked.but(prompt=None, prompt_ids=prompt[:30], given_ids=prompt[30:]))
    assert (len(prompt), scored.token_ids, len(scored.logprobs[0].best)) == (37, prompt[30:], 5)


def _mlx_lm(engine):
    _samples(engine)
    reply = engine.generate(COUNT.but(logprobs=True, top_logprobs=20, wants_ids=True))
    assert [(entry.text, len(entry.best)) for entry in reply.logprobs] == [
        (f"token_id:{n}", 10) for n in reply.token_ids
    ]
    assert engine.info.version


def _mii(engine):
    """Its tokenizer's EOS is not the token that ends a turn, as with Phi-3."""
    _samples(engine)
    missed = engine.generate(ASK)
    assert (END_OF_TURN in missed.text, missed.finish_reason) == (True, "length")
    cured = engine.generate(ASK.but(stop_tokens=[END_OF_TURN, END_OF_TEXT]))
    assert (cured.text, cured.finish_reason) == (missed.text.partition(END_OF_TURN)[0], "stop")
    mixed = engine.generate_together([COUNT, HOT.but(top_k=5), COUNT.but(stop=[","]), COUNT.but(temperature=None)])
    assert [reply.error for reply in mixed] == [None] * 4
    assert mixed[2].text.strip() == "seven"


def _triton(engine):
    _samples(engine)
    assert engine.generate(ASK).text == "apple"
    assert engine.generate(COUNT.but(stop=[" nine", " eight"])).text == " seven,"
    assert engine.generate(COUNT.but(extra={"text_input": None})).error


def _first_triton(engine):
    assert engine.generate(ASK).text.startswith("apple\nuser\n")
    assert engine.generate(ASK.but(stop_token_ids=[SPECIAL[END_OF_TURN], SPECIAL[END_OF_TEXT]])).text == "apple"


def _gguf():
    from rig.ggufs import gguf_file  # It imports torch, which a replay has no need of.

    return gguf_file()


@contextmanager
def _start_mii(which):
    with python_servers.mii_servers(eos=END_OF_TEXT) as urls:
        yield urls[which].removesuffix(_MII_ROUTE)


@contextmanager
def _start_triton(deployment):
    with serve(triton(deployment=deployment)) as backend, python_servers.triton_front_end(backend) as url:
        yield url


_MII_ROUTE = f"/mii/{python_servers.MII_DEPLOYMENT}"
_TRITON = RealServer("triton", _triton, python_of("triton"), lambda: _start_triton(ENSEMBLE))

REAL_SERVERS = {
    "llama-server": RealServer(
        "llama-server",
        _llama_server,
        llama_cpp_program("llama-server"),
        lambda: servers.llama_server(_gguf(), "--alias", "model"),
    ),
    "ollama": RealServer("ollama", _ollama, ollama_program(), lambda: servers.ollama_server(_gguf())),
    "llama-cpp-python": RealServer(
        "llama-cpp-python",
        _llama_cpp_python,
        python_of("llama-cpp-python"),
        lambda: python_servers.llama_cpp_python_server(_gguf()),
    ),
    "transformers-serve": RealServer(
        "transformers-serve", _transformers_serve, python_of("transformers-serve"), python_servers.transformers_serve
    ),
    "mii-gateway": RealServer("mii-gateway", _mii, python_of("mii"), lambda: _start_mii(0), _MII_ROUTE),
    "mii-openai": RealServer("mii-openai", _mii, python_of("mii"), lambda: _start_mii(1)),
    "triton-ensemble": _TRITON,
    "triton-first-ensemble": replace(_TRITON, check=_first_triton, start=lambda: _start_triton(FIRST_ENSEMBLE)),
    "triton-llm-api": replace(_TRITON, start=lambda: _start_triton(LLM_API)),
    "vllm": RealServer("vllm-server", _vllm, python_of("vllm"), python_servers.vllm_server),
    "sglang": RealServer("sglang", _sglang, python_of("sglang"), python_servers.sglang_server),
    "mlx-lm": RealServer("mlx-lm", _mlx_lm, python_of("mlx-lm"), lambda: python_servers.mlx_lm_server(SMOLLM)),
}
