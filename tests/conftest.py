"""Adds `--full` to pytest, which turns on the exhaustive sweeps."""

import importlib
import os


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the exhaustive sweeps")


def pytest_configure(config):
    if config.getoption("--full"):
        os.environ["JAX_ELEMWISE_FULL_TESTS"] = "1"
    # Several workers may share one GPU, and JAX would give most of its memory to the first.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The harness reads the variables above, and must precede any test module's first computation.
    importlib.import_module("harness")
