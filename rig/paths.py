"""Where the rig keeps what it installs and builds."""

import os
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

SAVED_RUNS = Path(__file__).parent.parent / "tests" / "data" / "runs"
HOME = Path(os.environ.get("GENCHECK_RIG", Path.home() / ".cache" / "gencheck-dev"))


def llama_cpp_program(name: str, build: int | str = 9222) -> Path:
    return HOME / f"llama.cpp-{build}" / "bin" / name


def ollama_program() -> Path:
    return HOME / "ollama-0.24.0" / "bin" / "ollama"


def python_of(environment: str) -> Path:
    return HOME / environment / "bin" / "python"


def model_folder(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))
