"""The servers that gencheck recognises. They are tried in order, and the last takes whatever is left."""

from gencheck.engines.server import ServerEngine
from gencheck.engines.servers.built_in import BuiltIn
from gencheck.engines.servers.llama_cpp_python import LlamaCppPythonServer
from gencheck.engines.servers.llama_server import LlamaServer
from gencheck.engines.servers.mii_gateway import MiiGateway
from gencheck.engines.servers.mii_openai import MiiOpenAI
from gencheck.engines.servers.mlx_lm import MlxLm
from gencheck.engines.servers.ollama import Ollama
from gencheck.engines.servers.openai import OpenAIServer
from gencheck.engines.servers.sglang import Sglang
from gencheck.engines.servers.tgi import Tgi
from gencheck.engines.servers.transformers_serve import TransformersServe
from gencheck.engines.servers.triton import Triton
from gencheck.engines.servers.trtllm_serve import TrtllmServe
from gencheck.engines.servers.vllm import Vllm

# Those that name themselves come first. `vllm:` and `mii:` are the libraries, so their servers have longer names.
SERVERS: dict[str, type[ServerEngine]] = {
    "vllm-server": Vllm,
    "sglang": Sglang,
    "trtllm-serve": TrtllmServe,
    "mii-openai": MiiOpenAI,
    "llama-server": LlamaServer,
    "ollama": Ollama,
    "triton": Triton,
    "tgi": Tgi,
    "llama-cpp-python": LlamaCppPythonServer,
    "transformers-serve": TransformersServe,
    "mii-gateway": MiiGateway,
    "mlx-lm": MlxLm,
    "gencheck": BuiltIn,
    "openai": OpenAIServer,
}
