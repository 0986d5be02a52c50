import pytest

from gencheck.readers.sources import read_saved


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def write(content, name="saved"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(folder / name)

    return write


@pytest.fixture(scope="session")
def read(write):
    """With no suffix by default, so that the content alone has to tell the format."""
    return lambda content, name="saved": list(read_saved(write(content, name)).items)
