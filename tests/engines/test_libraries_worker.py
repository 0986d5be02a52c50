"""The worker process, when the engine misbehaves; and adapters from other packages."""

import sys
import textwrap
import time
import venv

import psutil
import pytest

from gencheck.engines.base import EngineOptions
from gencheck.engines.registry import open_engine
from gencheck.records.errors import EngineDidNotStart, EngineLost, GencheckError
from gencheck.records.request import Request
from tests.engines.contract import check_contract

HELLO = Request.raw("Hi")


@pytest.fixture
def start(tmp_path):
    def start(body, head="", **options):
        script = tmp_path / "engine.py"
        script.write_text(f"import os, sys, time\n{head}\ndef run(prompt):\n{textwrap.indent(body, '    ')}\n")
        return open_engine(f"python:{script}:run", EngineOptions(**options))

    return start


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")


def test_an_engine_may_print_and_read(start):
    with start("os.write(1, b'{\\xff\\n')\nprint('{}')\nreturn 'yes' + sys.stdin.read()", "print('loading')") as engine:
        assert [engine.generate(HELLO).text for _ in range(2)] == ["yes", "yes"]


def test_any_text_survives_the_trip(start):
    with start("return prompt[::-1]") as engine:
        assert engine.generate(Request.raw("a\n\u2028\x00😀")).text == "😀\x00\u2028\na"


def test_an_exception_is_a_reply_and_the_worker_lives_on(start):
    with start("return str(1 / int(prompt))") as engine:
        failed, answered = engine.generate_each([Request.raw("0"), Request.raw("2")])
    assert (failed.error, failed.refused, answered.text) == ("ZeroDivisionError: division by zero", False, "0.5")


def test_a_crash_gives_the_status_and_the_last_words(start):
    crash = "print('CUDA error: no kernel image\\nSee https://example.org/errors', flush=True)\nos._exit(7)"
    with start(crash) as engine, pytest.raises(EngineLost, match=r"status 7 \(CUDA error: no kernel image\)"):
        engine.generate(HELLO)


def test_a_crash_shows_although_a_child_holds_the_pipe(start):
    with (
        start("time.sleep(60) if os.fork() == 0 else os._exit(7)", timeout=30) as engine,
        pytest.raises(EngineLost, match="status 7"),
    ):
        engine.generate(HELLO)


def test_a_crash_while_loading(start):
    with pytest.raises(EngineDidNotStart, match="status 3"):
        start("pass", "os._exit(3)")


def test_a_late_answer_is_not_taken_for_the_next(start):
    with start("time.sleep(0.6)\nreturn 'late'", timeout=0.3) as engine:
        with pytest.raises(EngineLost, match=r"no reply within 0\.3 s"):
            engine.generate(HELLO)
        time.sleep(0.4)
        with pytest.raises(EngineLost, match="no reply"):
            engine.generate(HELLO)


def test_closing_ends_what_the_engine_started(start):
    with start("return str(subprocess.Popen(['sleep', '60']).pid)", "import subprocess") as engine:
        child = psutil.Process(int(engine.generate(HELLO).text))
    _, alive = psutil.wait_procs([child], timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_the_worker_needs_only_the_standard_library(start, bare_python):
    with start("return sys.executable", python=bare_python) as engine:
        assert engine.generate(HELLO).text == bare_python


@pytest.mark.parametrize(
    ("kind", "package"), [("vllm", "vllm"), ("trtllm", "tensorrt_llm"), ("mii", "mii"), ("llama-cpp", "llama_cpp")]
)
def test_a_missing_package(kind, package, bare_python, tmp_path, monkeypatch):
    (tmp_path / f"{package}.py").write_text("raise SystemExit('a model folder is no place to import from')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EngineDidNotStart, match=f"No module named '{package}'.*--python"):
        open_engine(f"{kind}:m", EngineOptions(python=bare_python))


@pytest.mark.parametrize("python", ["/no/such/python", __file__, "false", "echo"])
def test_a_bad_interpreter(start, python):
    with pytest.raises(GencheckError, match="--python"):
        start("pass", python=python)


def test_an_object_that_is_no_engine():
    with pytest.raises(GencheckError, match="wrap it in a function"):
        open_engine(object(), EngineOptions())


PLUGIN = """
from gencheck.engines.base import Engine
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply
from tests.engines.fake_libraries.toy_model import complete

class Toy(Engine):
    def __init__(self, argument, options):
        self.info = EngineInfo(kind="toy", target=argument, offers={"native": ["prompt"]}, gives_finish_reason=False)

    def generate(self, request):
        return Reply(text=complete(request.prompt))
"""


def test_an_adapter_from_another_package(tmp_path, monkeypatch):
    (tmp_path / "toy_adapter.py").write_text(PLUGIN)
    (metadata := tmp_path / "toy-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[gencheck.engines]\ntoy = toy_adapter:Toy\nbroken = absent:Toy\n")
    monkeypatch.syspath_prepend(tmp_path)
    with open_engine("toy:small", EngineOptions()) as engine:
        check_contract(engine)
        assert type(engine) is sys.modules.pop("toy_adapter").Toy
    with pytest.raises(GencheckError, match="broken does not load"):
        open_engine("broken:small", EngineOptions())
