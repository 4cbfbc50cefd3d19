"""Kernel time on a GPU, from CUPTI's records of the launches."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax

# Buffers are rotated until this many bytes pass between two uses of one: four times a B200's L2.
_ROTATED_BYTES = 512_000_000
_RUNS = 32


def rotation(bytes_moved: int) -> int:
    """How many sets of operands keep a case out of the cache. Too small a case stays there."""
    return min(_RUNS, math.ceil(_ROTATED_BYTES / bytes_moved))


class _Launches:
    """A sequence of calls that passes for a `jax.stages.Wrapped`.

    The profiler runs one of those as it is. It would trace any other function into one program.
    """

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run

    def __call__(self) -> None:
        self._run()

    def trace(self) -> Any:
        raise TypeError("A sequence of launches cannot be traced.")

    lower = trace


def kernel_microseconds(
    function: Callable[..., Any],
    operand_sets: Sequence[Sequence[Any]],
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> float:
    """The median over 32 calls of the time in a compiled function's kernels, from any library."""
    from jax.experimental.mosaic.gpu import profiler

    def run() -> None:
        # Results stay alive for a turn, so that the allocator rotates their buffers too.
        results: list[Any] = [None] * len(operand_sets)
        for i in range(_RUNS):
            results[i % len(results)] = function(*operand_sets[i % len(results)])
        wait(results)

    # `measure` warms up with one pass. CUPTI stays attached, since every case uses it again.
    _, kernels = profiler.Cupti(finalize=False).measure(_Launches(run), aggregate=False)()
    if not kernels or len(kernels) % _RUNS:
        raise RuntimeError(f"CUPTI recorded {len(kernels or ())} kernels for {_RUNS} equal calls")
    per_call = len(kernels) // _RUNS
    calls = (kernels[start : start + per_call] for start in range(0, len(kernels), per_call))
    return 1e3 * statistics.median(sum(ms for _, ms in call) for call in calls)
