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
    "vllm": Library("vllm_backend", "vllm"),
    "trtllm": Library("trtllm_backend", "tensorrt_llm"),
    "mii": Library("mii_backend", "mii"),
    "llama-cpp": Library("llama_cpp_backend", "llama_cpp"),
    # Last, since several of the engines above are callable too.
    "python": Library("function_backend", "", argument_is_model=False),
}
