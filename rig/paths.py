"""Where the rig keeps what it installs and builds."""

import os
import subprocess
import sys
from pathlib import Path

from gencheck.model.hub import small_files_folder, weights_folder
from gencheck.records.events import Listener

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONDA_FORGE = 9222
"""The build of llama.cpp that CI installs."""

SAVED_RUNS = Path(__file__).parent.parent / "tests" / "data" / "runs"
CONVERT_TINY = Path(__file__).with_name("convert_tiny.py")
HOME = Path(os.environ.get("GENCHECK_RIG", Path.home() / ".cache" / "gencheck-dev"))


class NotInstalled(Exception):
    """A test that meets it is skipped, unless the engines are required."""


def require(program: Path) -> None:
    if not program.exists():
        raise NotInstalled(f"{program.parent.parent.name} is not installed; run `make engines`")


def llama_cpp_program(name: str, build: int | str | None = None) -> Path:
    """By default the build that GENCHECK_LLAMA_CPP names, else the one for this CPU if it was built."""
    usual = os.environ.get("GENCHECK_LLAMA_CPP") or ("native" if (HOME / "llama.cpp-native").exists() else CONDA_FORGE)
    return HOME / f"llama.cpp-{build or usual}" / "bin" / name


def converter() -> Path:
    """llama.cpp's own. Its source is unpacked on first use."""
    script = Path(__file__).with_name("build-llama-cpp.sh")
    subprocess.run([script, "--converter-only"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return HOME / "llama.cpp-source" / "convert_hf_to_gguf.py"


def ollama_program() -> Path:
    return HOME / "ollama-0.24.0" / "bin" / "ollama"


def python_of(environment: str) -> Path:
    return HOME / environment / "bin" / "python"


def model_folder(name: str) -> Path:
    return weights_folder(name, small_files_folder(name), Listener())
