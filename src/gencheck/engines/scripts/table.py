"""The scripts that gencheck can run."""

from collections.abc import Callable
from pathlib import Path

from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.scripts.command import PROMPT_PLACEHOLDERS, Command, placeholders_in
from gencheck.engines.scripts.habana import Habana
from gencheck.engines.scripts.script import split_command
from gencheck.engines.scripts.trtllm_run import TrtllmRun

_READY_FORMS = {"run_generation.py": Habana, "run.py": TrtllmRun}


def _open_command(command: str, options: EngineOptions) -> Engine:
    words = split_command(command, options.python)
    ready = [_READY_FORMS[name] for word in words if (name := Path(word).name) in _READY_FORMS]
    return (ready[0] if ready and not placeholders_in(words) & {*PROMPT_PLACEHOLDERS} else Command)(command, options)


SCRIPTS: dict[str, Callable[[str, EngineOptions], Engine]] = {
    "cmd": _open_command,
    "habana": Habana,
    "trtllm-run": TrtllmRun,
}
