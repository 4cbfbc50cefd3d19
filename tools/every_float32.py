"""Finds the worst error of unary ops over all float32 inputs, on the CPU. The tests take samples.

    python tools/every_float32.py sin gelu_tanh     # these rows: about 20 seconds each
    python tools/every_float32.py sin --gradient    # its derivative

The op in float64 picks the worst of each run of neighbouring inputs, and the row's own reference
judges those. So it finds float32's rounding errors, but not a fault that both widths share.
It exits with 1 if a bound is missed. This needs the test dependencies.
"""

import argparse
import pathlib
import sys
from collections.abc import Callable, Iterator

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import jax
import numpy as np
from jax import Array, lax

import jax_elemwise as je
from jax_elemwise.diagnostics import measuring
from tests.support import accuracy, derivatives, operands
from tests.support.records import EVERY_ROW
from tests.support.records.record import Record

FLOAT32 = np.dtype(np.float32)
CHUNK, RUN = 2**19, 2**12


@jax.jit
def floats_from(first: Array) -> tuple[Array, Array]:
    x = lax.bitcast_convert_type(first + lax.iota(np.uint32, CHUNK), FLOAT32)
    return x, x.astype(np.float64)


@jax.jit
def distances(got: Array, want: Array, scales: Array) -> Array:
    """In ULP, with a row and a scale for each run."""
    return measuring.errors(got.reshape(-1, RUN), want.reshape(-1, RUN), scales).astype(FLOAT32)


def suspects(
    op: Callable[[Array], Array], scale: Callable[..., np.ndarray] | None, backends: list[str]
) -> dict[str, np.ndarray]:
    """By backend, the input with the largest error in each run."""
    found = {backend: list[np.ndarray]() for backend in backends}
    for first in range(0, 2**32, CHUNK):
        x, wide = floats_from(np.uint32(first))
        starts = np.asarray(wide)[::RUN, None]
        with np.errstate(all="ignore"):
            scales = np.nan_to_num(scale(starts)) if scale else np.zeros_like(starts)
        with je.backend("cpu"):
            want = op(wide)
        for backend, places in found.items():
            with je.backend(backend):
                worst = np.asarray(distances(op(x), want, scales)).argmax(axis=1)
            places.append(np.arange(first, first + CHUNK, RUN) + worst)
    return {k: np.concatenate(v).astype(np.uint32).view(FLOAT32) for k, v in found.items()}


def worst_values(row: Record, backends: list[str]) -> Iterator[tuple[float, float]]:
    """For each backend, the largest error and its input."""
    for backend, x in suspects(jax.jit(row.ours), row.scale, backends).items():
        with operands.backend(backend):
            got = jax.jit(row.ours)(x)
        errors = accuracy.Reference(row, FLOAT32, [x]).errors(got, flushing=True)
        yield errors.max(), x[errors.argmax()]


def worst_slopes(row: Record, backends: list[str]) -> Iterator[tuple[float, float]]:
    slope = jax.jit(lambda x: derivatives.reverse(row.ours, row, [x])[0])
    for backend, x in suspects(slope, row.slope_scale, backends).items():
        with operands.backend(backend):
            got = np.asarray(slope(x))
        (errors,) = derivatives.errors(row, [x], [got], derivatives.expectations(row, [x]), backend)
        yield errors.max(), x[errors.argmax()]


def main() -> int:
    unary = [x for x in EVERY_ROW if x.operands == "f" and not x.exact]
    rows = {x.id: x for x in unary if operands.accepted(x, FLOAT32)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="rows of the op table; by default, all such")
    parser.add_argument("--backends", nargs="+", choices=("cpu", "xla"), default=["cpu", "xla"])
    parser.add_argument("--gradient", action="store_true", help="the derivatives, not the values")
    args = parser.parse_args()
    if unknown := set(args.ops) - rows.keys():
        parser.error(f"not a unary float op with an error bound: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    missed = False
    for row in map(rows.__getitem__, args.ops or rows):
        worst = (worst_slopes if args.gradient else worst_values)(row, args.backends)
        for backend, (error, x) in zip(args.backends, worst, strict=True):
            print(f"{row.id} on {backend}: {error:.3f} of {row.ulp} ULP, at {x:.9g}", flush=True)
            missed |= error > row.ulp
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
