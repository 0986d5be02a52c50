"""Stand-ins for libraries that need a GPU, written from their documented interfaces."""

import importlib
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


@pytest.fixture
def fake(monkeypatch):
    """Puts the fakes on the path of this process and of workers, and gives a function that imports one."""
    monkeypatch.setenv("PYTHONPATH", str(FOLDER))
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    backends = [f"gencheck.engines.worker.{name}_backend" for name in ("vllm", "trtllm", "mii")]
    for name in (*backends, *(path.stem for path in FOLDER.glob("[a-z]*.py"))):
        sys.modules.pop(name, None)
