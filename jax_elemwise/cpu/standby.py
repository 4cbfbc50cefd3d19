"""Generates the code that keeps a thread of XLA's pool ready for the next kernel.

The pool's threads fall asleep sooner than JAX gets from one call to the next. Waking one holds up
the caller, and the thread then starts late. So a thread that has helped with a kernel polls a slot
for a moment, and the next kernel puts its work there. XLA cannot use the thread meanwhile, so it
stands by only after those kernels that another usually follows.
"""

import ctypes
import time

from jax_elemwise.cpu.builder import CACHE_LINE, Function, Value

# A thread stands by for a quarter of the time that it worked, up to this. A short kernel leaves
# JAX's code in the cache, so the next call comes before the pool sleeps.
_MOST_NANOSECONDS = 100_000
# While no kernel follows one, its threads stand by half as often each time, down to this.
_RAREST_RUNS = 64
_SLOTS, _COUNTERS = 256, 2039
# A slot holds one of these, or the address of some work.
_VACANT, _WAITING = 0, 1


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_int64), ("nanoseconds", ctypes.c_int64))


def count_run(kernel: Value) -> Value:
    """Gives whether the threads are to stand by after this run."""
    count = _misses(kernel).atomic("add", 1)
    return (count & (count - 1)).eq(0) | (count % _RAREST_RUNS).eq(0)


def hand_over(number: Value, work: Value) -> Value:
    """Gives whether the thread with this number was standing by, and now has the work."""
    return _slot(number).replace(_WAITING, work)


def wait(number: Value, kernel: Value, began: Value) -> Value:
    """Stands by as thread `number`, which `began` on `kernel` then. Gives the next work, or 0."""
    function, slot = number.function, _slot(number)
    work = function.variable(0)
    with function.when(slot.replace(_VACANT, _WAITING)):
        ended = now(function)
        deadline = ended + ((ended - began) / 4).at_most(_MOST_NANOSECONDS)
        with function.repeat() as stop_if:
            stop_if(slot.atomic("add", 0).ne(_WAITING) | (now(function) > deadline))
            function.call("sched_yield")  # the caller may be waiting for this very core
        held = slot.atomic("xchg", _VACANT)
        with function.when(held.ne(_WAITING)):
            work.store(held)
            _misses(kernel).atomic("xchg", 0)
    return work.load()


def _misses(kernel: Value) -> Value:
    """The address of the count of a kernel's runs since a thread last got work after it.

    It outlives the kernel, as a thread may. Kernels that share one only mislead each other.
    """
    return kernel.function.zeros("misses", _COUNTERS * 8) + kernel % _COUNTERS * 8


def _slot(number: Value) -> Value:
    return number.function.zeros("slots", _SLOTS * CACHE_LINE) + number % _SLOTS * CACHE_LINE


def now(function: Function) -> Value:
    moment = function.allocate(ctypes.sizeof(_Timespec))
    function.call("clock_gettime", time.CLOCK_MONOTONIC, moment)
    return moment[_Timespec.seconds] * 10**9 + moment[_Timespec.nanoseconds]
