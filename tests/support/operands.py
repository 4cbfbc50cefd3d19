"""Ordinary operands for a row of the op table, and a way to run a function on the kernels."""

import contextlib
import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from jax_elemwise import simulator
from jax_elemwise.cpu import launch
from tests.support import harness

BOOL = np.dtype(bool)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu")
FLOAT8 = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
FLOATS = (*map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)), *FLOAT8)
KERNEL_DTYPES = (*FLOATS, *INTEGERS, BOOL)
KINDS = {"f": FLOATS, "i": INTEGERS, "n": FLOATS + INTEGERS, "b": (BOOL,), "a": KERNEL_DTYPES}


def seed(row):
    return zlib.crc32(row.id.encode())


def dtypes_for(row, dtype):
    """The operands' dtypes when the row's values have `dtype`. Counts and masks keep their own."""
    return [
        BOOL if letter == "b" else np.dtype("i4") if letter == "i" != row.operands[0] else dtype
        for letter in row.operands
    ]


@functools.cache
def accepted(row, dtype):
    """Whether JAX's function takes operands of `dtype`."""
    try:
        with jax.enable_x64():
            jax.eval_shape(row.theirs, *(np.ones(2, d) for d in dtypes_for(row, dtype)))
    except (TypeError, ValueError, KeyError, NotImplementedError):
        return False
    return True


def ordinary(row, dtypes, shapes):
    """Seeded operands in the row's domain. Small integers bring ties, zeros and short shifts."""
    rng = np.random.default_rng(seed(row))
    low, high = row.domain

    def draw(dtype, shape):
        if dtype == BOOL:
            return rng.random(shape) < 0.5
        if dtype in FLOATS:
            return rng.uniform(low, high, shape).astype(dtype)
        return rng.integers(max(int(low), np.iinfo(dtype).min), int(high) + 1, shape).astype(dtype)

    return [np.asarray(draw(*pair)) for pair in zip(dtypes, shapes, strict=True)]


@contextlib.contextmanager
def backend(name):
    """`je.backend`, which under `simulate` and `cpu` also checks that a kernel ran."""
    if name == "cpu":
        with je.backend(name), jax.default_device(jax.devices("cpu")[0]), cpu_kernel_runs():
            yield
        return
    watch = simulator.recording() if name == "simulate" else contextlib.nullcontext([None])
    with je.backend(name), watch as launches:
        yield
    assert launches, "no kernel ran"


def flushes(backend):
    """Whether subnormals count as zero there, as they do on a CPU."""
    return backend == "cpu" or (backend == "xla" and not harness.ON_GPU)


@contextlib.contextmanager
def cpu_kernel_runs():
    before = launch.executions.value
    yield
    if launch.executions.value == before:  # dispatch is asynchronous
        jax.block_until_ready([x for x in jax.live_arrays() if not x.is_deleted()])
    assert launch.executions.value > before, "no kernel ran"


BACKENDS = tuple(dict.fromkeys((harness.KERNEL, "cpu", "xla")))
