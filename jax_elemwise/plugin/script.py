"""Runs a Python script as `python` would, with `install` called as soon as it imports JAX.

JAX reads its `JAX_*` variables on import, and a script may set them first. But `python -m` has
already imported this package, and so JAX. Hence `run` starts the interpreter again on this file,
which imports neither.
"""

import importlib
import os
import pathlib
import runpy
import sys
from collections.abc import Sequence

import wrapt

_PACKAGE = "jax_elemwise"


def run(argv: Sequence[str]) -> None:
    """`argv` is the script's path and then its arguments. The script replaces this process."""
    if not argv:
        raise SystemExit("usage: python -m jax_elemwise run SCRIPT [ARGUMENT ...]")
    if not os.path.exists(argv[0]):
        raise SystemExit(f"python -m jax_elemwise run: there is no script {argv[0]!r}")
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), __file__, *argv])


def _interpreter_options() -> list[str]:
    """What preceded `-m jax_elemwise`, which may also be written as in `-umjax_elemwise`."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not words or not words[-1].endswith(_PACKAGE):
        return []
    flags = (words.pop().removesuffix(_PACKAGE) or words.pop()).removesuffix("m")
    return words if flags == "-" else [*words, flags]


def _main() -> None:
    del sys.argv[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    if (root := str(pathlib.Path(__file__).parents[2])) not in sys.path:
        sys.path.insert(1, root)  # a checkout, which `python -m` found in the working directory
    # Two steps, because the script may import JAX by importing this package.
    wrapt.register_post_import_hook(lambda _: importlib.import_module(_PACKAGE), "jax")
    wrapt.register_post_import_hook(lambda package: package.install(), _PACKAGE)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
