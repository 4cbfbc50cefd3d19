"""The PTX of one kernel of ours."""

import functools

from jax_elemwise._jax import compat
from jax_elemwise.ir import spec
from jax_elemwise.offline import compiler, mosaic_calls, toolchain


@functools.lru_cache(maxsize=1024)
def kernel_ptx(kernel: spec.Kernel, target: str = "h100") -> str:
    """The PTX that `kernel` compiles to for the GPU called `target`."""
    from jax_elemwise.pallas import launch  # Imports Mosaic, which is slow and sets variables.

    capability = toolchain.capability(target)
    toolchain.require_compiler()

    def lower() -> list[str]:
        built = functools.partial(launch.call, kernel)
        lowered = launch.lower_standalone(built, kernel, capability, None)
        calls = mosaic_calls.in_module(lowered.compiler_ir())
        return [str(op.attributes["mhlo.backend_config"]) for op in calls]

    calls = compat.outside_any_trace(lower)
    if len(calls) != 1:
        raise ValueError(f"Expected one Mosaic GPU kernel, found {len(calls)}.")
    return compiler.mosaic_ptx(calls[0], target)
