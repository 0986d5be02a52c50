import pytest

from tests.conftest import require
from tests.engines.real_servers import REAL_SERVERS


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, server in REAL_SERVERS.items() if server.start])
def test_the_real_server_passes_the_contract(name):
    server = REAL_SERVERS[name]
    require(server.program)
    with server.start() as url:
        server.verify(url)
