"""mlx-lm on a CPU, where only a miniature is quick enough."""

import pytest

import gencheck
from rig.paths import SMOLLM
from rig.python_servers import mlx_lm_server
from tests.tiny import problems

pytestmark = pytest.mark.long


def test_a_healthy_miniature_passes_with_its_logprobs(command, tmp_path):
    folder = tmp_path / "mini"
    assert command("miniature", SMOLLM, "--out", folder)[0] == 0
    with mlx_lm_server(folder) as url:
        run = gencheck.run(url)
    assert (run.verdict, problems(run), run.noise.mismatch is not None) == ("pass", [], True)
