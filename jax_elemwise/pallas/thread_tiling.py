"""Divides a block's tile among its threads, for the fewest instructions and bank conflicts."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from jax_elemwise.ir.spec import LoopNest
from jax_elemwise.pallas.access import SECTOR_BYTES, WARP, AccessGroup, AccessPattern, first_offsets
from jax_elemwise.pallas.space import Space, ThreadTile

# What a thread holds at once: values of any size, and bytes of one view.
_MAX_VALUES, _MAX_BYTES = 32, 128
_BANKS, _BANK_BYTES = 32, 4
# Costs are estimates, in instructions of one thread. A pass through shared memory's banks takes as
# long as four instructions but overlaps with them, so it counts as two.
_TILE_COST, _AXIS_COST, _PASS_COST, _LONE_POINT_COST = 8, 5, 2, 40


@dataclasses.dataclass(frozen=True)
class ThreadTiling:
    """Divides a block's tile, of this `shape`, into thread tiles of the shape `sides`.

    Thread tiles are numbered along the axes of `order`, the last running fastest. One that reaches
    past the loop nest's `extents` is computed a point at a time, with the accesses of `point`.
    """

    nest: LoopNest
    extents: tuple[int, ...]
    shape: tuple[int, ...]
    sides: tuple[int, ...]
    order: tuple[int, ...]
    tile: ThreadTile
    point: ThreadTile

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        """How many thread tiles lie along each axis of `order`."""
        return tuple(-(-self.shape[i] // self.sides[i]) for i in self.order)


def choose(
    space: Space,
    reads: dict[int, AccessPattern],
    writes: dict[int, AccessPattern],
    shape: Sequence[int],
    extents: Sequence[int],
) -> ThreadTiling:
    """The cheapest tiling. The patterns' last axes are the block tile's, cut from `extents`."""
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
            options.append(
                ThreadTiling(space.nest, (*extents,), (*shape,), sides, order, tile, point)
            )
    return min(options, key=lambda tiling: _cost(space, tiling))


def _sides(shape: Sequence[int], extents: Sequence[int], most: int) -> Iterator[tuple[int, ...]]:
    """Candidate shapes: up to two sides over 1, each a power of two or a divisor of its axis."""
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


def _cost(space: Space, tiling: ThreadTiling) -> float:
    """Estimates a block tile's instructions, taking the first warp's accesses as typical."""
    each: float = _TILE_COST + _AXIS_COST * sum(n > 1 for n in tiling.grid)
    kernel, tile = space.kernel, tiling.tile
    for groups, buffers in ((tile.reads, kernel.operands), (tile.writes, kernel.results)):
        for group in groups:
            if group.buffer is not None:
                size, own = buffers[group.buffer].dtype.itemsize, group.axes[-len(tiling.shape) :]
                steps = [own[i].stride * tiling.sides[i] * size for i in tiling.order]
                each += _group_cost(group, size, first_offsets(tiling.grid, steps, WARP))
    warps = -(-math.prod(tiling.grid) // WARP)
    lone = 0.0
    for i, (side, extent) in enumerate(zip(tiling.sides, tiling.extents, strict=True)):
        if extent % side:
            # The warps that meet the end of the axis wait for the threads that are there.
            faster = math.prod(tiling.grid[tiling.order.index(i) + 1 :])
            share = min(1, side / extent * max(1, WARP / faster))
            lone += share * tile.points * _LONE_POINT_COST
    return warps * (each + lone)


def _group_cost(group: AccessGroup, itemsize: int, bases: tuple[int, ...]) -> float:
    total = 0.0
    for width, count in collections.Counter([chunk.width for chunk in group.chunks]).items():
        size = width * itemsize
        if group.shared:
            passes = _passes(bases, size)
        else:
            passes = len({base // SECTOR_BYTES for base in bases})
        packing = width * (itemsize < _BANK_BYTES and width > 1)
        total += count * (1 + packing + _PASS_COST * passes)
    return total


@functools.lru_cache(maxsize=1024)
def _passes(addresses: tuple[int, ...], size: int) -> int:
    """How many passes through the banks a warp's access takes, with its bank conflicts."""
    unit = max(size, _BANK_BYTES)
    banks = _BANKS * _BANK_BYTES // unit
    total = 0
    for start in range(0, len(addresses), banks):
        hit = [word % banks for word in {at // unit for at in addresses[start : start + banks]}]
        total += max(map(hit.count, hit))
    return total
