"""The commands with which `conform` prepares and launches each real engine."""

import shlex
import sys
from pathlib import Path
from typing import TypedDict

from rig.paths import HOME, converter, llama_cpp_program, python_of, require
from rig.python_servers import VLLM_ON_A_CPU
from rig.servers import THREADS

CONTEXT = 20480
_OLLAMA = Path(__file__).parent.parent / "examples" / "serve-with-ollama.sh"


class Commands(TypedDict, total=False):
    prepare: str
    launch: str


def _installed(program: Path) -> str:
    require(program)
    return shlex.quote(str(program))


def _converting(*flags: str) -> str:
    return f"{shlex.join([sys.executable, str(converter()), *flags])} {{model}} --outtype f16 --outfile {{file}}"


def llama_server(build: int | None = None, *converter_flags: str) -> Commands:
    program = _installed(llama_cpp_program("llama-server", build))
    return {
        "prepare": _converting(*converter_flags),
        "launch": f"{program} -m {{file}} --port {{port}} -t {THREADS} -c {CONTEXT} -np 1",
    }


def ollama(release: str = "0.24.0", *, imports_safetensors: bool = False, flash_attention: bool = True) -> Commands:
    program = _installed(HOME / f"ollama-{release}" / "bin" / "ollama")
    modelfile = f"PARAMETER num_thread {THREADS}\nPARAMETER repeat_penalty 1"
    start = f"OLLAMA={program} OLLAMA_CONTEXT_LENGTH={CONTEXT} MODELFILE='{modelfile}' {_OLLAMA}"
    if not flash_attention:
        start = f"OLLAMA_FLASH_ATTENTION=0 {start}"
    if imports_safetensors:
        return {"launch": f"{start} {{model}} {{port}}"}
    return {"prepare": _converting(), "launch": f"{start} {{file}} {{port}}"}


def vllm() -> Commands:
    program = _installed(python_of("vllm").with_name("vllm"))
    flags = f"--host 127.0.0.1 --port {{port}} --enforce-eager --dtype float32 --max-model-len {CONTEXT}"
    further = {"OMP_NUM_THREADS": THREADS, "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    settings = " ".join(map("=".join, (VLLM_ON_A_CPU | further).items()))
    return {"launch": f"{settings} {program} serve {{model}} {flags}"}


def mlx_lm(environment: str = "mlx-lm") -> Commands:
    """On a CPU, it has experts only in float32."""
    convert, server = (_installed(python_of(environment).with_name(f"mlx_lm.{name}")) for name in ("convert", "server"))
    blas = _installed(HOME / environment / "openblas" / "lib" / "libopenblas.so.0")
    return {
        "prepare": f"{convert} --hf-path {{model}} --mlx-path {{file}} --dtype float32",
        "launch": f"LD_PRELOAD={blas} {server} --model {{file}} --port {{port}}",
    }
