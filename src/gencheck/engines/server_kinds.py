"""The servers that gencheck recognises. They are tried in order, and the last takes whatever is left."""

from gencheck.engines.llama_server import LlamaServer
from gencheck.engines.ollama import Ollama
from gencheck.engines.openai import OpenAIServer
from gencheck.engines.server import ServerEngine

SERVERS: dict[str, type[ServerEngine]] = {
    "llama-server": LlamaServer,
    "ollama": Ollama,
    "openai": OpenAIServer,
}
