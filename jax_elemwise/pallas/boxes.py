"""Shares a patch's points among a block's threads, with few instructions and bank conflicts."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from jax_elemwise.ir.spec import LoopNest
from jax_elemwise.pallas.access import SECTOR_BYTES, WARP, Stream, Walk, first_offsets
from jax_elemwise.pallas.space import Space, Tile

# What a thread holds at once: values of any size, and bytes of one view.
_MAX_VALUES, _MAX_BYTES = 32, 128
_BANKS, _BANK_BYTES = 32, 4
# Estimates in one thread's instructions. Shared memory serves a warp in the time that a
# multiprocessor issues four, but beside them, so a pass through its banks counts as two.
_BOX_COST, _AXIS_COST, _PASS_COST, _LONE_POINT_COST = 8, 5, 2, 40


@dataclasses.dataclass(frozen=True)
class Boxes:
    """Threads take boxes of `sides` points of a loop nest, from a full patch of this `shape`.

    Boxes are numbered along the axes of `order`, the last running fastest. One that reaches past
    the loop nest's `extents` is done a point at a time, with the tile `point`.
    """

    nest: LoopNest
    extents: tuple[int, ...]
    shape: tuple[int, ...]
    sides: tuple[int, ...]
    order: tuple[int, ...]
    tile: Tile
    point: Tile

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        """How many boxes lie along each axis of `order`."""
        return tuple(-(-self.shape[i] // self.sides[i]) for i in self.order)


def choose(
    space: Space,
    reads: dict[int, Walk],
    writes: dict[int, Walk],
    shape: Sequence[int],
    extents: Sequence[int],
) -> Boxes:
    """The last axes of the walks are those of the patch, which is cut from axes of `extents`."""
    outer = (1,) * (len(writes[0].axes) - len(shape))
    point = space.tile(reads, writes, outer + (1,) * len(shape))
    widest = max(use.itemsize for use in (*space.written, *space.streamed))
    most = max(1, min(_MAX_VALUES, _MAX_BYTES // widest) // len(writes))
    options = []
    for sides in _sides(shape, extents, most):
        tile = space.tile(reads, writes, outer + sides)
        split = [i for i, n in enumerate(shape) if sides[i] < n]
        for fastest in split or [0]:
            order = (*(i for i in range(len(shape)) if i != fastest), fastest)
            options.append(Boxes(space.nest, (*extents,), (*shape,), sides, order, tile, point))
    return min(options, key=lambda boxes: _cost(space, boxes))


def _sides(shape: Sequence[int], extents: Sequence[int], most: int) -> Iterator[tuple[int, ...]]:
    """Boxes with up to two sides over 1, each a power of two or a divisor of its axis."""
    lengths = [
        [k for k in range(2, min(n, most) + 1) if not k & (k - 1) or n % k == extent % k == 0]
        for n, extent in zip(shape, extents, strict=True)
    ]
    long = [i for i, n in enumerate(shape) if n > 1]
    for count in range(3):
        for axes in itertools.combinations(long, count):
            for chosen in itertools.product(*(lengths[i] for i in axes)):
                if math.prod(chosen) <= most and (count < 2 or math.prod(chosen) * 2 >= most):
                    sides = dict(zip(axes, chosen, strict=True))
                    yield tuple(sides.get(i, 1) for i in range(len(shape)))


def _cost(space: Space, boxes: Boxes) -> float:
    """The instructions for a patch, judging the accesses by those of the first warp."""
    each: float = _BOX_COST + _AXIS_COST * sum(n > 1 for n in boxes.grid)
    kernel, tile = space.kernel, boxes.tile
    for streams, buffers in ((tile.reads, kernel.operands), (tile.writes, kernel.results)):
        for stream in streams:
            if stream.buffer is not None:
                size, own = buffers[stream.buffer].dtype.itemsize, stream.axes[-len(boxes.shape) :]
                steps = [own[i].stride * boxes.sides[i] * size for i in boxes.order]
                each += _stream_cost(stream, size, first_offsets(boxes.grid, steps, WARP))
    warps = -(-math.prod(boxes.grid) // WARP)
    lone = 0.0
    for i, (side, extent) in enumerate(zip(boxes.sides, boxes.extents, strict=True)):
        if extent % side:
            # The warps that meet the end of the axis wait for the threads that are there.
            faster = math.prod(boxes.grid[boxes.order.index(i) + 1 :])
            share = min(1, side / extent * max(1, WARP / faster))
            lone += share * tile.points * _LONE_POINT_COST
    return warps * (each + lone)


def _stream_cost(stream: Stream, itemsize: int, bases: tuple[int, ...]) -> float:
    total = 0.0
    for width, count in collections.Counter([chunk.width for chunk in stream.chunks]).items():
        size = width * itemsize
        if stream.shared:
            passes = _passes(bases, size)
        else:
            passes = len({base // SECTOR_BYTES for base in bases})
        packing = width * (itemsize < _BANK_BYTES and width > 1)
        total += count * (1 + packing + _PASS_COST * passes)
    return total


@functools.lru_cache(maxsize=1024)
def _passes(addresses: tuple[int, ...], size: int) -> int:
    """How often a warp's access goes through the banks. Wide ones go a part of the warp at once."""
    unit = max(size, _BANK_BYTES)
    banks = _BANKS * _BANK_BYTES // unit
    total = 0
    for start in range(0, len(addresses), banks):
        hit = [word % banks for word in {at // unit for at in addresses[start : start + banks]}]
        total += max(map(hit.count, hit))
    return total
