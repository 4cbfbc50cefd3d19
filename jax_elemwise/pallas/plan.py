"""Shares a kernel's sections among threads. Pure Python that knows no op."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from jax_elemwise.pallas import access
from jax_elemwise.pallas.access import VECTOR_BYTES, Axis, Stream, Walk
from jax_elemwise.pallas.spec import Kernel, Section

# On an H200, 128 threads with two 128-bit vectors each was the best shape or within 1% of it.
THREADS = 128
THREAD_BYTES = 2 * VECTOR_BYTES
_MAX_UNROLL = 8
# With more streams than this a thread has enough loads in flight, and registers run short.
_MANY_STREAMS = 8
_STREAMED_SHARE = 8
_MAX_BOX, _MAX_BOX_BYTES = 64, 128
_WARP = 32
_SECTOR = 32
# In sectors: the least that an access costs, which is a line, and a warp's address arithmetic.
_LINE_SECTORS, _WARP_OVERHEAD = 4, 8


@dataclasses.dataclass(frozen=True)
class Tile:
    """The points that a thread handles together, as counts and strides in the flat space."""

    axes: tuple[Axis, ...]
    reads: tuple[Stream, ...]
    writes: tuple[Stream, ...]

    @property
    def points(self) -> int:
        return math.prod(axis.extent for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class Runs:
    """`threads` threads take `unroll` runs of points each, from point `start` on.

    Neighbouring threads take neighbouring runs, so a warp's accesses are contiguous.
    """

    start: int
    threads: int
    unroll: int

    @property
    def blocks(self) -> int:
        return -(-self.threads // THREADS)


@dataclasses.dataclass(frozen=True)
class Patches:
    """Each thread takes one box, for operands that disagree on the innermost axis.

    A block is `width` boxes along `columns`, where the results are contiguous, by as many along
    `rows` as fill it; the other operand is contiguous along the last of `rows`. Both sides then
    move whole sectors, and the transposition costs only a renaming of registers.
    """

    rows: tuple[Axis, ...]
    columns: Axis
    width: int

    @property
    def row_count(self) -> int:
        return math.prod(axis.extent for axis in self.rows)

    @property
    def blocks_across(self) -> int:
        return -(-self.columns.extent // self.width)

    @property
    def blocks(self) -> int:
        return -(-self.row_count // (THREADS // self.width)) * self.blocks_across


@dataclasses.dataclass(frozen=True)
class Part:
    """Blocks that run the same code. `point` is the tile of one point, for the cold path."""

    section: Section
    layout: Runs | Patches
    tile: Tile
    point: Tile


@dataclasses.dataclass(frozen=True)
class Plan:
    parts: tuple[Part, ...]
    index_bits: int

    @property
    def blocks(self) -> int:
        return sum(part.layout.blocks for part in self.parts)


@functools.lru_cache(maxsize=256)
def plan(kernel: Kernel) -> Plan:
    sections = [section for section in kernel.sections if section.size]
    sizes = [x.size for x in (*kernel.operands, *kernel.results)] + [s.size for s in sections]
    for section in sections:  # an index that is computed, not stored, may exceed every buffer
        sizes += [
            abs(v.offset) + sum(abs(s) * n for s, n in zip(v.strides, section.shape, strict=True))
            for v in section.reads
            if v.buffer is None
        ]
    parts = tuple(part for section in sections for part in _Space(kernel, section).parts())
    return Plan(parts, 32 if max(sizes, default=0) < 2**31 else 64)


class _Space:
    """A section's iteration space, in the memory order of its first write and fully merged."""

    def __init__(self, kernel: Kernel, section: Section) -> None:
        self.kernel, self.section = kernel, section
        views = (*section.writes, *section.reads)
        kept = [i for i, n in enumerate(section.shape) if n > 1 and (i or not section.summed)]
        kept.sort(key=lambda i: -abs(views[0].strides[i]))
        self.shape: list[int] = []
        innermost: list[int] = []  # the section's axis that gives each merged one its strides
        for i in kept:
            n = section.shape[i]
            if innermost and all(v.strides[innermost[-1]] == v.strides[i] * n for v in views):
                self.shape[-1], innermost[-1] = self.shape[-1] * n, i
            else:
                self.shape.append(n)
                innermost.append(i)
        self.size = math.prod(self.shape)
        walks = [
            Walk(
                view,
                tuple(Axis(n, view.strides[i]) for n, i in zip(self.shape, innermost, strict=True)),
                view.strides[0] if section.summed else 0,
            )
            for view in views
        ]
        used = section.program.listing("kernel").reads()
        self.writes = dict(enumerate(walks[: len(section.writes)]))
        self.reads = dict(itertools.compress(enumerate(walks[len(section.writes) :]), used))
        # The walks that set the pace, with their element sizes. Small operands stay in the cache,
        # and a sum is stored once for many rows.
        self.written = [
            (w, kernel.results[w.view.buffer or 0].dtype.itemsize)
            for i, w in self.writes.items()
            if i not in section.summed
        ]
        self.streamed = [
            (w, kernel.operands[w.view.buffer].dtype.itemsize)
            for w in self.reads.values()
            if w.view.buffer is not None and _footprint(w) * _STREAMED_SHARE > self.size > 1
        ]

    def parts(self) -> list[Part]:
        point = self._run(1)
        if transposed := self._patches():
            return [Part(self.section, *transposed, point)]
        lanes = self._lanes()
        unroll = self._unroll(lanes)
        threads, left = divmod(self.size, lanes * unroll)
        parts = [Part(self.section, Runs(0, threads, unroll), self._run(lanes), point)]
        if left:
            parts.append(Part(self.section, Runs(self.size - left, left, 1), point, point))
        return parts

    def _lanes(self) -> int:
        """The longest run that keeps every store one aligned access of at most 128 bits.

        Loads that do not line up are gathered instead: the L1 cache merges their sectors, whereas
        a partial store would reach L2 as it is.
        """
        lanes = min(
            *(max(1, VECTOR_BYTES // (size * _interleaving(w))) for w, size in self.written),
            *(THREAD_BYTES // size for _, size in self.streamed),
            1 << (self.size.bit_length() - 1),
            VECTOR_BYTES,
        )

        def aligned(walk: Walk) -> bool:
            walk = _merged(walk)
            counts = access.run_counts(walk.axes, lanes)
            return counts is not None and access.alignment(walk, counts) % lanes == 0

        while not all(map(aligned, self.writes.values())):
            lanes //= 2
        return lanes

    def _unroll(self, lanes: int) -> int:
        moved = self.written + self.streamed
        if self.section.summed or len(moved) > _MANY_STREAMS:
            return 1
        wanted = THREAD_BYTES // (lanes * max(size * _interleaving(w) for w, size in moved))
        return max(1, min(wanted, _MAX_UNROLL, self.size // lanes))

    def _run(self, lanes: int) -> Tile:
        reads, writes = ({i: _merged(w) for i, w in g.items()} for g in (self.reads, self.writes))
        return self._tile((Axis(lanes, 1),), reads, writes, lanes)

    def _tile(
        self,
        axes: tuple[Axis, ...],
        reads: dict[int, Walk],
        writes: dict[int, Walk],
        box: int | tuple[int, ...],
    ) -> Tile:
        operands, results = self.kernel.operands, self.kernel.results
        overwritten = dict(self.kernel.aliases)
        return Tile(
            axes,
            access.streams(
                reads, operands, box, [i not in overwritten for i in range(len(operands))]
            ),
            access.streams(writes, results, box, [False] * len(results)),
        )

    def _patches(self) -> tuple[Patches, Tile] | None:
        """The box and the block's shape with which a warp moves the fewest sectors for a point."""
        moved, last = self.written + self.streamed, len(self.shape) - 1
        if last < 1 or self.section.summed:
            return None
        whole_rows = self._lanes() >= self.shape[-1]
        found = (_crossing(walk, size, whole_rows) for walk, size in moved)
        crossings = list(dict.fromkeys(axis for axis in found if axis is not None))
        if not crossings:
            return None
        widest = max(size for _, size in moved)
        axes = list(dict.fromkeys((*crossings[:2], *[last - 1] * whole_rows, last)))
        choices = []
        for sides in itertools.product(*(_sides(self.shape[i]) for i in axes)):
            if math.prod(sides) > min(_MAX_BOX, _MAX_BOX_BYTES // widest):
                continue
            counts = [dict(zip(axes, sides, strict=True)).get(i, 1) for i in range(last + 1)]
            tile = self._box(counts)
            # A box that spans the innermost axis leaves a block's width to the next one.
            across = last - (sides[-1] == self.shape[-1])
            for down in [i for i in crossings if i != across] or [last]:
                rows, columns = self._grid(counts, down, across)
                for width in (w for w in (32, 16, 8, 4, 2, 1) if w < 2 * columns.extent):
                    cost = self._cost(Patches(rows, columns, width), tile)
                    choices.append((cost, counts, down, across, width))
        _, counts, down, across, width = min(choices, key=lambda choice: choice[0])
        # A small box leaves too few bytes in flight, so a thread takes it at two places.
        spare = [i for i, n in enumerate(self.shape) if i not in axes and n % 2 == 0]
        if spare and math.prod(counts) * widest < THREAD_BYTES:
            counts[spare[0]] = 2
        return Patches(*self._grid(counts, down, across), width), self._box(counts)

    def _grid(self, counts: Sequence[int], down: int, across: int) -> tuple[tuple[Axis, ...], Axis]:
        """The rows and the columns of boxes that have these counts along each axis."""
        boxes = [
            Axis(self.shape[i] // count, math.prod(self.shape[i + 1 :]) * count)
            for i, count in enumerate(counts)
        ]
        others = [axis for i, axis in enumerate(boxes) if i not in (down, across)]
        return (*others, boxes[down]), boxes[across]

    def _box(self, counts: Sequence[int]) -> Tile:
        box = (Axis(n, math.prod(self.shape[i + 1 :])) for i, n in enumerate(counts) if n > 1)
        return self._tile(tuple(box), self.reads, self.writes, tuple(counts))

    def _cost(self, patches: Patches, tile: Tile) -> float:
        """The sectors for each point in the first row of warps, with idle threads counted."""
        width, columns = patches.width, patches.columns
        corners = [
            _offset(row, patches.rows) + column * columns.stride
            for row in range(min(_WARP // width, patches.row_count))
            for column in range(min(width, columns.extent))
        ]
        total = _WARP_OVERHEAD
        # L1 merges the loads that share a sector, whereas each store goes to L2 as it is.
        for streams, buffers, weight in (
            (tile.reads, self.kernel.operands, 1),
            (tile.writes, self.kernel.results, 2),
        ):
            for stream in (x for x in streams if x.buffer is not None):
                size = buffers[stream.buffer or 0].dtype.itemsize
                bases = {_offset(corner, stream.axes) * size for corner in corners}
                phases = collections.Counter(x.start * size % _SECTOR for x in stream.chunks)
                for phase, chunks in phases.items():
                    sectors = len({(base + phase) // _SECTOR for base in bases})
                    total += weight * chunks * max(sectors, _LINE_SECTORS)
        busy = columns.extent / (patches.blocks_across * min(width, columns.extent))
        return total / (len(corners) * busy * tile.points)


def _merged(walk: Walk) -> Walk:
    return dataclasses.replace(walk, axes=access.merged(walk.axes))


def _interleaving(walk: Walk) -> int:
    """How many views share a vector with this one, as when pairs are stacked on the last axis."""
    return walk.axes[-1].stride if walk.axes and walk.axes[-1].stride in (2, 4) else 1


def _footprint(walk: Walk) -> int:
    return math.prod(axis.extent for axis in walk.axes if axis.stride)


def _crossing(walk: Walk, itemsize: int, whole_rows: bool) -> int | None:
    """The outer axis along which a walk is contiguous, if runs of points would split sectors.

    With `whole_rows`, a run spans the innermost axis, as it does a block of channels.
    """
    *outer, last = walk.axes
    if abs(last.stride) > 1:
        return next((i for i, axis in enumerate(outer) if axis.stride == 1), None)
    if whole_rows and last.stride == 1 and last.extent * itemsize < _SECTOR and outer[-1].stride:
        return next((i for i, axis in enumerate(outer[:-1]) if axis.stride == last.extent), None)
    return None


def _sides(extent: int) -> list[int]:
    """A box's possible counts along an axis: all of a short one, or a power of two."""
    return [n for n in range(16, 0, -1) if extent % n == 0 and (n == extent or not n & (n - 1))]


def _offset(point: int, axes: Sequence[Axis]) -> int:
    offset = 0
    for extent, stride in reversed(axes):
        point, coordinate = divmod(point, extent)
        offset += coordinate * stride
    return offset
