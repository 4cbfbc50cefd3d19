"""The PTX of one kernel of ours."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from jax_elemwise import compat
from jax_elemwise.offline import compiler, toolchain
from jax_elemwise.pallas import spec


@functools.lru_cache(maxsize=1024)
def kernel_ptx(kernel: spec.Kernel, target: str = "h100") -> str:
    """The PTX that `kernel` compiles to for the GPU called `target`."""
    from jax_elemwise.pallas import launch

    operands = [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in kernel.operands]
    return function_ptx(lambda *arrays: launch.call(kernel, arrays), operands, target)


def function_ptx(
    fn: Callable[..., Any], operands: Sequence[jax.ShapeDtypeStruct], target: str
) -> str:
    """The PTX of the one Mosaic kernel that `fn` launches."""
    capability = toolchain.capability(target)
    toolchain.require_compiler()

    def lower() -> list[tuple[str, str]]:
        # JAX caches a lowering by function, whatever the architecture, so the function is new.
        jitted = jax.jit(lambda *arrays: fn(*arrays))
        with compat.mosaic_architecture(capability), jax.enable_x64(True):
            lowered = jitted.trace(*operands).lower(lowering_platforms=("cuda",))
        return _mosaic_calls(lowered.compiler_ir())

    # The caller may be in the middle of a trace or under a mesh. A new thread is in neither.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        calls = thread.submit(lower).result()
    if len(calls) != 1:
        raise ValueError(f"Expected one Mosaic GPU kernel, found {len(calls)}.")
    return compiler.mosaic_ptx(*calls[0], target)


def _mosaic_calls(module: Any) -> list[tuple[str, str]]:
    calls = []

    def visit(op: Any) -> ir.WalkResult:
        if op.name == "stablehlo.custom_call":
            name = op.attributes["call_target_name"].value
            if name.startswith("mosaic_gpu"):
                calls.append((name, str(op.attributes["mhlo.backend_config"])))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls
