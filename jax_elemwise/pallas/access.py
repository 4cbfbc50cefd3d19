"""Which loads and stores move one thread's elements. Pure arithmetic on strides."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax_elemwise.ir.spec import Buffer, DynamicOffset, View

VECTOR_BYTES, SECTOR_BYTES = 16, 32
WARP = 32
# On an H200, 128 threads with two 128-bit vectors each was the best shape or within 1% of it.
THREADS = 128


class Axis(NamedTuple):
    extent: int
    stride: int


class Chunk(NamedTuple):
    """`width` adjacent elements moved by one instruction, from `start` past the stream's base."""

    start: int
    width: int


@dataclasses.dataclass(frozen=True)
class Walk:
    """A view whose axes are merged as far as its own strides allow, outermost first."""

    view: View
    axes: tuple[Axis, ...]
    row_stride: int  # along a summed axis, which is not among `axes`
    shared: bool = False  # whether it addresses the buffer's window in shared memory


@dataclasses.dataclass(frozen=True)
class Stream:
    """Views of one buffer that differ only in offset, and so can share wide accesses.

    A tile is cut into `pieces` equal runs of points. Within one, addresses are a run-time base
    plus constants: `offsets` has them for each view, by its position in the loop nest. More than
    one piece is a gather, needed when the tile straddles the end of the view's innermost axis.
    """

    buffer: int | None
    axes: tuple[Axis, ...]
    row_stride: int
    dynamic_offsets: tuple[DynamicOffset, ...]
    pieces: int
    offsets: tuple[tuple[int, tuple[int, ...]], ...]
    chunks: tuple[Chunk, ...]
    shared: bool

    @property
    def kind(self) -> str:
        if self.buffer is None:
            return "index"
        if self.shared:
            return "shared memory"
        if not self.axes or self.axes[-1].stride == 0:
            return "repeated"
        return "gather" if self.pieces > 1 else "vector" if self.width > 1 else "scalar"

    @property
    def width(self) -> int:
        return max((chunk.width for chunk in self.chunks), default=1)


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].stride == axis.extent * axis.stride:
            result[-1] = Axis(result[-1].extent * axis.extent, axis.stride)
        else:
            result.append(axis)
    return tuple(result)


def run_counts(axes: Sequence[Axis], lanes: int) -> tuple[int, ...] | None:
    """The box that an aligned run of `lanes` points covers, or `None` if it is not always one."""
    counts = []
    for position, axis in reversed(list(enumerate(axes))):
        if position == 0 or axis.extent % lanes == 0:
            counts.append(lanes)
        elif lanes % axis.extent == 0:
            counts.append(axis.extent)
        else:
            return None
        lanes //= counts[-1]
    return tuple(reversed(counts))


def alignment(walk: Walk, counts: Sequence[int]) -> int:
    """A number that divides the base of every box of `counts`; 0 if the base is always 0."""
    steps = (a.stride * n for a, n in zip(walk.axes, counts, strict=True) if a.extent > n)
    return math.gcd(
        *steps, walk.row_stride, *(dynamic.stride for dynamic in walk.view.dynamic_offsets)
    )


def first_offsets(counts: Sequence[int], strides: Sequence[int], most: int) -> tuple[int, ...]:
    """The offsets of a box's first `most` points, in row-major order."""
    offsets = [0]
    for n, stride in zip(reversed(counts), reversed(strides), strict=True):
        if n > 1 and len(offsets) < most:
            needed = min(n, -(-most // len(offsets)))
            offsets = [i * stride + at for i in range(needed) for at in offsets]
    return tuple(offsets[:most])


def streams(
    walks: dict[int, Walk],
    buffers: Sequence[Buffer],
    tile: int | tuple[int, ...],
    may_overrun: Sequence[bool],
) -> tuple[Stream, ...]:
    """The accesses for a tile: a run of so many points, or a box with a count for each axis.

    `may_overrun` says, for each buffer, whether an access may include elements that are not needed.
    """
    groups: dict[object, dict[int, Walk]] = {}
    for position, walk in walks.items():
        key = (walk.view.buffer, walk.axes, walk.row_stride, walk.view.dynamic_offsets, walk.shared)
        groups.setdefault(key, {})[position] = walk
    return tuple(_stream(group, buffers, tile, may_overrun) for group in groups.values())


def _stream(
    group: dict[int, Walk],
    buffers: Sequence[Buffer],
    tile: int | tuple[int, ...],
    may_overrun: Sequence[bool],
) -> Stream:
    first = next(iter(group.values()))
    axes, buffer = first.axes, first.view.buffer
    pieces, counts = (1, tile) if isinstance(tile, tuple) else _cut(axes, tile)
    deltas = first_offsets(counts, [axis.stride for axis in axes], math.prod(counts))
    offsets = {i: tuple([walk.view.offset + d for d in deltas]) for i, walk in group.items()}
    chunks: tuple[Chunk, ...] = ()
    if buffer is not None:
        width = math.gcd(alignment(first, counts), VECTOR_BYTES // buffers[buffer].dtype.itemsize)
        # An aligned chunk that holds an element lies within the buffer if its width divides it.
        overruns = may_overrun[buffer] and not first.shared
        spare = math.gcd(width, buffers[buffer].size) if overruns else 1
        chunks = tuple(_cover(sorted({*itertools.chain(*offsets.values())}), width, spare))
    dynamic_offsets, places = first.view.dynamic_offsets, tuple(offsets.items())
    return Stream(
        buffer, axes, first.row_stride, dynamic_offsets, pieces, places, chunks, first.shared
    )


def _cut(axes: Sequence[Axis], lanes: int) -> tuple[int, tuple[int, ...]]:
    """The number of pieces in a run of `lanes` points, and the box that each covers."""
    if (counts := run_counts(axes, lanes)) is not None:
        return 1, counts
    span = math.gcd(lanes, axes[-1].extent)
    return lanes // span, (1,) * (len(axes) - 1) + (span,)


def _cover(needed: Sequence[int], width: int, spare: int) -> Iterator[Chunk]:
    """Few aligned chunks that hold the `needed` offsets. One wider than `spare` holds no others."""
    for number, group in itertools.groupby(needed, lambda offset: offset // width):
        members, start = list(group), number * width
        in_both_halves = members[0] < start + width // 2 <= members[-1]
        if len(members) == 1:
            yield Chunk(members[0], 1)
        elif len(members) == width or (in_both_halves and width <= spare):
            yield Chunk(start, width)
        else:
            yield from _cover(members, width // 2, spare)
