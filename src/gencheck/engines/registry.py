"""From a target to its engine."""

import re
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.libraries.library import LoadedEngine, WorkerEngine
from gencheck.engines.libraries.table import LIBRARIES
from gencheck.engines.scripts.table import SCRIPTS
from gencheck.engines.server import ServerEngine
from gencheck.engines.servers.table import SERVERS
from gencheck.engines.transport import Transport
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.secrets import learn_keys

ENTRY_POINT_GROUP = "gencheck.engines"


def open_engine(target: object, options: EngineOptions) -> Engine:
    """`target` is a URL, `KIND:ARGUMENT`, an Engine, or a library's loaded object."""
    learn_keys(target, repr(dict(options.constructor)))
    if isinstance(target, Engine):
        return target
    if not isinstance(target, str):
        return _adopt(target)
    kind, argument = split_target(target)
    if not kind:
        return _recognise(Transport(argument, options.timeout, options.key), options)
    if kind in LIBRARIES:
        return WorkerEngine(kind, LIBRARIES[kind].backend, argument, options)
    adapter = SCRIPTS.get(kind) or SERVERS.get(kind) or _load_plugin(entry_points(group=ENTRY_POINT_GROUP)[kind])
    if _is_server(adapter):
        return adapter(Transport(argument, options.timeout, options.key), options)  # type: ignore[arg-type]
    return adapter(argument, options)  # type: ignore[arg-type]


def split_target(target: str) -> tuple[str, str]:
    """Its kind, which is empty for a bare URL, and its argument."""
    if re.fullmatch(r"[\w.-]+:(\d+|\{port\})(/\S*)?", target):
        return "", f"http://{target}"
    if re.match("https?://", target, re.I):
        return "", target
    kind, _, argument = target.partition(":")
    kinds = [*LIBRARIES, *SCRIPTS, *SERVERS, *entry_points(group=ENTRY_POINT_GROUP).names]
    if kind not in kinds or not argument:
        raise GencheckError(
            f"{target} is not a target; give a URL such as http://127.0.0.1:8080, "
            f"python:MODULE:FUNCTION or cmd:COMMAND for any engine, or KIND:ARGUMENT with one of {', '.join(kinds)}."
        )
    return kind, argument


def model_of(target: object) -> str | None:
    """The model that a library target names, which is then the default reference."""
    kind, _, argument = target.partition(":") if isinstance(target, str) else ("", "", "")
    return argument if kind in LIBRARIES and LIBRARIES[kind].argument_is_model else None


def takes_constructor_options(target: object) -> bool:
    """A library does, and another package's adapter may. A server or a script would drop them."""
    kind = target.partition(":")[0] if isinstance(target, str) else ""
    return kind in LIBRARIES or kind in entry_points(group=ENTRY_POINT_GROUP).names


def _is_server(adapter: object) -> bool:
    return isinstance(adapter, type) and issubclass(adapter, ServerEngine)


def _load_plugin(entry: Any) -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise GencheckError(f"The adapter {entry.name} does not load ({first_line(error)}); reinstall it.") from None


def _recognise(transport: Transport, options: EngineOptions) -> Engine:
    plugins = filter(_is_server, map(_load_plugin, entry_points(group=ENTRY_POINT_GROUP)))
    try:
        return next(kind for kind in (*plugins, *SERVERS.values()) if kind.recognises(transport))(transport, options)
    except BaseException:
        transport.close()
        raise


def _adopt(loaded: object) -> Engine:
    first = loaded[0] if isinstance(loaded, tuple) and loaded else loaded
    packages = {kind.__module__.partition(".")[0] for kind in type(first).__mro__}
    for kind, library in LIBRARIES.items():
        if library.package in packages or (not library.package and callable(loaded)):
            return LoadedEngine(kind, import_module(f"gencheck.engines.worker.{library.backend}").adopt(loaded))
    raise GencheckError(f"A {type(loaded).__name__} is no engine that gencheck knows; wrap it in a function.")
