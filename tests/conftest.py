"""Adds `--full` to pytest, which turns on the exhaustive sweeps and the slow tests."""

import gc
import importlib
import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the exhaustive sweeps")


def pytest_configure(config):
    if config.getoption("--full"):
        os.environ["JAX_ELEMWISE_FULL_TESTS"] = "1"
    if os.environ.get("JAX_ELEMWISE_FULL_TESTS") != "1":
        config.option.markexpr = config.option.markexpr or "not slow"
    # Several workers may share one GPU, and JAX would give most of its memory to the first.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The harness reads the variables above, and must precede any test module's first computation.
    importlib.import_module("tests.support.harness")


def pytest_collection_finish():
    """Tracing allocates so much that the collector's usual settings take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A run that asks for the CPU's kernels skips the tests that find no GPU compiler."""
    report = yield
    error = call.excinfo and call.excinfo.value
    lacks_compiler = isinstance(error, ImportError) and "`simulate` extra" in str(error)
    if lacks_compiler and os.environ.get("JAX_ELEMWISE_TEST_KERNELS") == "cpu":
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], "needs the `simulate` extra")
    return report
