"""An adapter on a stand-in, for the length of a `with` block."""

from contextlib import contextmanager

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from tests.engines.standins.loopback import serve


@contextmanager
def opened(respond, route="", **options):
    with serve(respond) as url, open_engine(url + route, EngineOptions(**options)) as engine:
        yield engine
