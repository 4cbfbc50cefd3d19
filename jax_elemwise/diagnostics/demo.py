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
from jax_elemwise.offline import toolchain

_ROW = "{:<10}{:>10}{:>10}{:>12}{:>12}{:>10}"


def show() -> None:
    device, backend = jax.devices()[0], backends.current()
    route = _route()
    print(f"Device:  {device.device_kind} ({device.platform}), JAX {jax.__version__}")
    print(f"Backend: {backend}; an eager call runs {route}\n")

    # On a GPU the array must be far larger than the cache, and outlast the host's dispatch.
    on_gpu = device.platform == "gpu" and backend != "simulate"
    x = _sample(2**12 if backend == "simulate" else 2**28 if on_gpu else 2**20)
    print(f"{x.size:,} bfloat16 elements; errors against float64, wall-clock times")
    print(_ROW.format("", "ULP ours", "ULP JAX", "us ours", "us JAX", "speed-up"))
    for name, options in (
        *((name, {}) for name in ("exp", "tanh", "sigmoid", "silu", "mish", "softplus")),
        ("gelu", {"approximate": False}),
    ):
        ours = functools.partial(getattr(je, name), **options)
        stock = functools.partial(getattr(jnp if name == "exp" else jax.nn, name), **options)
        print(_ROW.format(name, *_comparison(ours, jax.jit(stock), x)), flush=True)
    if device.platform == "cpu":
        print("\nThe kernels are for NVIDIA GPUs, so these times say nothing about them.")
        _show_simulation()


def _sample(size: int) -> jax.Array:
    period = min(size, 2**20)
    values = np.random.default_rng(0).uniform(-8, 8, period).astype(jnp.bfloat16)
    return jnp.tile(values, size // period)


def _route() -> str:
    lowered = je.mish.lower(jax.ShapeDtypeStruct((2**20,), jnp.bfloat16))  # type: ignore[attr-defined]
    if backends.current() == "simulate":
        return "the Pallas kernel's PTX in the simulator"
    return "a Pallas kernel" if "@mosaic_gpu" in lowered.as_text() else "on XLA"


def _comparison(ours: Callable[..., Any], stock: Callable[..., Any], x: jax.Array) -> list[str]:
    errors = [measuring.worst_error(function(x), stock, x) for function in (ours, stock)]
    our_time, stock_time = measuring.seconds_per_call((ours, stock), x)
    return [
        *(f"{error:.2f}" for error in errors),
        *(f"{seconds * 1e6:.0f}" for seconds in (our_time, stock_time)),
        f"{stock_time / our_time:.2f}",
    ]


def _show_simulation() -> None:
    try:
        toolchain.require_compiler()
    except ImportError as missing:
        print(f"No kernel was simulated. {missing}")
        return
    x = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    x = x[np.isfinite(x.astype(np.float32))]
    with je.backend("simulate"):
        y = je.mish(x)
    print(
        f"The H100 kernel for mish, simulated on all {x.size:,} finite bfloat16 inputs, is within "
        f"{measuring.worst_error(y, jax.nn.mish, x):.2f} ULP."
    )
