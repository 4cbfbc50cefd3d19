"""Measures jax_elemwise beside its peers. With no command, it runs the smoke set."""

import argparse
import contextlib
import hashlib
import math
import os
import pathlib
import re
import sys
from collections.abc import Sequence

import jax

from benchmarks import chart, page, report, results, runner
from benchmarks.cpu import measurement, workers
from benchmarks.peers import clock
from jax_elemwise.diagnostics import measuring
from jax_elemwise.offline import toolchain

_SETS = ("smoke", "full")
_CPU_SETS = ("core", "cache", "memory", "pipeline", "sweep", "workloads", "fused")
_COLUMN_GROUPS = {"all": measurement.COLUMNS, "jax": (*measurement.IN_JAX, "copy")}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--set",
        choices=(*_SETS, *_CPU_SETS),
        action="append",
        help="default: smoke, or full when there is a filter. The others are parts of full for "
        "--mode cpu, which they imply. It may be repeated",
    )
    add("--filter", default="", metavar="REGEX", help="keep the cases whose id holds a match")
    add(
        "--mode",
        choices=results.MODES,
        help="gpu: kernel times (the default with a GPU); static: machine-code counts (the default "
        "without); cpu: times beside other libraries; host: eager-call cost and compile time",
    )
    add("--target", choices=("a100", "h100", "b200"), default="h100", help="the GPU for static")
    add("--output", type=pathlib.Path, help="the result file, or an existing folder for it")
    add("--restart", action="store_true", help="discard the rows already in the result file")
    add("--minutes", type=float, default=6.0, help="start no case after this long; 0 for no limit")
    add("--list", action="store_true", help="print the ids of the cases, and measure nothing")
    add = parser.add_argument_group("for --mode cpu").add_argument
    add(
        "--columns",
        type=_columns,
        default="all",
        help=f"a comma-separated list of {', '.join(measurement.COLUMNS)}; or all; or jax, for "
        "those that need no peer",
    )
    clock.add_malloc_option(add)
    add("--rounds", type=int, default=5, help="turns of each column, of which the median counts")
    add("--peers", type=pathlib.Path, default=workers.ENVIRONMENT, help="their environment")
    commands = parser.add_subparsers(dest="command")
    for name, summary, paths in (
        ("show", "print a result file", ["file"]),
        ("compare", "compare two result files", ["before", "after"]),
        ("chart", "draw a result file as an .svg or .png image", ["file", "image"]),
        ("publish", "write a result file's figures and chart into docs/", ["file"]),
    ):
        command = commands.add_parser(name, help=summary)
        for path in paths:
            command.add_argument(path, type=pathlib.Path)
    return parser


def _columns(text: str) -> list[str]:
    chosen = {column for name in text.split(",") for column in _COLUMN_GROUPS.get(name, [name])}
    if unknown := chosen - set(measurement.COLUMNS):
        raise argparse.ArgumentTypeError(
            f"unknown column {min(unknown)!r}; choose from {', '.join(measurement.COLUMNS)}"
        )
    if chosen.isdisjoint(("ours", "eager")):
        raise argparse.ArgumentTypeError("the columns must include ours or eager")
    return [column for column in measurement.COLUMNS if column in chosen]


