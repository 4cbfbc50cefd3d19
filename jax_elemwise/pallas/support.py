"""What kernels cover. Each check returns the reason why there can be no kernel, or `None`."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_elemwise._jax import compat
from jax_elemwise.ir.spec import MAX_BUFFERS, Kernel

FLOAT8 = frozenset(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
FLOAT8_CAPABILITY = (8, 9)
FLOATS = FLOAT8 | frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
DTYPES = FLOATS | INTEGERS | {np.dtype(bool)}


def refusal(name: str, backend: str, reason: str) -> Exception:
    """The error of a backend that promises a kernel and cannot make one."""
    return NotImplementedError(
        f"{name} cannot run on the {backend!r} backend: {reason}. The 'auto' backend uses XLA here."
    )


def dtype_obstacle(dtypes: Iterable[Any]) -> str | None:
    return next((f"kernels do not cover the dtype {d}" for d in dtypes if d not in DTYPES), None)


def kernel_obstacle(kernel: Kernel, capability: tuple[int, int]) -> str | None:
    from jax_elemwise.pallas import scalar  # loads MLIR's dialects, and needs this module's dtypes

    if capability < compat.OLDEST_CAPABILITY:
        return _too_old("kernels", compat.OLDEST_CAPABILITY, capability)
    if (count := len(kernel.operands) + len(kernel.results)) > MAX_BUFFERS:
        return f"a kernel takes at most {MAX_BUFFERS} operands and results, and this has {count}"
    programs = [section.program for section in kernel.sections]
    programs += [s.program for x in kernel.sections for v in x.reads + x.writes for s in v.shifts]
    steps = [step for program in programs for step in program.listing("kernel").steps]
    dtypes = {x.dtype for x in (*kernel.operands, *kernel.results)}
    dtypes |= {x.dtype for step in steps for x in (*step.operands, step.result)}
    if reason := dtype_obstacle(dtypes):
        return reason
    if dtypes & FLOAT8 and capability < FLOAT8_CAPABILITY:
        return _too_old("float8 kernels", FLOAT8_CAPABILITY, capability)
    for step in steps:
        if not scalar.covers(step):
            return f"kernels do not cover {step.primitive.name!r} on {step.operands[0].dtype}"
    return None


def _too_old(what: str, needed: tuple[int, int], found: tuple[int, int]) -> str:
    return f"{what} need compute capability {needed[0]}.{needed[1]}, not {found[0]}.{found[1]}"
