"""The `gencheck` fixture. It imports nothing of gencheck until a test uses it."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gencheck.records.run import Run


class Gencheck:
    """Each method takes the arguments of the function of the same name, and fails the test unless the run passes."""

    def run(self, *arguments: Any, **options: Any) -> "Run":
        __tracebackhide__ = True
        return self._passing("run", arguments, {"depth": "quick", **options})

    def audit(self, *arguments: Any, **options: Any) -> "Run":
        __tracebackhide__ = True
        return self._passing("audit", arguments, options)

    def check(self, *arguments: Any, **options: Any) -> "Run":
        __tracebackhide__ = True
        return self._passing("check", arguments, options)

    def conform(self, *arguments: Any, **options: Any) -> "Run":
        __tracebackhide__ = True
        return self._passing("conform", arguments, options)

    def _passing(self, function: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> "Run":
        __tracebackhide__ = True
        from gencheck import GencheckError, api

        try:
            run = getattr(api, function)(*arguments, **options)
        except GencheckError as error:
            raise error.with_traceback(None) from None  # Its sentence says it all.
        if run.was_cancelled:
            raise KeyboardInterrupt
        return api.assert_passes(run)


@pytest.fixture(name="gencheck")
def gencheck_fixture() -> Gencheck:
    """Checks an engine, and fails the test with gencheck's report."""
    return Gencheck()
