"""Run-time settings of the simulator, and the record of what it ran.

They hold for the whole process, because XLA makes its callbacks on threads of its own.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping

import jax

from jax_elemwise.ir import spec
from jax_elemwise.simulator import approximate, memory


@dataclasses.dataclass(frozen=True)
class Launch:
    """One finished run of a kernel, and the kinds of approximate instruction that it executed."""

    kernel: spec.Kernel
    ptx: str = dataclasses.field(repr=False)
    approximations: frozenset[str]
    traffic: tuple[memory.Traffic, ...] | None = dataclasses.field(repr=False)

    def sector_efficiency(self, buffer: str = "") -> float:
        """Bytes that warps asked for, over the bytes of the 32-byte sectors that they touched.

        `buffer` narrows it to "operand", "result", or one buffer such as "operand 1".
        """
        if self.traffic is None:
            raise ValueError("Sectors are counted only under `recording(sectors=True)`.")
        chosen = [t for t in self.traffic if not buffer or f"{buffer} " in f"{t.buffer} "]
        if not chosen:
            raise ValueError(f"The launch made no access to {buffer or 'any buffer'}.")
        return sum(t.useful_bytes for t in chosen) / (32 * sum(t.sectors for t in chosen))


@dataclasses.dataclass(frozen=True, eq=False)
class _Recorder:
    launches: list[Launch]
    sectors: bool


_recorders: list[_Recorder] = []
_signs: Mapping[str, int] = {}


@contextlib.contextmanager
def recording(sectors: bool = False) -> Iterator[list[Launch]]:
    """Yields a list that gains every launch simulated inside the block.

    With `sectors`, launches also measure how well their accesses coalesce, which is slower.
    """
    _finish_pending_work()
    _recorders.append(recorder := _Recorder([], sectors))
    try:
        yield recorder.launches
    finally:
        _finish_pending_work()
        _recorders.remove(recorder)


@contextlib.contextmanager
def approximation_errors(signs: Mapping[str, int]) -> Iterator[None]:
    """Moves approximate instructions to the top (+1) or bottom (-1) of their documented error.

    `signs` has a key for each kind to move: ex2, lg2, rcp, rsqrt, sqrt, sin, cos, tanh or div. The
    others return the nearest value. Nothing is recompiled.
    """
    global _signs
    for kind, sign in signs.items():
        if kind not in approximate.KINDS:
            raise ValueError(f"Unknown instruction {kind!r}; choose from {approximate.KINDS}.")
        if sign not in (-1, 0, 1):
            raise ValueError(f"The sign for {kind} must be -1, 0 or 1, got {sign!r}.")
    _finish_pending_work()
    previous, _signs = _signs, {kind: int(sign) for kind, sign in signs.items()}
    try:
        yield
    finally:
        _finish_pending_work()
        _signs = previous


def sign_combinations(launches: Launch | Iterable[Launch]) -> list[dict[str, int]]:
    """Every choice of +1 or -1 for the approximate instructions that were used; `[{}]` for none."""
    launches = [launches] if isinstance(launches, Launch) else launches
    kinds = sorted({kind for launch in launches for kind in launch.approximations})
    choices = itertools.product((1, -1), repeat=len(kinds))
    return [dict(zip(kinds, signs, strict=True)) for signs in choices]


def current_signs() -> Mapping[str, int]:
    return _signs


def counting_sectors() -> bool:
    return any(recorder.sectors for recorder in _recorders)


def record(launch: Launch) -> None:
    for recorder in _recorders:
        recorder.launches.append(launch)


def _finish_pending_work() -> None:
    """JAX dispatches asynchronously, and a launch must see the settings it was called under."""
    for array in jax.live_arrays():
        # A failure belongs to whoever reads that array, and is raised again there.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()
