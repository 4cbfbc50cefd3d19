"""The ways to measure a case. Each checks our result first, and returns figures by column."""

import functools
import operator
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from benchmarks import timing
from benchmarks.case import Case
from benchmarks.peers import pytorch
from jax_elemwise import offline
from jax_elemwise.core import backends
from jax_elemwise.diagnostics import measuring
from jax_elemwise.diagnostics.operands import Operand

Figures = dict[str, float]
# Called as `timing.kernel_microseconds` is.
Stopwatch = Callable[..., float]

_SIMULATED_ELEMENTS = 20_000
# Few enough that the arithmetic is lost in the dispatch, even on a CPU.
HOST_ELEMENTS = 8


def gpu(
    case: Case,
    backend: backends.Backend = "pallas",
    stopwatch: Stopwatch = timing.kernel_microseconds,
    with_pytorch: bool = True,
) -> Figures:
    """Kernel microseconds of ours, the peers and a copy, with errors and temporary memory."""
    host = case.draw()
    figures = _time_jax(case, host, backend, stopwatch)
    if with_pytorch and pytorch.device():
        figures |= _time_pytorch(case, host, stopwatch)
    read = case.bytes_moved - case.bytes_written
    streams = min(8, round(read / case.bytes_written))
    return figures | {"copy": _copy_microseconds(case.bytes_moved, streams, backend, stopwatch)}


def _time_jax(
    case: Case, host: list[np.ndarray], backend: backends.Backend, stopwatch: Stopwatch
) -> Figures:
    with case.precision():
        sets = [list(map(jnp.array, host)) for _ in range(timing.rotation(case.bytes_moved))]
        with je.backend(backend):
            ours = jax.jit(case.bind(case.ours)).lower(*sets[0]).compile()
        xla = jax.jit(case.bind(case.reference)).lower(*sets[0]).compile()
        return {
            "error": case.check(ours(*sets[0]), sets[0]),
            "xla error": case.error(xla(*sets[0]), sets[0]),
            "temporary bytes": temporary_bytes(ours),
            "ours": stopwatch(ours, sets),
            "xla": stopwatch(xla, sets),
        }


def _time_pytorch(case: Case, host: list[np.ndarray], stopwatch: Stopwatch) -> Figures:
    figures = {}
    sets = [list(map(pytorch.tensor, host)) for _ in range(timing.rotation(case.bytes_moved))]
    for column in ("compile", "torch"):
        if not (function := pytorch.variant(column, case.call)):
            continue
        try:
            results = pytorch.arrays(function(*sets[0]))
        except RuntimeError as error:  # torch.compile needs Triton and a C compiler.
            warnings.warn(f"{case.id} has no {column!r} column: {error}", stacklevel=1)
            continue
        figures[f"{column} error"] = case.error(results, host)
        figures[column] = stopwatch(function, sets, pytorch.wait)
    return figures


@functools.cache
def _copy_microseconds(
    bytes_moved: int, streams: int, backend: backends.Backend, stopwatch: Stopwatch
) -> float:
    """The faster of our kernel and XLA's at combining `streams` arrays into one.

    Reads are cheaper than writes, so the copy keeps the case's ratio of the two. It is a kernel
    because CUPTI's kernel records leave out `memcpy`, and it moves 32-bit words because XLA then
    uses 128-bit accesses.
    """
    words = max(1, round(bytes_moved / (streams + 1) / 16)) * 4

    def combine(*arrays: jax.Array) -> jax.Array:
        return ~functools.reduce(operator.xor, arrays or [jax.lax.iota(jnp.uint32, words)])

    operands = (Operand((words,), "uint32"),) * streams
    copy = Case("copy", "xor", je.fuse(combine), combine, operands)
    figures = _time_jax(copy, copy.draw(), backend, stopwatch)
    return min(figures["ours"], figures["xla"]) * bytes_moved / copy.bytes_moved


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    analysis: Any = compiled.memory_analysis()
    return analysis.temp_size_in_bytes


def static(case: Case, target: str = "h100") -> Figures:
    """Instructions per byte moved, at the real shapes, after a check on reduced ones."""
    small = case.reduced(_SIMULATED_ELEMENTS)
    with case.precision():
        arrays = small.draw()
        with je.backend("simulate"):
            results = jax.jit(small.bind(small.ours))(*arrays)
        figures = {"error": small.check(results, arrays)}
        with je.backend("pallas"):
            ours = offline.build(case.bind(case.ours), *case.abstract, target=target)
        xla = offline.build(case.bind(case.reference), *case.abstract, target=target)
    figures["temporary bytes"] = temporary_bytes(ours.compiled)
    for column, build in (("ours", ours), ("xla", xla)):
        kernels = build.pallas_kernels + build.xla_kernels
        figures[f"{column} kernels"] = kernels
        # Threads of different kernels do different shares of the work, so their counts do not add.
        if kernels == 1:
            thread_bytes = build.hot.stored_bytes * case.bytes_moved / case.bytes_written
            figures[column] = build.hot.count() / thread_bytes
            figures[f"{column} mufu"] = build.hot.slow_unit / thread_bytes
            figures[f"{column} bytes/thread"] = thread_bytes
            # The count takes the shorter side of each branch, so with any it is a lower bound.
            figures[f"{column} branches"] = build.hot.count("BRA")
    return figures


def host(case: Case) -> Figures:
    """Microseconds per eager call on tiny arrays, and seconds for the first call."""
    small, reference = case.reduced(HOST_ELEMENTS), case.reference
    on_cpu = jax.default_backend() == "cpu"
    if not hasattr(jnp, case.name) and not isinstance(reference, jax.stages.Wrapped):
        # Several of `jax.nn`'s functions dispatch op by op, and would be too easy a peer.
        reference = jax.jit(reference, static_argnames=[*case.sizes, *case.keywords])
    ours, xla = small.bind(case.ours), small.bind(reference)
    with case.precision():
        arrays = jax.block_until_ready(list(map(jnp.array, small.draw())))
        figures = {
            "ours first s": _cold_seconds(lambda: ours(*arrays)),
            "xla first s": _cold_seconds(lambda: xla(*arrays)),
            "error": small.check(ours(*arrays), arrays, on_xla=on_cpu),
        }
        seconds = measuring.seconds_per_call((ours, xla), *arrays)
        figures |= {"ours": seconds[0] * 1e6, "xla": seconds[1] * 1e6}
        if on_cpu:  # where the first call compiled no kernel
            h100 = jax.sharding.SingleDeviceSharding(offline.devices("h100")[0])
            operands = [x.update(sharding=h100) for x in case.abstract]
            function = jax.jit(case.bind(case.ours), out_shardings=h100)
            with je.backend("pallas"):
                figures["H100 compile s"] = _cold_seconds(
                    lambda: function.lower(*operands).compile()
                )
    return figures


def _cold_seconds(action: Callable[[], Any]) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start
