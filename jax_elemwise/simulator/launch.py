"""Launches a kernel on the simulator: from a JAX trace, on the host, or a few blocks at a time."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_elemwise import offline
from jax_elemwise.ir import spec
from jax_elemwise.pallas import plan
from jax_elemwise.simulator import machine, memory, settings
from jax_elemwise.simulator.errors import SimulationError
from jax_elemwise.simulator.semantics import Lanes

Contents = Lanes | Callable[[Lanes], Any]


@dataclasses.dataclass(frozen=True)
class Written:
    """The elements of a result that some blocks wrote, in increasing order, and their values."""

    indices: Lanes
    values: Lanes


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A kernel's code and launch shape. Its parameters are the operands, then unaliased results."""

    kernel: spec.Kernel
    ptx: str
    blocks: int
    threads: int
    shared_bytes: int = 0


def call(kernel: spec.Kernel, operands: Sequence[Any]) -> list[jax.Array]:
    """Stands in for `pallas.launch.call`. The kernel is compiled now, and run by a callback."""
    _check_operands(kernel, operands)
    compiled = _compile(kernel)

    # A callback's thread may not have 64-bit types enabled, so those cross as pairs of words.
    def carrier(buffer: spec.Buffer) -> jax.ShapeDtypeStruct:
        if buffer.dtype.itemsize == 8:
            return jax.ShapeDtypeStruct((buffer.size, 2), np.uint32)
        return jax.ShapeDtypeStruct((buffer.size,), buffer.dtype)

    def recast(x: Any, dtype: Any) -> jax.Array:
        return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)  # type: ignore[no-any-return]

    carriers = [carrier(buffer) for buffer in kernel.results]

    def callback(*arrays: Any) -> list[Lanes]:
        pairs = zip(arrays, kernel.operands, strict=True)
        results = run_compiled(compiled, [np.ravel(np.asarray(x)).view(b.dtype) for x, b in pairs])
        return [y.view(c.dtype).reshape(c.shape) for y, c in zip(results, carriers, strict=True)]

    sent = [recast(x, carrier(b).dtype) for x, b in zip(operands, kernel.operands, strict=True)]
    received = jax.pure_callback(callback, carriers, *sent, vmap_method="sequential")
    return [recast(y, b.dtype) for y, b in zip(received, kernel.results, strict=True)]


def run(kernel: spec.Kernel, operands: Sequence[Lanes], target: str = "h100") -> list[Lanes]:
    """Runs the whole kernel on flat NumPy arrays, which it leaves unchanged."""
    return run_compiled(_compile(kernel, target), [np.asarray(x) for x in operands])


def run_blocks(
    kernel: spec.Kernel, operands: Sequence[Contents], blocks: Iterable[int], target: str = "h100"
) -> list[Written]:
    """Runs only `blocks`, allocating no buffer. Negative numbers count from the grid's end.

    An operand is an array, or a function from an int64 array of element numbers to their values.
    """
    return run_compiled_blocks(_compile(kernel, target), operands, blocks)


def run_compiled(compiled: Compiled, operands: Sequence[Lanes]) -> list[Lanes]:
    results = _launch(compiled, operands, None)
    return [np.asarray(region.contents).view(region.dtype) for region in results]


def run_compiled_blocks(
    compiled: Compiled, operands: Sequence[Contents], blocks: Iterable[int]
) -> list[Written]:
    chosen = np.fromiter(blocks, np.int64)
    if (outside := chosen[(chosen < -compiled.blocks) | (chosen >= compiled.blocks)]).size:
        raise ValueError(f"There is no block {outside[0]} in a grid of {compiled.blocks}.")
    return [_written(r) for r in _launch(compiled, operands, np.unique(chosen % compiled.blocks))]


def _compile(kernel: spec.Kernel, target: str = "h100") -> Compiled:
    ptx = offline.kernel_ptx(kernel, target)
    machine.load(ptx)  # An unknown instruction is reported here, and not from inside a callback.
    chosen = plan.plan(kernel)
    return Compiled(kernel, ptx, chosen.blocks, plan.THREADS, chosen.shared_bytes)


