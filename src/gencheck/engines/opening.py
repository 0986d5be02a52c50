"""From what the user named to an engine that is ready, after launching it if need be."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import NamedTuple

from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.launching import launched, log_path
from gencheck.engines.registry import open_engine, split_target, takes_constructor_options
from gencheck.records.engine_info import declared_by
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.files import require_writable
from gencheck.records.secrets import learn_keys


class Launch(NamedTuple):
    command: str
    log: str | None = None


def require_target(target: object, launch: Launch | None) -> None:
    learn_keys(target)
    if target is None and not launch:
        raise GencheckError("There is nothing to check; give a URL, KIND:ARGUMENT, or --launch with a command.")
    if launch and "{port}" not in launch.command and not target:
        raise GencheckError("--launch does not say where the server listens; put {port} in it, or give its URL too.")
    if launch and launch.log:
        require_writable(launch.log)
    if isinstance(target, str):
        split_target(target)


@contextmanager
def opened(target: object, options: EngineOptions, launch: Launch | None, listener: Listener) -> Iterator[Engine]:
    require_target(target, launch)
    with ExitStack() as stack:
        if launch:
            log = log_path(launch.log)
            listener.note(f"Starting the server; its log will be in {log}.")
            target = stack.enter_context(launched(launch.command, target, log, options.timeout))
        if options.constructor and isinstance(target, str) and not takes_constructor_options(target):
            listener.note("Engine options go to a library's constructor, so this target does not use them.")
        listener.stage("Reaching the engine")
        engine = open_engine(target, options)
        if launch:
            flags = declared_by(dict(pairwise(re.split(r"[\s='\"]+", launch.command))))
            engine.info = engine.info.model_copy(update=flags | {"was_launched": True})
        yield engine if engine is target else stack.enter_context(engine)
