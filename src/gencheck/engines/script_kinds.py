"""The scripts that gencheck can run."""

from collections.abc import Callable

from gencheck.engines.base import Engine, EngineOptions

SCRIPTS: dict[str, Callable[[str, EngineOptions], Engine]] = {}
