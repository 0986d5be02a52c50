"""Spreads the batches of an audit over a Ray cluster. Ray Data schedules them, and runs a lost worker's again."""

import logging
import math
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from gencheck.auditing.batch_judge import Batch, BatchJudge, Judged
from gencheck.judging.loading import ScorerLoader
from gencheck.options import Options
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.scorers.calibration import Calibration

LOCAL = "local"
_CORES_A_WORKER = 4
_COLUMN = "pickled"
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# Ray takes this for a cluster of one machine, and only then stays on loopback.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("pandas")):
        raise GencheckError("--ray needs Ray; pip install 'gencheck[ray]'.")


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A program that is connected already keeps its connection."""
    os.environ.update(_QUIET | (_ON_LOOPBACK if address == LOCAL else {}))
    import ray

    if ray.is_initialized():
        yield
        return
    if address.startswith("ray://"):
        raise GencheckError("Ray Data does not work through ray://; run this on a node, with --ray auto or HOST:PORT.")
    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == LOCAL else {}
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (OSError, RuntimeError, ValueError) as error:
        raise GencheckError(f"Cannot reach Ray at {address} ({first_line(error)}); check it with ray status.") from None
    try:
        yield
    finally:
        ray.shutdown()


class Worker:
    """It loads the reference once."""

    def __init__(self, options: Options, engine: EngineInfo, calibration: Calibration) -> None:
        loader = ScorerLoader(options.for_scorer(), Listener())
        self._judge, self._calibration = (
            BatchJudge(options, engine, loader, options.for_judging(), Listener()),
            calibration,
        )

    def __call__(self, rows: dict[str, Any]) -> dict[str, list[bytes]]:
        self._judge.loader.start(self._judge.engine)
        return {_COLUMN: [pickle.dumps(self._judged(pickle.loads(row))) for row in rows[_COLUMN]]}

    def _judged(self, batch: Batch) -> Judged | str:
        try:
            return self._judge.judge(batch, self._calibration)
        except GencheckError as error:
            return str(error)


def _shares(options: Options, resources: dict[str, float]) -> tuple[int, dict[str, float]]:
    """The number of workers, and what each gets."""
    cores = int(resources.get("CPU", 0))
    gpus = 0 if options.device == "cpu" or options.reference else int(resources.get("GPU", 0))
    workers = options.ray_workers or gpus or max(min(2, cores), cores // _CORES_A_WORKER, 1)
    if gpus:
        # No worker's share may span two GPUs.
        return workers, {"num_gpus": 1 / math.ceil(workers / gpus), "num_cpus": min(1, cores / workers)}
    return workers, {"num_cpus": min(_CORES_A_WORKER, cores // workers or cores / workers) or 1}


def judged(
    batches: Iterable[Batch], options: Options, engine: EngineInfo, calibration: Calibration, listener: Listener
) -> Iterator[Judged]:
    """In their order, so that the tallies add up as they do in one process."""
    import pyarrow
    import ray

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    workers, share = _shares(options, ray.cluster_resources())
    # The object store spills to disk, so they do not add up in memory.
    blocks = [
        ray.put(pyarrow.table({_COLUMN: pyarrow.array([pickle.dumps(batch)], pyarrow.large_binary())}))
        for batch in batches
    ]
    workers = min(workers, len(blocks))
    listener.note(f"Spreading {len(blocks):,} batches over {workers:,} Ray workers.")
    results = ray.data.from_arrow_refs(blocks).map_batches(
        Worker,
        fn_constructor_args=(replace(options, ray=None, ray_workers=None), engine, calibration),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        batch_size=1,
        batch_format="numpy",
        **share,
    )
    try:
        for row in results.iter_rows():
            if isinstance(result := pickle.loads(row[_COLUMN]), str):
                raise GencheckError(f"On a Ray worker: {result}")
            yield result
    except ray.exceptions.RayError as error:
        problem = first_line(getattr(error, "cause", None) or str(error).strip().splitlines()[-1])
        raise GencheckError(
            f"A Ray worker failed ({problem}); check that each node has this gencheck and the model."
        ) from None
