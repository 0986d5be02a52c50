"""Starts real servers on loopback, and always ends them."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx2

from gencheck.engines.launching import free_port
from rig.paths import llama_cpp_program, ollama_program, require

THREADS = os.environ.get("GENCHECK_RIG_THREADS", "2")


@contextlib.contextmanager
def serving(
    command: Sequence[object], port: int, ready: str = "/health", env: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yields the server's URL once `ready` answers 200."""
    require(Path(str(command[0])))
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            env={**os.environ, **(env or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 400
            while not _answers(url + ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(url: str) -> bool:
    try:
        return httpx2.get(url, timeout=5, trust_env=False).status_code == 200
    except httpx2.TransportError:
        return False


def llama_server(
    model: Path, *flags: str, build: int | str | None = None, port: int = 0
) -> contextlib.AbstractContextManager[str]:
    port = port or free_port()
    program = llama_cpp_program("llama-server", build)
    return serving([program, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", THREADS, *flags], port)


@contextlib.contextmanager
def ollama_server(model: Path, modelfile: str = "", env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Ollama serving one model, imported from `model` with the given further Modelfile lines."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", **(env or {})}
        with serving([ollama_program(), "serve"], port, "/", settings) as url:
            recipe = Path(home, "Modelfile")
            recipe.write_text(f"FROM {model}\nPARAMETER num_thread {THREADS}\n{modelfile}\n")
            command = [ollama_program(), "create", "model", "-f", recipe]
            subprocess.run(command, env={**os.environ, **settings}, check=True, capture_output=True)
            yield url
