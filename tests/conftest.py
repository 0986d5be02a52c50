import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def require(program):
    """Skips, saying so, when a real engine is not installed. Under .ci/run that is a failure."""
    if not program.exists():
        missing = pytest.fail if os.environ.get("GENCHECK_REQUIRE_ENGINES") else pytest.skip
        missing(f"{program.parent.parent.name} is not installed; run `make engines`")
