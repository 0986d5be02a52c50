"""Where the reference runs, in which type, and whether its weights stay on disk."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from gencheck.records.errors import GencheckError
from gencheck.reference.options import Neighbour

# The interpreter, torch and one pass's activations.
WORKING_BYTES = 1.0e9
_SHARE_OF_FREE_MEMORY = 0.8
# What an engine needs besides its weights: its KV cache, and on a GPU the activations that it allocates as it goes.
_ENGINE_BYTES_PER_WEIGHT_BYTE, _ENGINE_SHARE_OF_A_GPU = 1.25, 0.1
_SIXTEEN_BITS = 2


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: torch.dtype
    streamed: bool
    bytes_needed: float = 0.0
    spare_bytes: float = float("inf")

    def __str__(self) -> str:
        streamed = ", streamed from disk" if self.streamed else ""
        return f"{str(self.dtype).removeprefix('torch.')} on {self.device}{streamed}"


def free_memory(neighbour: Neighbour, parameters: int, device: str | None = None) -> dict[str, float]:
    """For each device that can be used, the accelerators first, less what an engine on this machine will need.

    Weights that it has mapped count as free memory, and weights that it has yet to load are in no count at all.
    """
    unknown_size = _SIXTEEN_BITS * parameters * neighbour.loads_for_each_request
    reserved = _ENGINE_BYTES_PER_WEIGHT_BYTE * (neighbour.weight_bytes or unknown_size) * neighbour.is_here
    free = {
        name: unused - max(reserved, _ENGINE_SHARE_OF_A_GPU * total * neighbour.is_here)
        for name, unused, total in _gpus(device)
    }
    host = min(psutil.virtual_memory().available, room_in_container()) - reserved
    if torch.backends.mps.is_available():
        free["mps"] = min(host, torch.mps.recommended_max_memory())
    return free | {"cpu": host}


def _gpus(device: str | None) -> Iterator[tuple[str, float, float]]:
    """Each with its unused and its total bytes, from NVML. To ask CUDA opens a context, which the engine may need."""
    if device in ("cpu", "mps") or not torch.cuda.is_available():
        return
    for index in range(torch.cuda.device_count()):
        try:
            total = torch.cuda.get_device_properties(index).total_memory
            yield f"cuda:{index}", total - torch.cuda.device_memory_used(index), total
        except Exception:  # NVML does not cover every card, such as a MIG slice. The user may still choose one.
            if device == f"cuda:{index}" or (device, index) == ("cuda", 0):
                with suppress(RuntimeError):
                    unused, total = torch.cuda.mem_get_info(index)
                    yield f"cuda:{index}", unused, total


def room_in_container(group: Path = Path("/sys/fs/cgroup")) -> float:
    """Cached files give way when memory is needed; what the engine has allocated does not."""
    try:
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return float((group / "memory.max").read_text()) - float(used["anon"]) - float(used["shmem"])
    except (OSError, ValueError, KeyError):
        return float("inf")


def choose_placement(
    parameters: int, largest: int, free: dict[str, float], device: str | None, dtype: str | None, cap: int | None
) -> Placement:
    """`largest` is the most parameters that streaming holds at once; `cap` is the user's --max-memory."""
    devices = [name for name in free if device in (None, name, name.partition(":")[0])]
    if not devices:
        raise GencheckError(f"There is no device {device} here; use --device with one of {', '.join(free)}.")
    room = {name: min(free[name] * _SHARE_OF_FREE_MEMORY, cap or float("inf")) - WORKING_BYTES for name in devices}
    for name in devices:
        # On a CPU, streaming float32 is both finer and faster than 16-bit arithmetic.
        for kind in [dtype] if dtype else ["float32"] if name == "cpu" else ["float32", "bfloat16"]:
            # A layer is copied while a precision is simulated.
            if (needed := parameters * getattr(torch, kind).itemsize + 4 * largest) <= room[name]:
                return Placement(name, getattr(torch, kind), False, needed + WORKING_BYTES, room[name] - needed)
    # Reading, converting and rounding a layer each hold a copy for a moment.
    needed = 3 * 4 * largest
    if needed > room[devices[-1]]:
        raise GencheckError(
            f"The model is too large for memory: even a layer at a time needs {(needed + WORKING_BYTES) / 1e9:.1f} GB; "
            "raise --max-memory, or use --collect-only here and audit on a larger machine."
        )
    spare = room[devices[-1]] - needed
    return Placement(devices[-1], getattr(torch, dtype or "float32"), True, needed + WORKING_BYTES, spare)
