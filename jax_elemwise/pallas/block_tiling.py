"""Tiles loop nests whose buffers disagree on the innermost axis, as in a transposition.

Each thread block takes one tile of the iteration space. It copies the tile's rows of each operand
to shared memory, computes there, and copies the rows of each result out. So global memory is always
accessed in its own order.

For `-x.T` with x a float32[1024, 1024], consecutive points read elements 4096 bytes apart, and use
4 bytes of each 32-byte sector. With a tile of 32 x 64 points, a block reads 64 rows of 128 bytes,
writes 32 rows of 256 bytes, and uses every sector whole.

Loop nests that access the same rows, as when a block of channels is not full, share their tiles.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_elemwise.ir.axes import Axis, coalesced
from jax_elemwise.pallas import shared_tiles, thread_tiling
from jax_elemwise.pallas.access import SECTOR_BYTES, THREADS, VECTOR_BYTES, WARP, AccessPattern
from jax_elemwise.pallas.shared_tiles import Footprint, SharedTile
from jax_elemwise.pallas.space import Space, Use
from jax_elemwise.pallas.thread_tiling import ThreadTiling

# Misaligned loads lose little in a long run, or in a cache line if they follow memory order.
_LONG_RUN_BYTES, _LINE_BYTES = 512, 128
# A broadcast operand of this size comes from the cache, but a line at a time if it is scattered.
_LARGE_BYTES = 4096
# Enough for 128 by 128 bytes in and out with their padding. An H100's multiprocessor fits five.
_MAX_SHARED_BYTES = 40 * 1024
_MAX_NESTS, _MAX_INNER_POINTS = 8, 2048
_MINOR_SHARE = 16  # nests with under 1/16 of a kernel's elements do not get shared memory
_BEAM = 4  # the width of the search for a tile's shape
# Costs are estimates, in instructions of one thread. Moving a byte takes as long as 7 of them.
_SECTOR_COST = 7 * SECTOR_BYTES
_VECTOR_COST, _GRAIN_COST, _BLOCK_COST, _SHARED_TILE_COST = 16, 36, 30, 15
# A block that holds this much shared memory is taken to run at half speed.
_CROWDING_BYTES = 128 * 1024


@dataclasses.dataclass(frozen=True)
class BlockTiling:
    """Each block takes `counts` points along the axes of `extents`, or what is left of them.

    Access patterns inside a tile are affine in three sets of coordinates, in this order: the tile's
    position in `grid`; for each shared tile, how far into a vector it starts, in units of
    `SharedTile.step`; and the point's position within the tile.
    """

    extents: tuple[int, ...]
    counts: tuple[int, ...]
    shared_tiles: tuple[SharedTile, ...]
    thread_tilings: tuple[ThreadTiling, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return _grid(self.extents, self.counts)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def shared_bytes(self) -> int:
        return _shared_bytes(self.shared_tiles)


def choose(spaces: Sequence[Space]) -> list[BlockTiling]:
    """Tilings for the loop nests that need them. The others access global memory directly."""
    pending = sorted(filter(_scattered_uses, spaces), key=lambda space: -space.size)
    # Shared memory is reserved for every block of a kernel, and leaves room for fewer of them.
    if _MINOR_SHARE * sum(map(_elements, pending)) < sum(map(_elements, spaces)):
        return []
    chosen = []
    while pending:
        group = _sharing_rows(pending)
        pending = [space for space in pending if all(space is not x.space for x in group)]
        options = [[_Search([_Member(x.space, range(len(x.space.shape)))]) for x in group]]
        options += [[_Search(group)]] * (len(group) > 1)
        best = min(options, key=lambda searches: sum(search.cost for search in searches))
        chosen += [search.tiling() for search in best if search.pays()]
    return chosen


def _elements(space: Space) -> int:
    return space.nest.size * len(space.writes)


def _large_uses(space: Space) -> list[Use]:
    cached = [x for x in space.loaded if x.footprint * x.itemsize >= _LARGE_BYTES]
    return list(dict.fromkeys((*space.written, *space.streamed, *cached)))


def _contiguous_run(pattern: AccessPattern) -> tuple[int, list[int]]:
    """How many elements are adjacent in the order of iteration, and the strides beyond them."""
    axes = [axis for axis in coalesced(pattern.axes) if axis.stride]
    length = axes.pop().extent if axes and abs(axes[-1].stride) == 1 else 1
    return length, [abs(axis.stride) for axis in axes]


def _scattered_uses(space: Space) -> list[Use]:
    """The views of which a warp that takes consecutive points would use only parts of sectors."""
    if space.nest.summed:
        return []
    uses = _large_uses(space)
    runs = {use: _contiguous_run(use.pattern) for use in uses}
    disagree = any(strides != sorted(strides, reverse=True) for _, strides in runs.values())
    # A wider operand beside a narrower result is loaded in two halves.
    narrowing = max(x.itemsize for x in uses) > max(x.itemsize for x in space.written)
    sharing = collections.Counter((x.written, x.pattern.view.buffer, x.pattern.axes) for x in uses)

    def scattered(use: Use) -> bool:
        (length, strides), view = runs[use], use.pattern.view
        if not strides:
            return False
        aligned = math.gcd(length, view.offset, *strides, *(x.stride for x in view.dynamic_offsets))
        splits = narrowing or aligned * use.itemsize % SECTOR_BYTES != 0
        if disagree:
            return splits and (use.written or length * use.itemsize < _LONG_RUN_BYTES)
        if length * use.itemsize >= _LINE_BYTES:
            return False
        if length == 1 and strides[-1] in (2, 4) and use.itemsize * strides[-1] <= VECTOR_BYTES:
            return False  # interleaved views share vectors
        if sharing[use.written, view.buffer, use.pattern.axes] * length == strides[-1]:
            return aligned * use.itemsize % VECTOR_BYTES != 0  # the views fill each other's gaps
        return splits

    return list(filter(scattered, uses))


class _Member(NamedTuple):
    """A loop nest, and those of its axes that are tiled. A tile spans the other, inner axes."""

    space: Space
    cut: Sequence[int]

    @property
    def inner(self) -> list[int]:
        return [i for i in range(len(self.space.shape)) if i not in self.cut]


def _sharing_rows(spaces: Sequence[Space]) -> list[_Member]:
    """The first loop nest and those that step through one of its buffers as it does."""
    first, *others = spaces
    best = [_Member(first, ())]
    for use in _large_uses(first):
        common = [axis for axis in dict.fromkeys(use.pattern.axes) if axis.stride]
        found = [(first, use.pattern.axes)]
        for space in others[: _MAX_NESTS - 1]:
            for other in _large_uses(space):
                same = (other.written, other.pattern.view.buffer) == (
                    use.written,
                    use.pattern.view.buffer,
                )
                both = [axis for axis in common if axis in other.pattern.axes]
                most = _MAX_INNER_POINTS * math.prod(axis.extent for axis in both)
                if same and both and first.size <= most:
                    common = both
                    found.append((space, other.pattern.axes))
                    break
        group = [_Member(space, [axes.index(axis) for axis in common]) for space, axes in found]
        if (len(group), len(common)) > (len(best), len(best[0].cut)):
            best = group
    return best


class _PlacedView(NamedTuple):
    """A member's view, in coordinates along a footprint's inner axes."""

    member: int
    use: Use
    first: np.ndarray
    steps: np.ndarray  # for each of the member's inner axes


def _footprints(members: Sequence[_Member]) -> dict[Footprint, list[_PlacedView]]:
    """Groups the views that can share a tile in shared memory. Any other stays in global memory."""
    groups = collections.defaultdict(list)
    for number, member in enumerate(members):
        for use in _large_uses(member.space):
            view, strides = use.pattern.view, tuple(use.pattern.axes[i].stride for i in member.cut)
            groups[use.written, view.buffer, view.dynamic_offsets, strides].append((number, use))
    overwritten = dict(members[0].space.kernel.aliases)
    found = {}
    for (written, buffer, dynamic_offsets, strides), uses in groups.items():
        points, offsets = [], []
        for number, use in uses:
            axes = [use.pattern.axes[i] for i in members[number].inner]
            points.append(np.array([*np.ndindex(*(axis.extent for axis in axes))], int))
            offsets.append(
                use.pattern.view.offset + points[-1] @ np.array([x[1] for x in axes], int)
            )
        exact, every = written or buffer in overwritten, np.concatenate(offsets)
        if (hull := shared_tiles.lattice(every, exact)) is None:
            continue
        inner, coordinates = hull
        placed = []
        ends = np.cumsum([len(x) for x in points])
        for (number, use), point, own in zip(uses, points, np.split(coordinates, ends)):
            steps = own[np.argmax(point == 1, axis=0)] - own[0]
            if np.array_equal(own, own[0] + point @ steps):
                placed.append(_PlacedView(number, use, own[0], steps))
        origin, stored = int(every.min()), uses[0][1].buffer
        extents = [members[0].space.shape[i] for i in members[0].cut]
        reaches = [(n - 1) * stride for n, stride in (*zip(extents, strides), *inner)]
        reaches += [dynamic.limit * dynamic.stride for dynamic in dynamic_offsets]
        if len(placed) == len(uses) and origin + sum(max(x, 0) for x in reaches) < stored.size:
            description = (
                stored.size,
                stored.dtype.itemsize,
                exact,
                origin,
                dynamic_offsets,
                strides,
            )
            found[Footprint(written, buffer or 0, *description, inner)] = placed
    return found


class _Search:
    """A beam search for the cheapest tile shape. From one point, it doubles one side at a time."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self.members = members
        self.extents = tuple(members[0].space.shape[i] for i in members[0].cut)
        self.footprints = _footprints(members)
        self.cost, self.counts = math.inf, (1,) * len(self.extents)
        frontier = {self.counts}
        while ranked := sorted(x for n in frontier if (x := (self._cost(n), n))[0] < math.inf):
            self.cost, self.counts = min((self.cost, self.counts), ranked[0])
            frontier = {larger for _, counts in ranked[:_BEAM] for larger in self._grown(counts)}

    def _grown(self, counts: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for i, (n, extent) in enumerate(zip(counts, self.extents, strict=True)):
            if n < extent:
                yield (*counts[:i], min(2 * n, extent), *counts[i + 1 :])

    def _shared_tiles(self, counts: Sequence[int]) -> list[SharedTile]:
        return [shared_tiles.lay_out(x, counts, self.extents) for x in self.footprints]

    def _cost(self, counts: tuple[int, ...]) -> float:
        held = self._shared_tiles(counts)
        if (size := _shared_bytes(held)) > _MAX_SHARED_BYTES:
            return math.inf
        blocks = math.prod(_grid(self.extents, counts))
        full = math.prod(self.extents) / (blocks * math.prod(counts))
        total: float = THREADS * (_BLOCK_COST + _SHARED_TILE_COST * len(held))
        for x in held:
            sector = x.footprint.sector
            # A row's ends cost the rest of their sectors, and a jump in DRAM about one more.
            moved = full * x.length + sector - math.gcd(x.alignment, x.length)
            total += _SECTOR_COST * (x.rows * moved / sector + x.stretches)
            for threads, cost in ((x.vectors, _VECTOR_COST), (x.grains, _GRAIN_COST)):
                total += -(-x.rows * threads // WARP) * WARP * cost
        return blocks * total * (1 + size / _CROWDING_BYTES)

    def pays(self) -> bool:
        """Whether the nests fill a warp, and tiling lengthens the rows of a scattered view."""
        if self.cost == math.inf or sum(_elements(x.space) for x in self.members) < WARP:
            return False
        scattered = [_scattered_uses(member.space) for member in self.members]
        # A read gains from any row of two elements or more, which it can then load as one vector.
        return any(
            x.use in scattered[x.member]
            and staged.length
            > (
                min(_contiguous_run(x.use.pattern)[0], _LINE_BYTES // x.use.itemsize)
                if x.use.written
                else 1
            )
            for staged in self._shared_tiles(self.counts)
            for x in self.footprints[staged.footprint]
        )

    def tiling(self) -> BlockTiling:
        held: list[SharedTile] = []
        for staged in self._shared_tiles(self.counts):
            if staged.length > 1:
                start = _shared_bytes(held) // staged.footprint.itemsize
                held.append(dataclasses.replace(staged, start=start))
        shares = (self._thread_tiling(number, held) for number in range(len(self.members)))
        return BlockTiling(self.extents, self.counts, tuple(held), tuple(shares))

    def _thread_tiling(self, number: int, held: Sequence[SharedTile]) -> ThreadTiling:
        """Rewrites a member's patterns in `BlockTiling`'s coordinates, and picks thread tiles."""
        member, grid = self.members[number], _grid(self.extents, self.counts)
        space, order = member.space, [*member.cut, *member.inner]
        shape = [*self.counts, *(space.shape[i] for i in member.inner)]

        def direct(pattern: AccessPattern) -> AccessPattern:
            strides = [pattern.axes[i].stride for i in order]
            moves = [Axis(n, count * stride) for n, count, stride in zip(grid, shape, strides)]
            axes = (*moves, *[Axis(1, 0)] * len(held), *map(Axis, shape, strides))
            return dataclasses.replace(pattern, axes=axes)

        reads, writes = ({i: direct(x) for i, x in g.items()} for g in (space.reads, space.writes))
        for k, staged in enumerate(held):
            footprint, step = staged.footprint, min(staged.step, staged.footprint.vector)
            pitches = np.zeros(len(grid) + len(footprint.inner), int)
            for side in (*staged.along, *staged.across):
                pitches[side.axis] = side.pitch
            cut, inner = np.split(pitches, [len(grid)])
            outer = [Axis(1, 0)] * (len(grid) + len(held))
            if step < footprint.vector:
                outer[len(grid) + k] = Axis(footprint.vector // step, step)
            for x in (x for x in self.footprints[footprint] if x.member == number):
                offset = staged.start + footprint.origin % step + int(x.first @ inner)
                view = dataclasses.replace(x.use.pattern.view, offset=offset, dynamic_offsets=())
                axes = (*outer, *map(Axis, shape, [*cut.tolist(), *(x.steps @ inner).tolist()]))
                (writes if x.use.written else reads)[x.use.position] = AccessPattern(
                    view, axes, 0, True
                )
        return thread_tiling.choose(space, reads, writes, shape, [space.shape[i] for i in order])


def _grid(extents: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-extent // n) for extent, n in zip(extents, counts, strict=True))


def _shared_bytes(held: Sequence[SharedTile]) -> int:
    return sum(staged.size * staged.footprint.itemsize for staged in held)
