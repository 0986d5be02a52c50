"""SGLang on a CPU, with torch's kernels in place of its own."""

import pytest

import gencheck
from rig.python_servers import sglang_server
from tests.tiny import problems

pytestmark = pytest.mark.long


def test_a_healthy_sglang_passes_with_no_warning():
    with sglang_server() as url:
        run = gencheck.run(url)
    made = {check.name for check in run.checks if check.status == "pass"}
    assert (run.verdict, problems(run), {"prefill", "concurrency", "cache"} - made) == ("pass", [], set())
    assert not any(exchange.request.settings.seed for exchange in run.exchanges)
