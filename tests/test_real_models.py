"""A mixture of experts, a multimodal wrapper and a reasoning model, each on llama-server."""

import pytest

import gencheck
from gencheck.reports.terminal import as_text
from rig.ggufs import gguf_file
from rig.paths import GRANITE, SMOLLM, SMOLLM3, SMOLVLM, llama_cpp_program, require
from rig.servers import llama_server
from tests.tiny import problems

pytestmark = pytest.mark.long


def run_live(model, quantisation, *flags, **options):
    require(llama_cpp_program("llama-server"))
    with llama_server(gguf_file(quantisation, model=model), "-c", "4096", *flags) as url:
        run = gencheck.run(url, model, depth="quick", max_memory=8 * 10**9 if model == SMOLLM3 else None, **options)
    print(as_text(run))
    return run


@pytest.mark.parametrize(
    ("model", "quantisation", "seed"),
    [
        *((GRANITE, quantisation, seed) for quantisation in ("Q8_0", "Q4_K_M") for seed in (0, 1)),
        *((SMOLVLM, "Q8_0", seed) for seed in (0, 1)),
        (SMOLLM3, "Q4_K_M", 0),
    ],
)
def test_a_healthy_engine_passes(model, quantisation, seed):
    run = run_live(model, quantisation, seed=seed)
    assert (run.verdict, problems(run)) == ("pass", [])


def test_a_healthy_engine_passes_with_a_bfloat16_reference():
    run = run_live(SMOLLM, "Q8_0", dtype="bfloat16", precision="8")
    assert (run.verdict, problems(run), run.noise.looks_like in ("8", "bf16")) == ("pass", [], True)


@pytest.mark.parametrize(("model", "quantisation"), [(GRANITE, "Q8_0"), (SMOLLM3, "Q4_K_M")])
def test_a_wrong_rope_base_is_named(model, quantisation):
    run = run_live(model, quantisation, "--rope-freq-base", "10000")
    assert (run.verdict, problems(run)[0]) == ("fail", "rope-base")
