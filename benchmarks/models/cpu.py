"""Times whole programs on the CPU: the scientific ones, and the networks at a CPU's size."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.models import figures, measurement, networks, scientific
from jax_elemwise.diagnostics import measuring

NAMES = (*scientific.PROGRAMS, *measurement.NAMES)
_SIZES = {
    "conv": networks.Size(4, 28, 64, 2),
    "decode": networks.Size(8, 512, 512, 2),
}
_USUAL_SIZE = networks.Size(4, 256, 256, 2)
# Relative to the norm of each result. Both sides compute in float64.
_TOLERANCE = 1e-12


def measure(name: str, *, small: bool = False) -> dict[str, dict[str, float]]:
    """Each variant's figures (see `figures.of`) and `microseconds`, for one of `NAMES`."""
    with jax.default_device(jax.devices("cpu")[0]):
        if name in scientific.PROGRAMS:
            with jax.enable_x64():
                return _scientific(name, small)
        size = _SIZES.get(name.partition("-")[0], _USUAL_SIZE)
        return measurement.measure(name, timed=True, small=small, size=size)


def _scientific(name: str, small: bool) -> dict[str, dict[str, float]]:
    program = scientific.PROGRAMS[name][0]
    arrays = list(map(jnp.asarray, scientific.operands(name, 100 if small else scientific.POINTS)))
    compiled: dict[str, Any] = {}
    for variant in ("stock", "install"):
        with measurement.using(variant):
            compiled[variant] = jax.jit(program).lower(*arrays).compile()
    measurement.compare(
        name, {variant: step(*arrays) for variant, step in compiled.items()}, _TOLERANCE
    )
    seconds = measuring.seconds_per_call(
        list(compiled.values()), *arrays, seconds=0.05 if small else 2
    )
    return {
        variant: figures.of(step) | {"microseconds": 1e6 * time}
        for (variant, step), time in zip(compiled.items(), seconds, strict=True)
    }
