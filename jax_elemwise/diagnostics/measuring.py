"""Error and wall-clock time, as the demo and the benchmarks report them."""

import functools
import itertools
import math
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise._jax import imported_buffers

# The accuracy contract lets a result below this be zero.
_NEGLIGIBLE = 2.0**-120
_FLOAT64_EXPONENT = 0x7FF << 52


def select_platform() -> None:
    """Asks for the CPU when the CUDA plugin is installed with no NVIDIA driver to serve it.

    JAX would fall back to the CPU too, but after logging a traceback. This is for programs, to call
    before their first computation.
    """
    plugin = imported_buffers.has_cuda_plugin()
    driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    if plugin and not driver and not getattr(jax.config, "jax_platforms", None):
        jax.config.update("jax_platforms", "cpu")


def processor() -> str:
    """This machine's CPU, as a reader of timings needs to know it."""
    described = pathlib.Path("/proc/cpuinfo")
    model = described.exists() and re.search(r"model name\s*: (.+)", described.read_text())
    return f"{model[1] if model else platform.machine() + ' CPU'} with {os.cpu_count()} cores"


def worst_error(
    results: Any, reference: Callable[..., Any], *operands: Any, floor: float = 0.0
) -> float:
    """The largest distance of `results` from `reference` evaluated in float64, on the device.

    The unit is the ULP of a float result, or one step of an integer. Below `floor` in magnitude the
    unit stops shrinking, which suits results that come from a cancellation.
    """
    with jax.enable_x64():
        return float(_worst_error(results, operands, reference, floor))


def distance(results: Any, expected: Sequence[Any], *, floor: float = 0.0) -> float:
    """As `worst_error`, from the right values."""
    return worst_error(results, _unchanged, *expected, floor=floor)


def _unchanged(*arrays: Array) -> tuple[Array, ...]:
    return arrays


@functools.partial(jax.jit, static_argnames=("reference", "floor"))
def _worst_error(
    results: Any, operands: Sequence[Array], reference: Callable[..., Any], floor: float
) -> Array:
    pairs = zip(
        jax.tree.leaves(results), jax.tree.leaves(reference(*widened(operands))), strict=True
    )
    return jnp.stack([jnp.max(errors(got, want, floor), initial=0) for got, want in pairs]).max()


def promised_ulp(dtype: np.dtype) -> float:
    """The error bound of a result of this dtype, for an op that documents no other."""
    return 0 if not jnp.issubdtype(dtype, jnp.floating) else 4 if dtype.itemsize >= 4 else 1


def widened(arrays: Sequence[Any]) -> list[Any]:
    return [x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]


def errors(got: Array, want: Array, floor: Array | float) -> Array:
    """The error of each element, in the units of `worst_error`."""
    if got.shape != want.shape:
        raise ValueError(f"The result has shape {got.shape}, and its reference {want.shape}.")
    wide = got.astype(jnp.float64)
    distance = jnp.abs(wide - want.astype(jnp.float64))
    if not jnp.issubdtype(got.dtype, jnp.floating):
        # Neighbouring 64-bit integers can be equal as floats.
        return jnp.where(got == want, 0.0, jnp.maximum(distance, 1.0))
    info = jnp.finfo(got.dtype)
    magnitude = jnp.clip(jnp.abs(want), jnp.maximum(floor, float(info.tiny)), float(info.max))
    exponent = lax.bitcast_convert_type(magnitude, jnp.int64) & _FLOAT64_EXPONENT
    found = distance / (lax.bitcast_convert_type(exponent, jnp.float64) * float(info.eps))
    agree = (
        (jnp.isnan(wide) & jnp.isnan(want))
        | (jnp.isinf(wide) & (want * jnp.sign(wide) > float(info.max)))
        | (jnp.maximum(jnp.abs(wide), jnp.abs(want)) < _NEGLIGIBLE)
    )
    return jnp.where(agree, 0.0, jnp.where(jnp.isnan(found), jnp.inf, found))


def seconds_per_call(
    functions: Sequence[Callable[..., Any]], *args: Any, seconds: float = 0.1, rounds: int = 7
) -> list[float]:
    """The median wall-clock time of each function, after a warm-up, spending `seconds` on each.

    The functions take turns, so that a change in the machine's load reaches all of them. Every
    other round is in reverse, so that none always finds the caches as another left them.
    """

    def batch(function: Callable[..., Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    for function in functions:
        batch(function, 1)
    calls = math.ceil(seconds / rounds / max(batch(function, 2) for function in functions))
    orders = itertools.islice(itertools.cycle((1, -1)), rounds)
    samples = [[batch(f, calls) for f in functions[::step]][::step] for step in orders]
    return [statistics.median(times) for times in zip(*samples, strict=True)]
