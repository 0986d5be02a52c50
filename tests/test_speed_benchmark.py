"""The speed benchmark calls the reference directly, so it has to follow its changes."""

import json

import pytest

from benchmarks.speed.measuring import job
from rig.paths import SMOLLM


@pytest.mark.slow
def test_the_replay_job_scores_every_token(tmp_path):
    job("replay", SMOLLM, 1, 4, 0, out := tmp_path / "scores.json")
    assert len(json.loads(out.read_text())["logits"]) == 4 + 1  # The last row is for what would come next.
