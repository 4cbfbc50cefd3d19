"""The PTX of one kernel of ours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_elemwise._jax import compat
from jax_elemwise.ir import spec
from jax_elemwise.offline import compiler, mosaic_calls, toolchain


@functools.lru_cache(maxsize=1024)
def kernel_ptx(kernel: spec.Kernel, target: str = "h100") -> str:
    """The PTX that `kernel` compiles to for the GPU called `target`."""
    from jax_elemwise.pallas import launch  # Imports Mosaic, which is slow and sets variables.

    operands = [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in kernel.operands]
    x64 = jax.enable_x64.value or any(b.dtype.itemsize == 8 for b in kernel.results)
    with jax.enable_x64(x64):
        return function_ptx(lambda *arrays: launch.call(kernel, arrays), operands, target)


def function_ptx(
    fn: Callable[..., Any], operands: Sequence[jax.ShapeDtypeStruct], target: str
) -> str:
    """The PTX of the one Mosaic kernel that `fn` launches."""
    capability = toolchain.capability(target)
    toolchain.require_compiler()
    x64 = jax.enable_x64.value or any(x.dtype.itemsize == 8 for x in operands)

    def lower() -> list[str]:
        # JAX caches a lowering by function, whatever the architecture, so the function is new.
        jitted = jax.jit(lambda *arrays: fn(*arrays))
        with compat.mosaic_architecture(capability), jax.enable_x64(x64):
            lowered = jitted.trace(*operands).lower(lowering_platforms=("cuda",))
        calls = mosaic_calls.in_module(lowered.compiler_ir())
        return [str(op.attributes["mhlo.backend_config"]) for op in calls]

    calls = compat.outside_any_trace(lower)
    if len(calls) != 1:
        raise ValueError(f"Expected one Mosaic GPU kernel, found {len(calls)}.")
    return compiler.mosaic_ptx(calls[0], target)
