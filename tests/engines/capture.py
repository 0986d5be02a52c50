"""Captures a real server's replies anew: python -m tests.engines.capture NAME [URL of one that is running]."""

import sys
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path

from gencheck.engines.servers.table import SERVERS
from gencheck.engines.transport import Transport
from rig.paths import HOME
from tests.engines.real_servers import REAL_SERVERS
from tests.engines.standins.captured import Capture
from tests.engines.standins.loopback import serve


def capture(name, running=None):
    server = REAL_SERVERS[name]
    with nullcontext(running) if running else server.start() as real:
        tap = Capture(real)
        with serve(tap) as url, closing(Transport(url, 120)) as transport:
            # What it says to the other adapters' questions is kept too, to show that none of them claims it.
            for adapter in SERVERS.values():
                adapter.recognises(transport)
            server.verify(url)
    tap.save(name, [HOME, Path.home(), tempfile.gettempdir()])


if __name__ == "__main__":
    capture(*sys.argv[1:])
