"""Where the reference runs, in which type, and whether its weights stay on disk."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch

from gencheck.records.errors import GencheckError
from gencheck.reference.architecture import Architecture, is_stack
from gencheck.reference.options import Neighbour, ReferenceOptions

# The interpreter, torch and one pass's activations.
WORKING_BYTES = 1.0e9
_CUDA_CONTEXT_BYTES = 0.9e9
_SHARE_OF_FREE_MEMORY = 0.8
# What an engine needs besides its weights: its KV cache, and on a GPU the activations that it allocates as it goes.
_ENGINE_BYTES_PER_WEIGHT_BYTE, _ENGINE_SHARE_OF_A_GPU = 1.25, 0.1
_SIXTEEN_BITS, _FLOAT32 = 2, 4
_COPIES_OF_A_MATRIX = 3  # Reading, converting and rounding each hold one for a moment.
_MOST_BYTES_OF_EXPERTS = 2**28
_THREADS_TO_READ_AHEAD = 4
_EAGER_MASKS, _WINDOW_MASK, _INDEXER_HEAD = 18, 6, 13  # Bytes for a pair of tokens, as measured.


class Size(NamedTuple):
    """In parameters."""

    parameters: int
    per_token: int
    layer: int
    """The largest."""
    experts: int
    """Of that layer."""
    matrix: int
    """The largest in a layer."""

    @classmethod
    def of(cls, architecture: Architecture) -> Self:
        layers = [[each.shape for each in layer.parameters()] for layer in architecture.layers]
        largest = max(layers, key=lambda shapes: sum(shape.numel() for shape in shapes), default=[])
        return cls(
            architecture.parameters,
            architecture.parameters_per_token,
            sum(shape.numel() for shape in largest),
            sum(shape.numel() for shape in largest if is_stack(shape)),
            max((shape[is_stack(shape) :].numel() for shapes in layers for shape in shapes), default=0),
        )


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: torch.dtype
    streamed: bool
    bytes_needed: float = 0.0
    spare_bytes: float = math.inf
    """For long prompts, and for the inputs of the layers. Those of a streamed model go to disk."""
    held_bytes: float = math.inf
    """Of a streamed layer's matrices. The others are read for each pack."""
    reads_ahead: bool = False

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


def choose_placement(size: Size, free: dict[str, float], options: ReferenceOptions) -> Placement:
    devices = [name for name in free if options.device in (None, name, name.partition(":")[0])]
    if not devices:
        raise GencheckError(f"There is no device {options.device} here; use --device with one of {', '.join(free)}.")
    cap = options.max_memory or math.inf
    room = {name: min(free[name] * _SHARE_OF_FREE_MEMORY, cap) - WORKING_BYTES for name in devices}
    room |= {name: room[name] - _CUDA_CONTEXT_BYTES for name in devices if name.startswith("cuda")}
    # A matrix is copied while a precision is simulated.
    copy = _FLOAT32 * size.matrix
    for name in () if options.streamed else devices:
        # On a CPU, streaming float32 is both finer and faster than 16-bit arithmetic.
        for kind in [options.dtype] if options.dtype else ["float32"] if name == "cpu" else ["float32", "bfloat16"]:
            needed = size.parameters * getattr(torch, kind).itemsize + _FLOAT32 * size.layer
            if needed <= room[name] and not (name == "cpu" and _streams_through_a_gpu(room, copy)):
                return Placement(name, getattr(torch, kind), False, needed + WORKING_BYTES, room[name] - needed)
    name = _streams_through_a_gpu(room, copy) or devices[-1]
    if (least := _COPIES_OF_A_MATRIX * copy) > room[name]:
        raise MemoryError(f"even a matrix at a time needs {(least + WORKING_BYTES) / 1e9:.1f} GB")
    dense, experts = _FLOAT32 * (size.layer - size.experts), min(_FLOAT32 * size.experts, _MOST_BYTES_OF_EXPERTS)
    held = min(dense + experts, room[name] - least)
    has_a_core = name != "cpu" or torch.get_num_threads() >= _THREADS_TO_READ_AHEAD
    reads_ahead = has_a_core and held + dense + least <= room[name]
    needed = WORKING_BYTES + least + held + dense * reads_ahead
    spare = room[name] + WORKING_BYTES - needed
    return Placement(name, getattr(torch, options.dtype or "float32"), True, needed, spare, held, reads_ahead)


def longest_replay(architecture: Architecture, placement: Placement, *, has_a_window: bool) -> float:
    """Masks, and the scores of a sparse attention's indexer, grow with the square of the length."""
    masks = _EAGER_MASKS if architecture.has_eager_attention else _WINDOW_MASK * has_a_window
    bytes_a_pair = masks + _INDEXER_HEAD * (getattr(architecture.config, "index_n_heads", None) or 0)
    return math.sqrt(max(placement.spare_bytes, WORKING_BYTES) / bytes_a_pair) if bytes_a_pair else math.inf


def _streams_through_a_gpu(room: dict[str, float], matrix_bytes: int) -> str | None:
    """The one with the most room."""
    gpus = [name for name in room if name.startswith("cuda") and room[name] >= _COPIES_OF_A_MATRIX * matrix_bytes]
    return max(gpus, key=room.__getitem__, default=None)
