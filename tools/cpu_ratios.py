"""Times every op on the CPU beside plain JAX, and lists the cases that are over 10% slower.

    python tools/cpu_ratios.py                          # every op, size and dtype: some hours
    python tools/cpu_ratios.py sin gelu --sizes 0 3 6   # these rows, on 1, 10^3 and 10^6 elements

As in the benchmark, whose cases cover only the most used ops, each call waits for its result, and
a turn's time is the median of its later calls. This needs the test dependencies.
"""

import argparse
import pathlib
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from benchmarks.cpu import measurement
from benchmarks.peers import clock
from tests.support import operands
from tests.support.records import EVERY_ROW
from tests.support.records.record import Record

LISTED_ABOVE = 1.1
# A turn's seconds, and rounds. A high ratio is measured again for longer, as one pause can make it.
ATTEMPTS = (0.002, 1), (0.005, 7), (0.015, 21)
# Larger operands repeat this many seeded values.
DISTINCT = 10**5


def rows_for(dtype: np.dtype, names: list[str]) -> Iterator[Record]:
    """Leaves out a row whose JAX expression only shares the op's conventions, not its values."""
    for row in EVERY_ROW:
        kinds = operands.KINDS[row.operands.lstrip("b")[:1] or "b"]
        if (row.id in names or not names) and dtype in kinds and operands.accepted(row, dtype):
            arrays = arrays_for(row, dtype, 100)
            got, want = (np.asarray(jax.jit(f)(*arrays), "f8") for f in (row.ours, row.theirs))
            if np.isclose(got, want, rtol=0.1, atol=0.1, equal_nan=True).mean() >= 0.9:
                yield row


def arrays_for(row: Record, dtype: np.dtype, size: int) -> list[jax.Array]:
    dtypes = operands.dtypes_for(row, dtype)
    seeded = operands.ordinary(row, dtypes, [(min(size, DISTINCT),)] * len(dtypes))
    return [jnp.asarray(np.resize(x, size)) for x in seeded]


def ratio(row: Record, arrays: list[jax.Array], call: str) -> float:
    def waiting(function: Callable[..., Any]) -> Callable[[], Any]:
        called = jax.jit(function) if call == "jit" else function
        return lambda: jax.block_until_ready(called(*arrays))

    runs = [waiting(row.ours), waiting(row.theirs)]
    for run in runs:
        run()
    for seconds, rounds in ATTEMPTS:
        turns = [[clock.turn(run, seconds) for run in runs] for _ in range(rounds)]
        ours, theirs = measurement.typical_times(turns)
        if ours <= 1.05 * theirs:
            break
    return ours / theirs


def report(title: str, ratios: dict[str, float]) -> None:
    mean, worst = statistics.geometric_mean(ratios.values()), max(ratios.values())
    slow = (f"{name} {r:.2f}" for name, r in ratios.items() if r > LISTED_ABOVE)
    print(f"{title}: {len(ratios)} ops, geometric mean {mean:.2f}, worst {worst:.2f};", *slow)
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="rows of the op table; by default, all")
    parser.add_argument("--sizes", nargs="+", type=int, default=range(9), help="powers of ten")
    parser.add_argument(
        "--dtypes", nargs="+", default=("float32", "bfloat16", "float16", "float64", "int32")
    )
    parser.add_argument("--calls", nargs="+", choices=("jit", "eager"), default=("jit", "eager"))
    parser.add_argument("--backend", choices=("auto", "cpu", "xla"), default="auto")
    clock.add_malloc_option(parser.add_argument)
    args = parser.parse_args()
    if unknown := set(args.ops) - {row.id for row in EVERY_ROW}:
        parser.error(f"not in the op table: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    for dtype in map(jnp.dtype, args.dtypes):
        with jax.enable_x64(dtype.itemsize == 8), je.backend(args.backend):
            rows = list(rows_for(dtype, args.ops))
            for power in args.sizes if rows else ():
                ratios: dict[str, dict[str, float]] = {call: {} for call in args.calls}
                for row in rows:
                    arrays = arrays_for(row, dtype, 10**power)
                    for call in args.calls:
                        ratios[call][row.id] = ratio(row, arrays, call)
                for call, found in ratios.items():
                    report(f"{dtype}, 10^{power}, {call}", found)
                jax.clear_caches()


if __name__ == "__main__":
    main()
