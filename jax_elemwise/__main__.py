"""Shows the library at work on this machine, or runs a script with the plugin installed."""

import argparse
import sys
from collections.abc import Sequence

from jax_elemwise.core import backends
from jax_elemwise.diagnostics import measuring


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_elemwise", description=__doc__)
    run = parser.add_subparsers(dest="command").add_parser(
        "run", help="run an unmodified script as if it began with jax_elemwise.install()"
    )
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, default=[])
    # What follows the script's name is the script's own, even `--` and `--help`.
    options = parser.parse_args(argv[:2])
    try:
        backends.current()
    except ValueError as error:
        parser.error(str(error))

    if options.command == "run":
        from jax_elemwise.plugin import script

        script.run(argv[1:])
        return

    from jax_elemwise.diagnostics import demo

    measuring.select_platform()
    try:
        demo.show()
    except (NotImplementedError, ImportError) as refusal:  # The chosen backend cannot run here.
        sys.exit(f"{parser.prog}: {refusal}")


if __name__ == "__main__":
    main(sys.argv[1:])
