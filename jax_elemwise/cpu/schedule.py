"""Cuts a section into tiles, each of which the compute loop sees as contiguous rows.

Axes are listed innermost first. A row is the first `width` axes, and the next axis counts the rows
of a tile. Each view is then read in one of three ways: in place, as one value a row, or *staged*,
which is through a contiguous copy on the stack.

Take `x[1000, 3] + bias[3]`. Rows of 3 would not fill a vector, so both axes form one row of 3000.
`x` and the result are contiguous along it. `bias` is not, and is staged as 1000 repeats.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jax_elemwise.cpu import lookup, loops
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import axes, spec

# Enough points to hide the cost of finding a tile, and few enough to share among threads.
_TILE_POINTS = 8192
# The staged copies of a tile should stay in the first-level cache.
_STAGED_BYTES = 32 << 10
# From this length on, a ragged row's tail costs less than joining rows and staging.
_LONG_ROW = 512
# How much of a transposed operand is read in one run, in elements.
_TRANSPOSED_RUN = 64


@dataclasses.dataclass(frozen=True)
class Access:
    """A view, with its strides in elements along the axes of the nest."""

    view: spec.View
    dtype: np.dtype
    written: bool
    strides: tuple[int, ...]
    per_row: bool
    staged: bool


@dataclasses.dataclass(frozen=True)
class Nest:
    """A section as nested loops. Its accesses are the reads that `loop` uses, then the writes."""

    loop: loops.Loop
    extents: tuple[int, ...]
    tile: tuple[int, ...]
    width: int
    accesses: tuple[Access, ...]

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def looks_up(self) -> bool:
        return lookup.pays(self.loop, self.size)

    @property
    def tile_counts(self) -> list[int]:
        return [-(-n // t) for n, t in zip(self.extents, self.tile, strict=True)]

    @property
    def has_tails(self) -> bool:
        """Whether a row of some tile ends inside a block of the compute loop."""
        lengths = (math.prod(x[: self.width]) for x in (self.tile, self.extents))
        return any(n % self.loop.block for n in lengths)


def nests(kernel: spec.Kernel, isa: InstructionSet) -> list[Nest]:
    return [_nest(kernel, section, isa) for section in kernel.sections if section.size]


def _nest(kernel: spec.Kernel, section: spec.Section, isa: InstructionSet) -> Nest:
    stored = tuple(kernel.results[view.buffer or 0].dtype for view in section.writes)
    loop = loops.Loop.of(section.program, stored, section.summed, isa)
    reads = [(section.reads[slot.index], slot.dtype, False) for slot in loop.inputs]
    uses = reads + [(view, dtype, True) for view, dtype in zip(section.writes, stored, strict=True)]

    # Each is an extent, and the section's axis that gives its strides.
    order: list[tuple[int, int | None]] = [*axes.merged(section)[::-1]] or [(1, None)]
    width = _row_width([n for n, _ in order], loop.block)
    transposed = _transposed_axis(order, width, [view for view, _, _ in uses])
    if section.summed:
        order.insert(width, (section.shape[0], 0))
    elif transposed is not None:
        order.insert(width, order.pop(transposed))
    elif width == len(order):
        order.append((1, None))
    extents = tuple(n for n, _ in order)

    def access(view: spec.View, dtype: np.dtype, written: bool) -> Access:
        strides = tuple(0 if i is None else view.strides[i] for _, i in order)
        per_row = not written and not any(strides[:width])
        in_line = all(strides[i] == math.prod(extents[:i]) or extents[i] == 1 for i in range(width))
        staged = view.buffer is None or not (per_row or in_line)
        return Access(view, dtype, written, strides, per_row, staged)

    accesses = tuple(access(*use) for use in uses)
    staged_bytes = sum(x.dtype.itemsize for x in accesses if x.staged and not x.per_row)
    points = min(_TILE_POINTS, _STAGED_BYTES // max(staged_bytes, 1))
    if section.summed:
        rows = extents[width]
        points = max(points, rows * _LONG_ROW * (not staged_bytes))
    else:
        rows = 1 if transposed is None else min(extents[width], _TRANSPOSED_RUN)
    row = _row_tile(extents[:width], points // rows, loop.block)
    rows = min(extents[width], max(rows, points // math.prod(row)))
    tile = (*row, rows, *[1] * (len(extents) - width - 1))
    per_row = tuple(x.per_row for x in accesses[: len(reads)])
    return Nest(dataclasses.replace(loop, per_row=per_row), extents, tile, width, accesses)


def _row_width(extents: Sequence[int], block: int) -> int:
    """How many axes it takes for a row that is long, or is a whole number of blocks."""
    for width in range(1, len(extents)):
        length = math.prod(extents[:width])
        if length >= _LONG_ROW or length % block == 0:
            return width
    return len(extents)


def _transposed_axis(
    order: Sequence[tuple[int, int | None]], width: int, views: Sequence[spec.View]
) -> int | None:
    """An outer axis along which a view is contiguous, though it strides along the row."""
    for view in views:
        strides = [0 if i is None else abs(view.strides[i]) for _, i in order]
        across = 1 in strides[width:] and 1 not in strides[:width]
        if view.buffer is not None and max(strides[:width]) > 1 and across:
            return strides.index(1)
    return None


def _row_tile(extents: Sequence[int], points: int, block: int) -> tuple[int, ...]:
    """Cuts the outermost axis of a row to about `points`, in whole blocks if that fits."""
    *inner, outer = extents
    unit = block // math.gcd(block, math.prod(inner))
    count = max(1, max(points, block) // math.prod(inner))
    return (*inner, min(outer, count // unit * unit or count))
