"""Finds the worst error of unary ops over all float32 inputs, on the CPU. The tests take samples.

    python tools/every_float32.py sin gelu_tanh   # these rows: about 10 seconds for each backend

The op in float64 picks the worst of each run of neighbouring inputs, and the row's own reference
judges those. It exits with 1 if a bound is missed. This needs the test dependencies.
"""

import argparse
import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_elemwise as je
from tests.support import accuracy, operands
from tests.support.records import EVERY_ROW
from tests.support.records.record import Record

FLOAT32 = np.dtype(np.float32)
CHUNK, RUN = 2**19, 2**12


@jax.jit
def floats_from(first: Array) -> tuple[Array, Array]:
    x = lax.bitcast_convert_type(first + lax.iota(np.uint32, CHUNK), FLOAT32)
    return x, x.astype(np.float64)


@jax.jit
def distances(got: Array, want: Array) -> Array:
    """In ULP, with a row for each run. A NaN or an infinity on one side alone is the furthest."""
    rounded = want.astype(FLOAT32)
    binade = lax.bitcast_convert_type(rounded, np.int32) & 0x7F800000
    unit = lax.bitcast_convert_type(jnp.maximum(binade, 24 << 23) - (23 << 23), FLOAT32)
    found = (abs(got - want) / unit).astype(FLOAT32)
    agree = ((got == rounded) & jnp.isinf(got)) | (jnp.isnan(got) & jnp.isnan(want))
    return jnp.where(agree, 0, jnp.where(jnp.isnan(found), np.inf, found)).reshape(-1, RUN)


def suspects(row: Record, backends: list[str]) -> dict[str, np.ndarray]:
    """By backend, the input with the largest error in each run."""
    op, found = jax.jit(row.ours), {backend: list[np.ndarray]() for backend in backends}
    for first in range(0, 2**32, CHUNK):
        x, wide = floats_from(np.uint32(first))
        with je.backend("cpu"):
            want = op(wide)
        for backend, places in found.items():
            with je.backend(backend):
                worst = np.asarray(distances(op(x), want)).argmax(axis=1)
            places.append(np.arange(first, first + CHUNK, RUN) + worst)
    return {k: np.concatenate(v).astype(np.uint32).view(FLOAT32) for k, v in found.items()}


def main() -> int:
    unary = [x for x in EVERY_ROW if x.operands == "f" and not x.exact]
    rows = {x.id: x for x in unary if operands.accepted(x, FLOAT32)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="rows of the op table; by default, all such")
    parser.add_argument("--backends", nargs="+", choices=("cpu", "xla"), default=["cpu", "xla"])
    args = parser.parse_args()
    if unknown := set(args.ops) - rows.keys():
        parser.error(f"not a unary float op with an error bound: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    missed = False
    for row in map(rows.__getitem__, args.ops or rows):
        for backend, x in suspects(row, args.backends).items():
            worst = accuracy.Reference(row, FLOAT32, [x]).worst_on(backend)
            print(f"{backend}: {worst.error:.2f} of {row.ulp} ULP: {worst.where}", flush=True)
            missed |= worst.error > row.ulp
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
