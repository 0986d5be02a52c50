"""An audit on a real local Ray."""

import json
import subprocess
import sys

import psutil
import pytest

import gencheck
from gencheck.auditing.on_ray import _shares
from gencheck.options import Options
from gencheck.records.files import load_run
from rig.watching import wait_for
from tests.watch.test_logs import garbage, generated, lines

# Small batches, so that a few replies keep two workers busy.
_AUDIT = (
    "import sys, gencheck.cli, gencheck.auditing.batches as batches; batches.REPLAYED_AT_ONCE = 24; gencheck.cli.main()"
)


def outcome(run):
    findings = [(f.id, f.severity, f.exchanges, f.evidence.seen) for f in run.findings]
    return run.verdict, findings, run.coverage, run.checks, [exchange.id for exchange in run.exchanges]


def workers_of(process):
    try:
        return [child for child in process.children(recursive=True) if "Worker" in " ".join(child.cmdline()[:1])]
    except psutil.Error:
        return []


@pytest.mark.long
def test_two_workers_give_what_one_process_gives_even_if_one_is_killed(tiny, tiny_reference, tmp_path, monkeypatch):
    records = [
        *generated(tiny_reference, 150, "rope-scale=2", temperature=0),
        *map(garbage, range(5)),
        {"output": "Hi"},
    ]
    (log := tmp_path / "log.jsonl").write_text(lines(records) + "{broken\n")
    monkeypatch.setattr("gencheck.auditing.batches.REPLAYED_AT_ONCE", 24)
    alone = gencheck.audit(log, model=tiny, raw=True)
    assert {"rope-scale", "constant-token"} <= {finding.id for finding in alone.findings}

    arguments = log, "--model", tiny, "--raw", "--ray", "local", "--ray-workers", 2, "--out", tmp_path / "run.json"
    command = [sys.executable, "-c", _AUDIT, "audit", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as audit:
        busy = wait_for(
            lambda: [w for w in workers_of(audit) if ".submit" in w.cmdline()[0]] or audit.poll() is not None, 300
        )
        assert audit.poll() is None, audit.stdout.read()
        assert len(workers_of(audit)) == 2
        listening = [c for p in (audit, *audit.children(True)) for c in p.net_connections() if c.status == "LISTEN"]
        assert busy[0].environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        busy[0].kill()
        said = audit.stdout.read()
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} <= {"127.0.0.1", "::1"}
    assert audit.returncode == 1, said
    assert outcome(load_run(tmp_path / "run.json")) == outcome(alone)


@pytest.mark.parametrize(
    ("options", "resources", "expected"),
    [
        ({}, {"CPU": 64, "GPU": 8}, (8, {"num_gpus": 1, "num_cpus": 1})),
        ({"device": "cpu"}, {"CPU": 64, "GPU": 8}, (16, {"num_cpus": 4})),
        ({"ray_workers": 3}, {"CPU": 64, "GPU": 2}, (3, {"num_gpus": 0.5, "num_cpus": 1})),
        ({}, {"CPU": 2}, (2, {"num_cpus": 1})),
        ({"ray_workers": 4}, {"CPU": 2}, (4, {"num_cpus": 0.5})),
    ],
)
def test_each_worker_gets_a_gpu_or_some_cores(options, resources, expected):
    assert _shares(Options(model="m", ray="local", **options), resources) == expected


def test_ray_without_a_model_is_refused(command, tmp_path):
    (log := tmp_path / "log.jsonl").write_text(json.dumps(garbage(1)))
    status, _, error = command("audit", log, "--ray", "local")
    assert (status, "--model" in error) == (2, True)
