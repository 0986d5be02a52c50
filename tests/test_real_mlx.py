"""mlx-lm on a CPU, where only a miniature is quick enough."""

import pytest

import gencheck
from rig.paths import SMOLLM
from rig.port_engines import mlx_lm
from tests.test_shipped_ports import conformed
from tests.tiny import problems

pytestmark = pytest.mark.long

LFM2_MOE = "lfm2_moe", {"num_hidden_layers": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"] * 2}


def test_a_healthy_miniature_passes_with_its_logprobs(command, tmp_path):
    assert command("miniature", SMOLLM, "--out", folder := tmp_path / "mini")[0] == 0
    launch = mlx_lm()["launch"].replace("{model}", str(folder))
    run = gencheck.run(None, str(folder), launch=launch, launch_log=str(tmp_path / "log"), out=tmp_path / "run.json")
    assert (run.verdict, problems(run), run.noise.mismatch is not None) == ("pass", [], True)


@pytest.mark.parametrize(("environment", "verdict"), [("mlx-lm-0.31.3", "fail"), ("mlx-lm", "pass")])
def test_the_release_that_routes_lfm2s_experts_by_softmax_fails(environment, verdict, tmp_path, monkeypatch):
    run = conformed(LFM2_MOE, lambda: mlx_lm(environment), tmp_path, monkeypatch)
    assert run.verdict == verdict, (run.trials, run.findings)