def _check_operands(kernel: spec.Kernel, operands: Sequence[Any]) -> None:
    if len(operands) != len(kernel.operands):
        raise TypeError(
            f"{kernel.name} takes {len(kernel.operands)} operands, got {len(operands)}."
        )
    for k, (x, buffer) in enumerate(zip(operands, kernel.operands, strict=True)):
        if not callable(x) and (x.shape != (buffer.size,) or x.dtype != buffer.dtype):
            raise TypeError(
                f"Operand {k} of {kernel.name} must be {buffer.dtype}[{buffer.size}], "
                f"got {x.dtype}{list(x.shape)}."
            )


def _launch(
    compiled: Compiled, operands: Sequence[Contents], blocks: Lanes | None
) -> list[memory.Region]:
    """Runs `blocks` without storage for results, or the whole grid with it. Returns the results."""
    kernel, whole = compiled.kernel, blocks is None
    _check_operands(kernel, operands)
    parameters = []
    for k, (x, buffer) in enumerate(zip(operands, kernel.operands, strict=True)):
        contents = x if callable(x) else np.ascontiguousarray(x).view(np.uint8)
        parameters.append(memory.Region(f"operand {k}", buffer.nbytes, buffer.dtype, contents))
    results, aliased = [], {result: operand for operand, result in kernel.aliases}
    for k, buffer in enumerate(kernel.results):
        if k in aliased:
            region, x = parameters[aliased[k]], operands[aliased[k]]
            region.name += f" and result {k}"
            region.contents = np.array(region.contents) if whole else _as_function(x)
        else:
            storage = np.empty(buffer.nbytes, np.uint8) if whole else None
            region = memory.Region(f"result {k}", buffer.nbytes, buffer.dtype, storage, False)
            parameters.append(region)
        region.writable = True
        results.append(region)

    traffic: list[memory.Traffic] | None = [] if settings.counting_sectors() else None
    execution = _thread(os.getpid()).submit(
        machine.execute,
        machine.load(compiled.ptx),
        parameters,
        np.arange(compiled.blocks) if blocks is None else blocks,
        grid_size=compiled.blocks,
        block_size=compiled.threads,
        shared_bytes=compiled.shared_bytes,
        signs=settings.current_signs(),
        traffic=traffic,
    )
    try:
        approximations = execution.result()
        for k, region in enumerate(results):
            memory.check_writes(region, whole and k not in aliased, compiled.threads)
    except SimulationError as error:
        raise SimulationError(f"In kernel {kernel.name}: {error}.") from None
    counted = None if traffic is None else tuple(traffic)
    settings.record(settings.Launch(kernel, compiled.ptx, approximations, counted))
    return results


def _as_function(x: Contents) -> Callable[[Lanes], Any]:
    return x if callable(x) else x.take


def _written(region: memory.Region) -> Written:
    positions, data = [np.empty(0, np.int64)], [np.empty(0, np.uint8)]
    for access in region.writes:
        assert access.data is not None
        positions.append((access.offsets[:, None] + np.arange(access.size)).ravel())
        data.append(access.data.view(np.uint8))
    offsets, item = np.concatenate(positions), region.dtype.itemsize
    order = np.argsort(offsets)
    indices, counts = np.unique(offsets // item, return_counts=True)
    if (partial := indices[counts != item]).size:
        raise SimulationError(f"Element {partial[0]} of {region.name} is written only in part.")
    return Written(indices, np.concatenate(data)[order].view(region.dtype))


@functools.cache
def _thread(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """The thread that does all arithmetic. A forked process needs one of its own."""
    return concurrent.futures.ThreadPoolExecutor(1, "simulator", _keep_subnormals)


def _keep_subnormals() -> None:
    """XLA's threads flush subnormals to zero, and a thread inherits its creator's mode."""
    if sys.platform == "linux":
        default_environment = ctypes.c_void_p(-1)
        ctypes.CDLL(None).fesetenv(default_environment)
    if not (np.array([1], np.uint32).view(np.float32) * np.float32(2)).view(np.uint32)[0]:
        raise RuntimeError("This thread flushes subnormals, so it cannot simulate a GPU.")
