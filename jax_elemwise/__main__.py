"""Shows the library at work on this machine, checks it, or runs a script with it installed."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

from jax_elemwise.core import backends
from jax_elemwise.diagnostics import measuring
from jax_elemwise.ir.errors import UnsupportedError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jax_elemwise", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    run = commands.add_parser(
        "run", help="run an unmodified script as if it began with jax_elemwise.install()"
    )
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, default=[])
    add = commands.add_parser(
        "check",
        help="check the kernels on this device against float64, and time them beside JAX",
        epilog="exit status: 0 passed, 1 a case failed or crashed, 2 bad arguments, 3 out of time "
        "with no failure, 4 this device has no kernels",
    ).add_argument
    add("--output", type=pathlib.Path, default=".", metavar="DIR", help="the JSON file's folder")
    add("--minutes", type=float, default=5, metavar="N", help="start no case later (default: 5)")
    return parser


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from jax_elemwise.diagnostics.check import command  # loads SciPy and protobuf

    if not options.minutes > 0:
        parser.error(f"--minutes must be more than 0, got {options.minutes:g}")
    if backends.current() == "xla":
        parser.error(f"{backends.ENVIRONMENT_VARIABLE}=xla leaves no kernels to check")
    try:
        return command.run(options.output, options.minutes)
    except OSError as error:
        parser.error(f"cannot write in {options.output}: {error.strerror}")


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    # What follows the script's name is the script's own, even `--` and `--help`.
    options = parser.parse_args(argv[:2] if list(argv[:1]) == ["run"] else argv)
    try:
        backends.current()
    except ValueError as error:
        parser.error(str(error))

    if options.command == "check":
        sys.exit(_check(parser, options))

    if options.command == "run":
        from jax_elemwise.plugin import script

        script.run(argv[1:])
        return

    from jax_elemwise.diagnostics import demo

    measuring.select_platform()
    try:
        demo.show()
    except (UnsupportedError, ImportError) as reason:  # The chosen backend cannot run here.
        sys.exit(f"{parser.prog}: {reason}")


if __name__ == "__main__":
    main(sys.argv[1:])
