"""What `python -m jax_elemwise` prints: the device and route, and a few ops beside JAX's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from jax_elemwise.core import backends
from jax_elemwise.diagnostics import measuring

_ROW = "{:<10}{:<10}{:>10}{:>10}{:>10}{:>10}{:>10}"
_CASES = (
    *((name, "bfloat16") for name in ("silu", "gelu", "mish", "softplus")),
    *((name, "float32") for name in ("sigmoid", "softplus", "sin", "arctan")),
)


def show() -> None:
    device, backend = jax.devices()[0], backends.current()
    name = measuring.processor() if device.platform == "cpu" else device.device_kind
    # On a GPU the array must be far larger than the cache, and outlast the host's dispatch.
    size = 2**12 if backend == "simulate" else 2**28 if device.platform == "gpu" else 2**21
    print(f"Device:  {name} ({device.platform}), JAX {jax.__version__}")
    print(f"Backend: {backend}; an eager call compiles to this\n")
    print(*je.explain(je.mish, jax.ShapeDtypeStruct((size,), jnp.bfloat16)).entries, sep="\n")
    print(f"\n{size:,} elements; errors against float64, wall-clock times")
    print(_ROW.format("", "", "ULP ours", "ULP JAX", "us ours", "us JAX", "speed-up"))
    for name, dtype in _CASES:
        options = {"approximate": False} if name == "gelu" else {}
        ours = functools.partial(getattr(je, name), **options)
        reference = functools.partial(
            getattr(jnp if hasattr(jnp, name) else jax.nn, name), **options
        )
        figures = _comparison(ours, jax.jit(reference), _sample(size, dtype))
        print(_ROW.format(name, dtype, *figures), flush=True)


def _sample(size: int, dtype: str) -> jax.Array:
    period = min(size, 2**20)
    values = np.random.default_rng(0).uniform(-8, 8, period).astype(jnp.dtype(dtype))
    return jnp.tile(values, size // period)


def _comparison(ours: Callable[..., Any], reference: Callable[..., Any], x: jax.Array) -> list[str]:
    errors = [measuring.worst_error(function(x), reference, x) for function in (ours, reference)]
    our_time, reference_time = measuring.seconds_per_call((ours, reference), x)
    return [
        *(f"{error:.2f}" for error in errors),
        *(f"{seconds * 1e6:.0f}" for seconds in (our_time, reference_time)),
        f"{reference_time / our_time:.2f}",
    ]
