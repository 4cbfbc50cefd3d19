"""Shares a kernel's sections among threads. Pure Python that knows no op."""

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
_MAX_TILE_SIDE = 8
_WARP = 32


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

    A block is `width` boxes along `columns`, the results' innermost axis, by as many along `rows`
    as fill it; the last of `rows` is the other operand's innermost axis. Both sides then move
    whole sectors, and the transposition costs only a renaming of registers.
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
            if w.view.buffer is not None and _footprint(w) * _MAX_TILE_SIDE > self.size > 1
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
        across = (
            (i, size)
            for walk, size in self.written + self.streamed
            for i, axis in enumerate(walk.axes[:-1])
            if axis.stride == 1 and abs(walk.axes[-1].stride) > 1
        )
        found = next(across, None)
        if found is None or self.section.summed:
            return None
        (down, down_size), across_size = found, self.written[0][1]
        counts = [1] * len(self.shape)
        counts[down] = _side(self.shape[down], down_size)
        counts[-1] = _side(self.shape[-1], across_size)
        steps = [math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))]
        *rows, columns = (
            Axis(n // count, step * count)
            for n, count, step in zip(self.shape, counts, steps, strict=True)
        )
        rows.append(rows.pop(down))

        def contiguous_bytes(width: int) -> Sequence[int]:
            """What a warp moves in one stretch, on its worse side and then on its better."""
            along_columns = min(width, columns.extent) * counts[-1] * across_size
            along_rows = min(_WARP // width, rows[-1].extent) * counts[down] * down_size
            return [*sorted((along_columns, along_rows)), along_columns]

        width = max(
            (w for w in (1, 2, 4, 8, 16, 32) if w < 2 * columns.extent), key=contiguous_bytes
        )
        box = (Axis(counts[down], steps[down]), Axis(counts[-1], 1))
        return Patches(tuple(rows), columns, width), self._tile(
            box, self.reads, self.writes, tuple(counts)
        )


def _merged(walk: Walk) -> Walk:
    return dataclasses.replace(walk, axes=access.merged(walk.axes))


def _interleaving(walk: Walk) -> int:
    """How many views share a vector with this one, as when pairs are stacked on the last axis."""
    return walk.axes[-1].stride if walk.axes and walk.axes[-1].stride in (2, 4) else 1


def _footprint(walk: Walk) -> int:
    return math.prod(axis.extent for axis in walk.axes if axis.stride)


def _side(extent: int, itemsize: int) -> int:
    """A box's count along one axis: all of a short axis, or as much of a vector as divides it."""
    if extent <= _MAX_TILE_SIDE:
        return extent
    return math.gcd(extent, VECTOR_BYTES // itemsize, _MAX_TILE_SIDE)
