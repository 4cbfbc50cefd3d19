"""Lays out, in shared memory, the rows of a buffer that a block's tile covers.

A row has the same address in both memories, modulo a vector. So rows of any length and alignment
move in whole vectors, and an element's place in shared memory is still linear in its coordinates.

Take rows of 64 float32 values, 1027 apart in the buffer. A vector holds 4, and 1027 % 4 is 3, so
the rows lie 67 apart in shared memory: the least distance that holds a row and is 3 modulo 4.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_elemwise.ir.axes import Axis
from jax_elemwise.ir.spec import DynamicOffset
from jax_elemwise.pallas.access import SECTOR_BYTES, VECTOR_BYTES

# A row of whole sectors gains nothing by growing past this, and can then be padded.
_LONG_ROW_BYTES = 64
# How much of a read's shared tile may be gaps that no loop nest needs.
_MAX_SPARSITY = 4


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The elements `origin + sum(point * strides) + (any point of the inner axes)` of a buffer.

    `point` ranges over the tiled axes. An `exact` footprint is written or aliased, so no access
    may touch an element outside it.
    """

    written: bool
    buffer: int
    size: int
    itemsize: int
    exact: bool
    origin: int
    dynamic_offsets: tuple[DynamicOffset, ...]
    strides: tuple[int, ...]
    inner: tuple[Axis, ...]

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def sector(self) -> int:
        return SECTOR_BYTES // self.itemsize


class Side(NamedTuple):
    """An axis of a shared tile. `axis` numbers the footprint's strides, and then its inner axes."""

    axis: int
    count: int  # type: ignore[assignment]
    stride: int
    pitch: int  # the stride in shared memory


@dataclasses.dataclass(frozen=True)
class SharedTile:
    """The part of a footprint that one block holds, as contiguous rows of `length` elements.

    `along` are the axes within a row and `across` those that number the rows, innermost first.
    """

    footprint: Footprint
    along: tuple[Side, ...]
    across: tuple[Side, ...]
    length: int
    step: int  # divides a sector, and the distance between any two blocks' tiles
    alignment: int  # divides a sector, and the start of every row
    grain: int  # divides a vector, and both ends of every row
    size: int  # in shared memory
    start: int = 0

    @property
    def rows(self) -> int:
        return math.prod(side.count for side in self.across)

    @property
    def stretches(self) -> int:
        """How many separate ranges of the buffer the rows make up."""
        reach, count = self.length, self.rows
        for side in self.across:
            if 0 < side.stride < reach + 2 * self.footprint.sector:
                reach, count = reach + (side.count - 1) * side.stride, count // side.count
        return count

    @property
    def has_edges(self) -> bool:
        """Whether the sectors that a row shares with its neighbours move a grain at a time."""
        return self.footprint.exact and self.grain < self.footprint.vector

    @property
    def vectors(self) -> int:
        """How many threads move the vectors of one row. No two warps share a sector."""
        vector, sector = self.footprint.vector, self.footprint.sector
        if self.has_edges:
            return self.length // sector * 2
        count = -(-(sector - self.alignment + self.length) // vector)
        return count + count % 2 * (count > 1)

    @property
    def grains(self) -> int:
        """How many threads move the two edges of one row."""
        longest = min(self.footprint.sector, self.length) // self.grain
        return 1 << (longest - 1).bit_length() if self.has_edges else 0


def lay_out(footprint: Footprint, counts: Sequence[int], extents: Sequence[int]) -> SharedTile:
    """The shared tile for block tiles of `counts` points, on axes of these extents."""
    vector, sector = footprint.vector, footprint.sector
    cut = list(zip(counts, extents, footprint.strides, strict=True))
    moves = [n * stride for n, extent, stride in cut if n < extent]
    step = math.gcd(sector, *moves, *(dynamic.stride for dynamic in footprint.dynamic_offsets))
    axes = enumerate((*zip(counts, footprint.strides, strict=True), *footprint.inner))
    pending = [Side(i, n, stride, stride) for i, (n, stride) in axes if n > 1 and stride]
    pending.sort(key=lambda side: (side.stride < 0, abs(side.stride)))

    def alignment() -> int:
        return math.gcd(step, footprint.origin, *(side.stride for side in pending))

    along, length = [], 1
    while pending and pending[0].stride > 0:
        gap = pending[0].stride - length
        whole = math.gcd(alignment(), length) == sector
        if (gap != 0 if footprint.exact else gap >= sector) or (
            whole and length * footprint.itemsize >= _LONG_ROW_BYTES
        ):
            break
        along.append(pending.pop(0))
        length += (along[-1].count - 1) * along[-1].stride
    last_counts = {i: extent % n for i, (n, extent, _) in enumerate(cut)}
    grain = math.gcd(
        vector, alignment(), length, *(last_counts.get(x.axis, 0) * x.stride for x in along)
    )

    # Vectors reach past the ends of a row that is not exact, and must not meet the next row's.
    reach = length + (0 if footprint.exact else vector - grain)
    across = []
    for side in pending:
        pitch = reach + (side.stride - reach) % vector
        if pitch % (2 * vector) == 0:  # an odd number of vectors spreads rows over the banks
            pitch += vector
        across.append(side._replace(pitch=pitch))
        reach += (side.count - 1) * pitch
    size = reach + vector - math.gcd(vector, step, footprint.origin)
    return SharedTile(
        footprint, (*along,), (*across,), length, step, alignment(), grain, size + -size % vector
    )


def lattice(offsets: np.ndarray, exact: bool) -> tuple[tuple[Axis, ...], np.ndarray] | None:
    """Fits strided axes to the offsets, counted from the least, and gives each one's coordinates.

    The offsets 0, 1, 2, 10, 11 lie on the axes (3, stride 1) and (2, stride 10), which also hold
    the unneeded 12. Returns `None` for many unneeded points, or for any if it must be `exact`.
    """
    distinct, places = np.unique(offsets, return_inverse=True)
    starts, axes, columns = distinct.tolist(), [], []
    most = len(distinct) * (1 if exact else _MAX_SPARSITY)
    while len(starts) > 1:
        stride = starts[1] - starts[0]
        breaks = (k for k, at in enumerate(starts) if at != starts[0] + k * stride)
        extent = next(breaks, len(starts))
        runs, homes = [starts[0]], []
        for at in starts:
            if at - runs[-1] not in range(0, extent * stride, stride):
                runs.append(at)
            homes.append((len(runs) - 1, (at - runs[-1]) // stride))
        places, column = np.array(homes)[places].T
        starts = runs
        axes.append(Axis(extent, stride))
        columns.append(column)
        # Irregular offsets would otherwise take a round for each of them.
        if math.prod(axis.extent for axis in axes) > most:
            return None
    return tuple(axes), np.array(columns, int).reshape(len(axes), len(offsets)).T
