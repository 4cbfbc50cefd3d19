"""A loop nest's iteration space, in the memory order of its first write and fully merged."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from jax_elemwise.ir import axes
from jax_elemwise.ir.spec import Buffer, Kernel, LoopNest
from jax_elemwise.pallas import access
from jax_elemwise.pallas.access import Axis, Stream, Walk
from jax_elemwise.pallas.intrinsics import DIALECT

# A view that covers less than one part in so many of its space comes from the cache.
_STREAMED_SHARE = 8


class Use(NamedTuple):
    """A loop nest's read or write at this position, with the buffer behind it."""

    written: bool
    position: int
    walk: Walk
    buffer: Buffer

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize

    @property
    def footprint(self) -> int:
        return math.prod(axis.extent for axis in self.walk.axes if axis.stride)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The accesses for the points that a thread handles together."""

    points: int
    reads: tuple[Stream, ...]
    writes: tuple[Stream, ...]


class Space:
    def __init__(self, kernel: Kernel, nest: LoopNest) -> None:
        self.kernel, self.nest = kernel, nest
        views = (*nest.writes, *nest.reads)
        merged = axes.merged(nest)
        self.shape = [n for n, _ in merged]
        self.size = math.prod(self.shape)
        walks = [
            Walk(
                view,
                tuple(Axis(n, view.strides[i]) for n, i in merged),
                view.strides[0] if nest.summed else 0,
            )
            for view in views
        ]
        used = nest.program.basic_block(DIALECT).reads()
        self.writes = dict(enumerate(walks[: len(nest.writes)]))
        self.reads = dict(itertools.compress(enumerate(walks[len(nest.writes) :]), used))
        # A sum is stored once for many rows, so it does not set the pace.
        self.written = [
            Use(True, i, walk, kernel.results[walk.view.buffer or 0])
            for i, walk in self.writes.items()
            if i not in nest.summed
        ]
        self.loaded = [
            Use(False, i, walk, kernel.operands[walk.view.buffer])
            for i, walk in self.reads.items()
            if walk.view.buffer is not None
        ]
        self.streamed = [x for x in self.loaded if x.footprint * _STREAMED_SHARE > self.size > 1]

    def tile(
        self, reads: dict[int, Walk], writes: dict[int, Walk], box: int | tuple[int, ...]
    ) -> Tile:
        """A run of so many points, or a box with a count for each axis of the walks."""
        operands, results = self.kernel.operands, self.kernel.results
        overwritten = dict(self.kernel.aliases)
        may_overrun = [i not in overwritten for i in range(len(operands))]
        return Tile(
            box if isinstance(box, int) else math.prod(box),
            access.streams(reads, operands, box, may_overrun),
            access.streams(writes, results, box, [False] * len(results)),
        )