def _measure(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        pattern = re.compile(options.filter)
    except re.error as error:
        parser.error(f"--filter {options.filter!r} is not a regular expression: {error}")
    if not options.minutes >= 0:
        parser.error(f"--minutes must be 0 or more, got {options.minutes}")
    if options.rounds < 1:
        parser.error(f"--rounds must be 1 or more, got {options.rounds}")
    sets = options.set or ["full" if options.filter else "smoke"]
    cpu_sets = [name for name in sets if name in _CPU_SETS]
    on_gpu = jax.default_backend() == "gpu"
    mode = options.mode or ("cpu" if cpu_sets else "gpu" if on_gpu else "static")
    if mode == "gpu" and not on_gpu:
        parser.error(f"--mode gpu needs a GPU, and JAX found only {jax.default_backend()}")
    if cpu_sets and mode != "cpu":
        parser.error(f"--set {cpu_sets[0]} is for --mode cpu")
    if mode == "cpu":
        cases = runner.cpu_selection(sets, pattern)
        ids = list(dict.fromkeys(case.id for case in cases))
    else:
        work = runner.jobs(mode, full="full" in sets, pattern=pattern, target=options.target)
        ids = list(work)
    if not ids:
        parser.error(f"no case matches {options.filter!r}; see --set full --list")
    if options.list:
        print("\n".join(ids))
        return 0
    if mode in ("static", "host") and not on_gpu:
        toolchain.require_compiler()

    environment = runner.environment(mode, options.target)
    if mode != "cpu":
        return _run(work, mode, environment, options)
    session = measurement.Session(
        options.columns, peers=options.peers, malloc=options.malloc, rounds=options.rounds
    )
    with contextlib.closing(session):
        if missing := [column for column in options.columns if column not in session.columns]:
            print(f"Missing peers: {', '.join(missing)}. `python3 dev.py peers` installs them.")
        environment |= {"malloc": options.malloc, "columns": " ".join(session.columns)}
        work = runner.jobs_for(cases, session.measure)
        return _run(work, mode, environment | session.versions, options)


def _run(
    work: dict[str, runner.Job], mode: str, environment: dict[str, str], options: argparse.Namespace
) -> int:
    tag = hashlib.sha256(repr(environment).encode()).hexdigest()[:8]
    path = options.output or pathlib.Path("build", "benchmarks")
    if not options.output or path.is_dir():
        path /= f"{mode}-{tag}.json"
    current = _continued(path, results.Results(mode, environment, {}), options.restart)
    if kept := sum(key in work and not row.failure for key, row in current.rows.items()):
        print(f"{kept} cases are already in {path}; --restart measures them again.")
    results.save(current, path)
    seconds = options.minutes * 60 or math.inf
    left = runner.run(work, current.rows, lambda: results.save(current, path), seconds)

    shown = {key: current.rows[key] for key in work if key in current.rows}
    print(report.describe(results.Results(mode, environment, shown)))
    print(f"\nSaved in {path}.")
    if left:
        print(f"{left} cases are left: repeat the command.")
    return int(any(row.failure for row in shown.values()))


def _continued(path: pathlib.Path, fresh: results.Results, restart: bool) -> results.Results:
    if not path.exists():
        return fresh
    earlier = results.load(path)  # Even with --restart, a file of another kind is left alone.
    if restart:
        return fresh
    if (earlier.mode, earlier.environment) != (fresh.mode, fresh.environment):
        raise results.BadFile(
            f"{path} holds {earlier.mode} results for {earlier.environment}, and this run is "
            f"{fresh.mode} for {fresh.environment}; choose another --output, or pass --restart"
        )
    return earlier


def _publish(measured: results.Results) -> None:
    if measured.mode == "cpu":
        full_set = {case.id for case in runner.cpu_selection(["full"], re.compile(""))}
    else:
        full_set = set(runner.jobs(measured.mode, full=True, pattern=re.compile(""), target="h100"))
    page.publish(measured, pathlib.Path(__file__).parents[1] / "docs", full_set)


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        if options.command == "show":
            print(report.describe(results.load(options.file)))
        elif options.command == "compare":
            print(report.compare(results.load(options.before), results.load(options.after)))
        elif options.command == "chart":
            chart.draw(results.load(options.file), options.image)
        elif options.command == "publish":
            _publish(results.load(options.file))
        else:
            return _measure(parser, options)
    except (results.BadFile, ImportError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    return 0


if __name__ == "__main__":
    # PyTorch shares the GPU, and JAX would otherwise claim most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    measuring.select_platform()
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished cases are saved: repeat the command to go on.")
