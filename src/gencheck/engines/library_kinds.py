"""The library engines that the worker can load."""

from typing import NamedTuple


class Library(NamedTuple):
    backend: str
    """A file in engines/worker."""
    package: str
    """Loaded objects whose class comes from this package are this kind. Empty for any callable."""
    argument_is_model: bool = True


LIBRARIES: dict[str, Library] = {
    "transformers": Library("transformers_backend", "transformers"),
}
