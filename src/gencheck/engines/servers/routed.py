"""Servers whose route names the model, so that the URL which people have at hand names it too."""

import re
from abc import abstractmethod
from contextlib import closing
from dataclasses import replace
from typing import ClassVar
from urllib.parse import unquote

from gencheck.engines.base import EngineOptions
from gencheck.engines.server import ServerEngine
from gencheck.engines.transport import Transport


class RoutedServer(ServerEngine):
    route: ClassVar[str]
    """A pattern for the end of such a URL, with the name as its one group."""

    def __init__(self, transport: Transport, options: EngineOptions) -> None:
        if parts := self._route_and_name(transport):
            transport.close()
            transport = transport.above(parts[0])
            options = replace(options, served_name=options.served_name or parts[1])
        try:
            super().__init__(transport, options)
        except BaseException:
            transport.close()
            raise

    @classmethod
    def recognises(cls, transport: Transport) -> bool:
        if not (parts := cls._route_and_name(transport)):
            return cls.recognises_root(transport)
        with closing(transport.above(parts[0])) as root:
            return cls.recognises_root(root)

    @classmethod
    @abstractmethod
    def recognises_root(cls, transport: Transport) -> bool: ...

    @classmethod
    def _route_and_name(cls, transport: Transport) -> tuple[str, str] | None:
        match = re.fullmatch(f".+?://.+?({cls.route})", transport.url)
        return (match[1], unquote(match[2])) if match else None
