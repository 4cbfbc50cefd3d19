"""Runs a Python script as `python` would, after `install`."""

import os
import runpy
import sys
from collections.abc import Sequence

from jax_elemwise.plugin.installation import install


def run(argv: Sequence[str]) -> None:
    """`argv` is the script's path and then its arguments. Its exit and its errors pass through."""
    if not argv:
        raise SystemExit("usage: python -m jax_elemwise run SCRIPT [ARGUMENT ...]")
    path = argv[0]
    if not os.path.exists(path):
        raise SystemExit(f"python -m jax_elemwise run: there is no script {path!r}")
    sys.argv = list(argv)
    if not sys.flags.safe_path:  # `python -m` put the working directory where this belongs
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    install()
    runpy.run_path(path, run_name="__main__")
