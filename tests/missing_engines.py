"""Skips a test whose engine is not installed, and lets a second run take up only what the first left out."""

import os

import pytest

from rig.paths import NotInstalled

_PASSED = "gencheck/passed"
_passed = []


def pytest_addoption(parser):
    parser.addoption("--the-rest", action="store_true", help="Leave out the tests that passed in the last run.")


def _skipping():
    try:
        return (yield)
    except NotInstalled as missing:
        if os.environ.get("GENCHECK_REQUIRE_ENGINES"):
            raise
        pytest.skip(str(missing))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skipping())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skipping())


def pytest_collection_modifyitems(config, items):
    if config.option.the_rest:
        passed = set(config.cache.get(_PASSED, []))
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _passed.append(report.nodeid)


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "cache") and not (hasattr(config, "workerinput") or config.option.the_rest):
        config.cache.set(_PASSED, _passed)
