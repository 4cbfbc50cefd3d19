"""How one library's turn is timed, and the allocator's settings. Every process shares these."""

import argparse
import ctypes
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

_TURN_SECONDS = 0.03
# A call that takes this long is timed once.
_LONG_SECONDS = 0.15
# The parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def turn(run: Callable[[], Any], seconds: float = _TURN_SECONDS) -> float:
    """The median seconds of the later half of some calls of `run`, which waits for its result."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        if times[0] > _LONG_SECONDS:
            return times[0]
    # The cache takes a while to drop another process's arrays. Counting those would favour
    # a column that follows one with the same operands.
    return statistics.median_low(times[len(times) // 2 :])


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, so that reuse takes no page faults.

    Call it before any thread starts: a thread's own arena maps large blocks whatever the limits.
    """
    settings = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_THRESHOLD: 2**30, _ARENA_MAX: 1}
    if platform.libc_ver()[0] != "glibc":
        raise OSError("raising malloc's thresholds needs glibc")
    if not all(ctypes.CDLL(None).mallopt(*setting) for setting in settings.items()):
        raise OSError("this glibc refused to raise malloc's thresholds")


def add_malloc_option(add_argument: Callable[..., Any]) -> None:
    """Adds `--malloc` to a parser. It takes effect as it is parsed, before any thread starts."""

    def applied(choice: str) -> str:
        if choice == "raised":
            try:
                keep_freed_memory()
            except OSError as error:
                raise argparse.ArgumentTypeError(str(error)) from None
        return choice

    add_argument(
        "--malloc",
        type=applied,
        choices=("default", "raised"),
        default="default",
        help="raised: glibc keeps freed memory, so no library pays for page faults",
    )
