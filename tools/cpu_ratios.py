"""Times every op on the CPU beside plain JAX, and lists those that are over 1.5 times slower.

    python tools/cpu_ratios.py            # every op, which takes some minutes on an idle machine
    python tools/cpu_ratios.py sin gelu   # these rows of the op table

The benchmark's cases cover only the most used ops. This needs the test dependencies.
"""

import pathlib
import statistics
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np

from jax_elemwise.diagnostics import measuring
from tests.support import operands
from tests.support.records import TABLE
from tests.support.records.record import Record

DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32)))
ELEMENTS = 1 << 20
LISTED_ABOVE = 1.5


def ratio(row: Record, dtype: np.dtype) -> float | None:
    """A high ratio is measured again, for longer, as one pause of the machine can make it."""
    dtypes = operands.dtypes_for(row, dtype)
    arrays = [jnp.asarray(x) for x in operands.ordinary(row, dtypes, [(ELEMENTS,)] * len(dtypes))]
    functions = [jax.jit(row.ours), jax.jit(row.theirs)]
    got, want = (np.asarray(f(*arrays), np.float64) for f in functions)
    if np.isclose(got, want, rtol=0.1, atol=0.1, equal_nan=True).mean() < 0.9:
        return None  # the table's JAX expression only shares the op's conventions
    args = functions, *arrays
    ours, theirs = measuring.seconds_per_call(*args, seconds=0.02)
    if ours > 1.25 * theirs:
        ours, theirs = measuring.seconds_per_call(*args, seconds=0.3, rounds=15)
    return ours / theirs


def main(names: list[str]) -> None:
    if unknown := set(names) - {row.id for row in TABLE}:
        sys.exit(f"Not in the op table: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    for dtype in DTYPES:
        ratios = {
            row.id: x
            for row in TABLE
            if (row.id in names or not names)
            and dtype in operands.KINDS[row.operands.lstrip("b")[:1] or "b"]
            and operands.accepted(row, dtype)
            and (x := ratio(row, dtype))
        }
        if ratios:
            slow = (f"{name} {r:.1f}" for name, r in sorted(ratios.items()) if r > LISTED_ABOVE)
            mean = statistics.geometric_mean(ratios.values())
            print(f"{dtype}: {len(ratios)} ops, geometric mean {mean:.2f};", *slow, flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main(sys.argv[1:])
