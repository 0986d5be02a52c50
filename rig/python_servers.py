"""Starts the servers that rig/install-environments.sh installs, each under its own interpreter."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from gencheck.engines.launching import free_port
from rig.paths import SMOLLM, python_of
from rig.servers import THREADS, serving

MII_DEPLOYMENT = "deployment"

VLLM_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

_SGLANG_ON_A_CPU = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}

_HERE = Path(__file__).parent
_QUIET = {"OMP_NUM_THREADS": THREADS, "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def llama_cpp_python_server(model: Path, *flags: str) -> contextlib.AbstractContextManager[str]:
    port = free_port()
    command = [python_of("llama-cpp-python"), "-m", "llama_cpp.server", "--model", model, "--model_alias", "model"]
    command += ["--host", "127.0.0.1", "--port", port, "--n_threads", THREADS, "--n_threads_batch", THREADS]
    return serving([*command, *flags], port, "/v1/models", _QUIET)


def transformers_serve(model: str = SMOLLM, *flags: str) -> contextlib.AbstractContextManager[str]:
    port = free_port()
    command = [python_of("transformers-serve").with_name("transformers"), "serve", model, "--dtype", "float32"]
    return serving([*command, "--device", "cpu", "--host", "127.0.0.1", "--port", port, *flags], port, env=_QUIET)


def vllm_server(model: object = SMOLLM, *flags: str) -> contextlib.AbstractContextManager[str]:
    port = free_port()
    command = [python_of("vllm").with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", port]
    return serving([*command, "--enforce-eager", *flags], port, env=_QUIET | VLLM_ON_A_CPU)


def sglang_server(model: object = SMOLLM, *flags: str) -> contextlib.AbstractContextManager[str]:
    port = free_port()
    command = [python_of("sglang"), "-m", "sglang.launch_server", "--model-path", model, "--host", "127.0.0.1"]
    command += [
        "--port",
        port,
        "--device",
        "cpu",
        "--attention-backend",
        "torch_native",
        "--sampling-backend",
        "pytorch",
    ]
    command += ["--disable-overlap-schedule", "--max-total-tokens", "16384"]
    return serving([*command, *flags], port, env=_QUIET | _SGLANG_ON_A_CPU)


def mlx_lm_server(model: object, *flags: str) -> contextlib.AbstractContextManager[str]:
    port = free_port()
    command = [python_of("mlx-lm").with_name("mlx_lm.server"), "--model", model, "--host", "127.0.0.1", "--port", port]
    return serving([*command, *flags], port, env=_QUIET)


@contextlib.contextmanager
def litellm_proxy(models: Mapping[str, str], key: str) -> Iterator[str]:
    """`models` goes from a served name to `PROVIDER/NAME URL`."""
    routes = [
        {"model_name": name, "litellm_params": {"model": model, "api_base": f"{url}/v1", "api_key": "none"}}
        for name, (model, url) in ((name, route.split()) for name, route in models.items())
    ]
    port, offline = free_port(), {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": key}
    with tempfile.TemporaryDirectory() as home:
        (config := Path(home, "config.yaml")).write_text(json.dumps({"model_list": routes}))
        command = [python_of("litellm").with_name("litellm"), "--config", config, "--telemetry", "False"]
        with serving(
            [*command, "--host", "127.0.0.1", "--port", port], port, "/health/liveliness", _QUIET | offline
        ) as url:
            yield url


@contextlib.contextmanager
def triton_front_end(backend: str) -> Iterator[str]:
    """The real Triton server, with a copy of each model of the Triton stand-in at the URL `backend`."""
    port = free_port()
    command = [python_of("triton"), _HERE / "triton_main.py", backend, port]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        serving(command, port, "/v2/models/ready/ready", {"PYTRITON_HOME": home, "TMPDIR": home}) as url,
    ):
        yield url


@contextlib.contextmanager
def mii_servers(model: str = SMOLLM, eos: str = "") -> Iterator[tuple[str, str]]:
    """The URLs of MII's gateway, with its deployment, and of its OpenAI server. `eos` replaces the tokenizer's."""
    gateway, openai = free_port(), free_port()
    command = [python_of("mii"), _HERE / "mii_main.py", model, MII_DEPLOYMENT, free_port(), gateway, openai, eos]
    with serving(command, openai, env=_QUIET | {"DS_ACCELERATOR": "cpu"}) as url:
        yield f"http://127.0.0.1:{gateway}/mii/{MII_DEPLOYMENT}", url
