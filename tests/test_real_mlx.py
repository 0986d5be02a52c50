"""mlx-lm on a CPU, where only a miniature is quick enough."""

import pytest

import gencheck
from rig.paths import SMOLLM
from rig.port_engines import mlx_lm
from rig.python_servers import mlx_lm_server
from tests.test_shipped_ports import conformed
from tests.tiny import problems

pytestmark = pytest.mark.long

LFM2_MOE = "lfm2_moe", {"num_hidden_layers": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"] * 2}


def test_a_healthy_miniature_passes_with_its_logprobs(command, tmp_path):
    folder = tmp_path / "mini"
    assert command("miniature", SMOLLM, "--out", folder)[0] == 0
    with mlx_lm_server(folder) as url:
        run = gencheck.run(url)
    assert (run.verdict, problems(run), run.noise.mismatch is not None) == ("pass", [], True)


@pytest.mark.parametrize(("environment", "verdict"), [("mlx-lm-0.31.3", "fail"), ("mlx-lm", "pass")])
def test_the_release_that_routes_lfm2s_experts_by_softmax_fails(environment, verdict, tmp_path, monkeypatch):
    run = conformed(LFM2_MOE, lambda: mlx_lm(environment), tmp_path, monkeypatch)
    assert run.verdict == verdict, (run.trials, run.findings)
