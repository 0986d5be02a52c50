import pytest

from rig.paths import require
from tests.engines.real_servers import REAL_SERVERS

IN_CI = ("llama-server", "ollama")
NAMES = [name for name, server in REAL_SERVERS.items() if server.start]


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.long) for n in NAMES])
def test_the_real_server_passes_the_contract(name):
    server = REAL_SERVERS[name]
    require(server.program)
    with server.start() as url:
        server.verify(url)
