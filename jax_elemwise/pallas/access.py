"""Chooses the loads and stores that move one thread's tile. Pure arithmetic on strides.

Take bfloat16 arrays of shape [4096, 1024], and a tile of 8 consecutive points.

- `x` has the one merged axis (4194304, stride 1). Every tile starts at a multiple of 8 elements,
  so it is one 128-bit load.
- `bias[1024]`, broadcast down the rows, has the axes (4096, stride 0) and (1024, stride 1). A tile
  never leaves its row, so it is one 128-bit load too, at `point % 1024`.
- `scale[4096, 1]` has the axes (4096, stride 1) and (1024, stride 0). All 8 offsets are 0, so it is
  one 16-bit load, at `point // 1024`.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_elemwise.ir.axes import Axis
from jax_elemwise.ir.spec import Buffer, DynamicOffset, View

VECTOR_BYTES, SECTOR_BYTES = 16, 32
WARP = 32
# On an H200, 128 threads with two 128-bit vectors each was the best shape or within 1% of it.
THREADS = 128


class Chunk(NamedTuple):
    """`width` adjacent elements moved by one instruction, from `start` past the group's base."""

    start: int
    width: int


@dataclasses.dataclass(frozen=True)
class AccessPattern:
    """A view whose axes are merged as far as its own strides allow, outermost first."""

    view: View
    axes: tuple[Axis, ...]
    row_stride: int  # along a summed axis, which is not among `axes`
    shared: bool = False  # whether it addresses the buffer's tile in shared memory


@dataclasses.dataclass(frozen=True)
class AccessGroup:
    """Views of one buffer that differ only in offset, and so can share wide accesses.

    A tile is cut into `segments` equal runs of points. Within one, addresses are a run-time base
    plus constants: `offsets` has them for each view, by its position in the loop nest. Several
    segments make a gather, needed when a tile may cross the end of the view's innermost axis.
    """

    buffer: int | None
    axes: tuple[Axis, ...]
    row_stride: int
    dynamic_offsets: tuple[DynamicOffset, ...]
    segments: int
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
        return "gather" if self.segments > 1 else "vector" if self.width > 1 else "scalar"

    @property
    def width(self) -> int:
        return max((chunk.width for chunk in self.chunks), default=1)


def run_counts(axes: Sequence[Axis], lanes: int) -> tuple[int, ...] | None:
    """The shape that every aligned run of `lanes` points covers, or `None` if runs differ.

    8 points on axes of extents (100, 4) cover (2, 4). On (100, 6) they have no fixed shape.
    """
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


def alignment(pattern: AccessPattern, counts: Sequence[int]) -> int:
    """A number that divides the base of every tile of `counts`; 0 if the base is always 0."""
    steps = (a.stride * n for a, n in zip(pattern.axes, counts, strict=True) if a.extent > n)
    return math.gcd(
        *steps, pattern.row_stride, *(dynamic.stride for dynamic in pattern.view.dynamic_offsets)
    )


def first_offsets(counts: Sequence[int], strides: Sequence[int], most: int) -> tuple[int, ...]:
    """The offsets of a tile's first `most` points, in row-major order."""
    offsets = [0]
    for n, stride in zip(reversed(counts), reversed(strides), strict=True):
        if n > 1 and len(offsets) < most:
            needed = min(n, -(-most // len(offsets)))
            offsets = [i * stride + at for i in range(needed) for at in offsets]
    return tuple(offsets[:most])


def grouped(
    patterns: dict[int, AccessPattern],
    buffers: Sequence[Buffer],
    tile: int | tuple[int, ...],
    may_overrun: Sequence[bool],
) -> tuple[AccessGroup, ...]:
    """The accesses for a tile: a run of so many points, or a shape with a count for each axis.

    `may_overrun` says, for each buffer, whether an access may include elements that are not needed.
    """
    alike: dict[object, dict[int, AccessPattern]] = {}
    for position, pattern in patterns.items():
        key = (
            pattern.view.buffer,
            pattern.axes,
            pattern.row_stride,
            pattern.view.dynamic_offsets,
            pattern.shared,
        )
        alike.setdefault(key, {})[position] = pattern
    return tuple(_group(x, buffers, tile, may_overrun) for x in alike.values())


def _group(
    patterns: dict[int, AccessPattern],
    buffers: Sequence[Buffer],
    tile: int | tuple[int, ...],
    may_overrun: Sequence[bool],
) -> AccessGroup:
    first = next(iter(patterns.values()))
    axes, buffer = first.axes, first.view.buffer
    segments, counts = (1, tile) if isinstance(tile, tuple) else _segments(axes, tile)
    deltas = first_offsets(counts, [axis.stride for axis in axes], math.prod(counts))
    offsets = {
        i: tuple([pattern.view.offset + d for d in deltas]) for i, pattern in patterns.items()
    }
    chunks: tuple[Chunk, ...] = ()
    if buffer is not None:
        width = math.gcd(alignment(first, counts), VECTOR_BYTES // buffers[buffer].dtype.itemsize)
        # An aligned chunk that holds an element lies within the buffer if its width divides it.
        overruns = may_overrun[buffer] and not first.shared
        spare = math.gcd(width, buffers[buffer].size) if overruns else 1
        chunks = tuple(_cover(sorted({*itertools.chain(*offsets.values())}), width, spare))
    dynamic_offsets, places = first.view.dynamic_offsets, tuple(offsets.items())
    return AccessGroup(
        buffer, axes, first.row_stride, dynamic_offsets, segments, places, chunks, first.shared
    )


def _segments(axes: Sequence[Axis], lanes: int) -> tuple[int, tuple[int, ...]]:
    """The number of segments in a run of `lanes` points, and the shape that each covers."""
    if (counts := run_counts(axes, lanes)) is not None:
        return 1, counts
    span = math.gcd(lanes, axes[-1].extent)
    return lanes // span, (1,) * (len(axes) - 1) + (span,)


def _cover(needed: Sequence[int], width: int, spare: int) -> Iterator[Chunk]:
    """Covers the `needed` offsets with few aligned chunks of at most `width` elements.

    A chunk may include unneeded elements only if it is no wider than `spare`. So offsets 1 to 4, at
    width 4, take the chunks [0, 4) and [4, 5) if `spare` is 4, and [1, 2), [2, 4) and [4, 5) if 1.
    """
    for number, group in itertools.groupby(needed, lambda offset: offset // width):
        members, start = list(group), number * width
        in_both_halves = members[0] < start + width // 2 <= members[-1]
        if len(members) == 1:
            yield Chunk(members[0], 1)
        elif len(members) == width or (in_both_halves and width <= spare):
            yield Chunk(start, width)
        else:
            yield from _cover(members, width // 2, spare)
