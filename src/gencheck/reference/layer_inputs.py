"""The input of every layer for one lane, and the last layer's output."""

import tempfile
import weakref

import torch

from gencheck.records.errors import GencheckError


class Spilled:
    """In a file without a name. For a deep model they take more memory than a layer's weights."""

    def __init__(self) -> None:
        self._file, self._likes = tempfile.TemporaryFile(), list[tuple[int, torch.Tensor]]()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, hidden: torch.Tensor) -> None:
        self._likes.append((self._file.seek(0, 2), hidden.new_empty(()).expand(hidden.shape)))
        try:
            self._file.write(_bytes_of(hidden.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise GencheckError(
                f"Cannot write to {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a folder with room."
            ) from None

    def __getitem__(self, layer: int) -> torch.Tensor:
        start, like = self._likes[layer]
        self._file.seek(start)
        self._file.readinto(_bytes_of(hidden := torch.empty(like.shape, dtype=like.dtype)))
        return hidden.to(like.device)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


LayerInputs = list[torch.Tensor] | Spilled
