from contextlib import ExitStack

import pytest
import stamina
from hypothesis import settings

from gencheck.cli import exit_status_of
from gencheck.records import secrets
from rig.paths import SMOLLM
from tests.mock_server import mock_server
from tests.report_files import ReportFiles
from tests.tiny import built_in, make_model, reference_of

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


pytest_plugins = ["tests.missing_engines"]


@pytest.fixture(autouse=True)
def _fresh_process_state():
    """Retries do not wait, and no test knows another's API keys."""
    secrets._learnt.clear()
    with stamina.set_testing(True, attempts=100, cap=True):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny):
    return reference_of(tiny)


@pytest.fixture(scope="session")
def wordy_reference(tmp_path_factory):
    """With SmolLM2's whole vocabulary. It is slower, but its random tokens are words and its prompts are short."""
    return reference_of(make_model(tmp_path_factory.mktemp("wordy"), vocab_size=49152))


@pytest.fixture(scope="session")
def baseline(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "baseline.json"
    assert exit_status_of(["record", "--model", tiny, "--out", str(path)]) == 0
    return path


@pytest.fixture(scope="session")
def healthy(tiny_reference):
    with built_in(tiny_reference) as url:
        yield url


@pytest.fixture(scope="session")
def smollm():
    return reference_of(SMOLLM)


@pytest.fixture
def mock():
    """Starts mock servers, each in the mode given."""
    with ExitStack() as stack:
        yield lambda mode="ok": stack.enter_context(mock_server(mode))


@pytest.fixture
def files(tmp_path):
    return ReportFiles(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs gencheck's command line in this process, and gives its exit status and what it printed."""

    def run(*arguments):
        status = exit_status_of([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
