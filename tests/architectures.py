"""A pytest plugin: `--sm 120` keeps the tests of one architecture's CI job."""

from pathlib import Path

import pytest

CONTRACT_TESTS = Path(__file__).parent / "contract"
DEFAULT_SM = 90


def pytest_addoption(parser):
    parser.addoption("--sm", type=int, help="run only the tests of this architecture's job")


def job_of(item):
    """Each test belongs to one job, so that CI runs it once."""
    return min((sm for marker in item.iter_markers("sm") for sm in marker.args), default=DEFAULT_SM)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(CONTRACT_TESTS):
            item.add_marker("contract")
    if sm := config.getoption("--sm"):
        config.hook.pytest_deselected(items=[item for item in items if job_of(item) != sm])
        items[:] = [item for item in items if job_of(item) == sm]
