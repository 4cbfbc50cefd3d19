"""Cuts a loop nest into tiles, each of which the compute loop sees as contiguous rows.

Axes are listed innermost first. A row is the first `width` axes, and the next axis counts the rows
of a tile. Each view is then read in one of three ways: in place, as one value a row, or *staged*,
which is through a contiguous copy on the stack.

Take `x[1000, 3] + bias[3]`. Rows of 3 would not fill a vector, so both axes form one row of 3000.
`x` and the result are contiguous along it. `bias` is not, and is staged as 1000 repeats.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jax_elemwise.cpu import bit_patterns, lookup, loops, rows
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import axes, spec

# Enough points to hide the cost of finding a tile, and few enough to share among threads.
_TILE_POINTS = 8192
# It takes more where a point costs next to nothing, or a tile fills a table or allocates memory.
_LARGE_TILE_POINTS = 4 * _TILE_POINTS
# What a kernel can count on of a last-level cache of 32 MiB, which other programs use too.
_LAST_LEVEL_CACHE_BYTES = 28 << 20
# With no more instructions than this, a loop is bound by its loads and stores.
_COPYING_INSTRUCTIONS = 8
# The staged copies of a tile should stay in the first-level cache.
_STAGED_BYTES = 32 << 10
# From this length on, a ragged row's tail costs less than joining rows and staging.
_LONG_ROW = 512
# The processor overlaps the iterations of a program of up to so many instructions by itself.
_SHORT_PROGRAM = 16
# How much of a transposed operand is read in one run, in elements.
_TRANSPOSED_RUN = 64

# Each axis of a tiled nest: its extent, and the loop nest's axis that gives its strides.
Order = list[tuple[int, int | None]]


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
class TiledNest:
    """A scheduled loop nest. Its accesses are the reads that `loop` uses, then the writes."""

    loop: loops.Loop
    extents: tuple[int, ...]
    tile: tuple[int, ...]
    width: int
    accesses: tuple[Access, ...]
    reducing: rows.Rows | None = None

    @property
    def routine(self) -> rows.Rows | lookup.Lookup | loops.Loop:
        return self.reducing or (lookup.Lookup(self.loop) if self.looks_up else self.loop)

    @property
    def block(self) -> int:
        """The elements that the routine takes at a time."""
        return self.routine.block

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def looks_up(self) -> bool:
        row_length = math.prod(self.tile[: self.width])
        return not self.reducing and lookup.pays(self.loop, self.size, row_length)

    @property
    def streamable(self) -> list[Access]:
        """The writes that could bypass the caches: whole vectors, in place, and not of sums."""
        writes = self.accesses[-len(self.loop.stored) :]
        ragged = self.reducing and self.extents[0] % self.block
        return [
            x
            for j, x in enumerate(writes)
            if not (x.per_row or x.staged or j in self.loop.summed or ragged or self.looks_up)
        ]

    @property
    def tile_counts(self) -> list[int]:
        return [-(-n // t) for n, t in zip(self.extents, self.tile, strict=True)]

    @property
    def has_tails(self) -> bool:
        """Whether a row of some tile ends inside a block of the compute loop."""
        lengths = (math.prod(x[: self.width]) for x in (self.tile, self.extents))
        return not self.reducing and any(n % self.block for n in lengths)


def nests(kernel: spec.Kernel, isa: InstructionSet) -> list[TiledNest]:
    cache_bound = is_cache_bound(kernel)
    return [_tiled(kernel, nest, isa, cache_bound) for nest in kernel.nests if nest.size]


def is_cache_bound(kernel: spec.Kernel) -> bool:
    """Whether it does little but copy arrays that the last-level cache can hold."""
    lengths = (len(x.program.hot_path(DIALECT).instructions) for x in kernel.nests)
    short = all(n <= _COPYING_INSTRUCTIONS for n in lengths)
    sums = any(x.summed or x.reductions for x in kernel.nests)
    return not sums and short and spec.traffic(kernel) <= _LAST_LEVEL_CACHE_BYTES


def _tiled(
    kernel: spec.Kernel, nest: spec.LoopNest, isa: InstructionSet, cache_bound: bool
) -> TiledNest:
    stored = tuple(kernel.results[view.buffer or 0].dtype for view in nest.writes)
    program = nest.program
    if not (nest.summed or nest.reductions) and (on_bits := bit_patterns.rewritten(program)):
        program, stored = on_bits, tuple(x.dtype for x in on_bits.outputs)
    loop = loops.Loop.of(program, stored, nest.summed, isa)
    used = (var for var in loop.inputs if var.index < len(nest.reads))
    reads = [(nest.reads[var.index], var.dtype, False) for var in used]
    uses = reads + [(view, dtype, True) for view, dtype in zip(nest.writes, stored, strict=True)]
    if nest.reductions:
        return _reducing_nest(nest, loop, uses)

    order: Order = [*axes.merged(nest)[::-1]] or [(1, None)]
    widest = _row_width([n for n, _ in order], _LONG_ROW)
    fixed = (_access(*read, order, widest).per_row for read in reads)
    loop = dataclasses.replace(loop, broadcast=frozenset(itertools.compress(loop.inputs, fixed)))
    if len(order) > 1:
        loop = _fitted(loop, order[0][0])
    width = _row_width([n for n, _ in order], loop.block)
    transposed = _transposed_axis(order, width, [view for view, _, _ in uses])
    if nest.summed:
        order.insert(width, (nest.shape[0], 0))
    elif transposed is not None:
        order.insert(width, order.pop(transposed))
    elif width == len(order):
        order.append((1, None))
    extents = tuple(n for n, _ in order)

    accesses = tuple(_access(*use, order, width) for use in uses)
    staged_bytes = sum(x.dtype.itemsize for x in accesses if x.staged and not x.per_row)
    points = min(_TILE_POINTS, _STAGED_BYTES // max(staged_bytes, 1))
    # A staged access takes scratch memory for each row of a tile, and so does a row's tail.
    whole_blocks = math.prod(extents[:width]) % loop.block == 0 or extents[width] == 1
    of_bytes = all(x.per_row or x.dtype.itemsize == 1 for x in accesses)
    if (cache_bound or of_bytes) and whole_blocks and not any(x.staged for x in accesses):
        points = _LARGE_TILE_POINTS
    if nest.summed:
        height = extents[width]
        points = max(points, height * _LONG_ROW * (not staged_bytes))
        # Each column's totals are on the stack too.
        totals = sum(loop.code.outputs[j].dtype.itemsize << loop.keeps_errors for j in nest.summed)
        points = min(points, height * (_STAGED_BYTES // totals))
    else:
        height = 1 if transposed is None else min(extents[width], _TRANSPOSED_RUN)
    row = _row_tile(extents[:width], points // height, loop.block)
    height = min(extents[width], max(height, points // math.prod(row)))
    tile = (*row, height, *[1] * (len(extents) - width - 1))
    per_row = tuple(x.per_row for x in accesses[: len(reads)])
    loop = dataclasses.replace(loop, per_row=per_row, prefetches=not cache_bound)
    return TiledNest(loop, extents, tile, width, accesses)


def _reducing_nest(
    nest: spec.LoopNest, loop: loops.Loop, uses: Sequence[tuple[spec.View, np.dtype, bool]]
) -> TiledNest:
    """A tile holds whole rows of the loop nest."""
    *outer, length = nest.shape
    others = axes.merged(dataclasses.replace(nest, shape=(*outer, 1)))[::-1]
    order: Order = [(length, len(outer)), *[(nest.shape[0], 0)] * bool(nest.summed), *others]
    order += [(1, None)] * (len(order) < 2)
    accesses = [_access(*use, order, 1) for use in uses]
    reads, writes = accesses[: -len(loop.stored)], accesses[-len(loop.stored) :]
    loop = dataclasses.replace(loop, per_row=tuple(x.per_row for x in reads))
    row_results = frozenset(j for j, x in enumerate(writes) if x.per_row)
    in_line = ((i, x) for i, x in enumerate(reads) if not (x.per_row or x.staged))
    fetched = frozenset(i for i, x in in_line if x.strides[1])
    reducing = rows.Rows(loop, nest.reductions, row_results, fetched)
    reducing = reducing.for_length(length)
    if length < reducing.block:
        accesses = [dataclasses.replace(x, staged=x.staged or not x.per_row) for x in accesses]
    extents = tuple(n for n, _ in order)
    staged_bytes = sum(x.dtype.itemsize for x in accesses if x.staged and x.strides[1])
    fitting = _STAGED_BYTES // ((length + reducing.block) * staged_bytes or 1)
    height = max(1, min(extents[1], _LARGE_TILE_POINTS // length, fitting))
    tile = (length, extents[1] if nest.summed else height, *[1] * (len(extents) - 2))
    return TiledNest(loop, extents, tile, 1, tuple(accesses), reducing)


def _access(view: spec.View, dtype: np.dtype, written: bool, order: Order, width: int) -> Access:
    extents = [n for n, _ in order]
    strides = tuple(0 if i is None else view.strides[i] for _, i in order)
    per_row = not any(strides[:width]) and not (written and math.prod(extents[:width]) == 1)
    in_line = all(strides[i] == math.prod(extents[:i]) or extents[i] == 1 for i in range(width))
    staged = view.buffer is None or not (per_row or in_line)
    return Access(view, dtype, written, strides, per_row, staged)


def _fitted(loop: loops.Loop, length: int) -> loops.Loop:
    """Unrolls a short program less, if short rows then need no staging."""
    vectors, left = divmod(length, loop.lanes)
    whole_vector = length * max(x.itemsize for x in loop.stored) >= loop.isa.vector_bytes
    short = whole_vector and length < _LONG_ROW and len(loop.hot.instructions) <= _SHORT_PROGRAM
    if left or not short or loop.summed or vectors % loop.unroll == 0:
        return loop
    return dataclasses.replace(loop, most_unroll=math.gcd(vectors, loop.unroll))


def _row_width(extents: Sequence[int], block: int) -> int:
    """How many axes it takes for a row that is long, or is a whole number of blocks."""
    for width in range(1, len(extents)):
        length = math.prod(extents[:width])
        if length >= _LONG_ROW or length % block == 0:
            return width
    return len(extents)


def _transposed_axis(order: Order, width: int, views: Sequence[spec.View]) -> int | None:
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
