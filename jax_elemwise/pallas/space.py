"""A loop nest's iteration space, in the memory order of its first write and fully merged."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from jax_elemwise.ir import axes
from jax_elemwise.ir.axes import Axis
from jax_elemwise.ir.spec import Buffer, Kernel, LoopNest, footprint
from jax_elemwise.pallas import access
from jax_elemwise.pallas.access import AccessGroup, AccessPattern
from jax_elemwise.pallas.intrinsics import DIALECT

# A read of under 1/8 as many elements as there are points is a broadcast, served by the cache.
_STREAMED_SHARE = 8


class Use(NamedTuple):
    """A loop nest's read or write at this position, with the buffer behind it."""

    written: bool
    position: int
    pattern: AccessPattern
    buffer: Buffer

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize

    @property
    def footprint(self) -> int:
        return footprint(self.pattern.axes)


@dataclasses.dataclass(frozen=True)
class ThreadTile:
    """The accesses for the points that a thread handles together."""

    points: int
    reads: tuple[AccessGroup, ...]
    writes: tuple[AccessGroup, ...]


class Space:
    """`written` and `loaded` are its uses of buffers, and `streamed` the loads that reach DRAM."""

    def __init__(self, kernel: Kernel, nest: LoopNest) -> None:
        self.kernel, self.nest = kernel, nest
        views = (*nest.writes, *nest.reads)
        merged = axes.merged(nest)
        self.shape = [n for n, _ in merged]
        self.size = math.prod(self.shape)
        patterns = [
            AccessPattern(
                view,
                tuple(Axis(n, view.strides[i]) for n, i in merged),
                view.strides[0] if nest.summed else 0,
            )
            for view in views
        ]
        used = nest.program.basic_block(DIALECT).reads()
        self.writes = dict(enumerate(patterns[: len(nest.writes)]))
        self.reads = dict(itertools.compress(enumerate(patterns[len(nest.writes) :]), used))
        # A sum is stored once for many rows, so it does not set the pace.
        self.written = [
            Use(True, i, pattern, kernel.results[pattern.view.buffer or 0])
            for i, pattern in self.writes.items()
            if i not in nest.summed
        ]
        self.loaded = [
            Use(False, i, pattern, kernel.operands[pattern.view.buffer])
            for i, pattern in self.reads.items()
            if pattern.view.buffer is not None
        ]
        self.streamed = [x for x in self.loaded if x.footprint * _STREAMED_SHARE > self.size > 1]

    def tile(
        self,
        reads: dict[int, AccessPattern],
        writes: dict[int, AccessPattern],
        extent: int | tuple[int, ...],
    ) -> ThreadTile:
        """`extent` is a number of consecutive points, or a count for each axis of the patterns."""
        operands, results = self.kernel.operands, self.kernel.results
        overwritten = dict(self.kernel.aliases)
        may_overrun = [i not in overwritten for i in range(len(operands))]
        return ThreadTile(
            extent if isinstance(extent, int) else math.prod(extent),
            access.grouped(reads, operands, extent, may_overrun),
            access.grouped(writes, results, extent, [False] * len(results)),
        )
