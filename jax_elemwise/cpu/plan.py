"""Packs a kernel's schedule into the table that the runtime walks, beside the routines it names.

The table holds only 64-bit integers. A field that leads to other records is their distance in
bytes from the start of the table, and a routine is its position in the list.
"""

import ctypes
import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

from jax_elemwise.cpu import schedule, staging
from jax_elemwise.cpu.builder import CACHE_LINE
from jax_elemwise.cpu.compiler import Routine
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.loops import Stores
from jax_elemwise.cpu.offsets import Offsets
from jax_elemwise.cpu.staging import Pattern
from jax_elemwise.ir import spec

NONE = -1
# What one tile of a pair writes in its turn, if the program is short. Longer turns take fewer
# calls, but their stores overlap less, which matters less as the program grows.
_TURN_BYTES = 1 << 10
# With vectors of up to 32 bytes, so many instructions for each array take longer than the memory.
_COMPUTE_BOUND = 8
# More threads than this would wait for the memory.
_SATURATING_THREADS = 32
# From this size on, the first touch of a result's small pages would cost more than computing it.
_HUGE_PAGE_BYTES = 4 << 20


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Header(ctypes.Structure):
    """`huge` leads to the bytes of each result that should get huge pages, or 0."""

    _fields_ = _words("tiles threads scratch_bytes nests accesses access_count offsets huge")


class Nest(ctypes.Structure):
    """Tiles are numbered through all nests, and so are accesses.

    If half of the results stream, each number stands for a pair: a tile in the first half of the
    nest, and its like in the second, which streams. The two take turns of `turn_rows` rows of
    `turn_length` elements, so that the caches and the memory take stores side by side.
    `tile_count` counts single tiles, so it exceeds the nest's range of numbers only then.
    """

    _fields_ = _words(
        "first_tile end_tile tile_count routine block stores turn_rows turn_length"
        " axes rank width first_access access_count"
    )


class Axis(ctypes.Structure):
    _fields_ = _words("extent tile count")


class Access(ctypes.Structure):
    """`step` is the bytes from one column to the next: 0 for one value a row.

    `scratch` is where a staged tile goes, or else the tails of the rows. `copy` is the routine that
    stages it, over `depth` levels.
    """

    _fields_ = _words("buffer offset strides written step scratch scratch_stride copy levels depth")


class Level(ctypes.Structure):
    """One loop of a staging copy, of `factor` steps for each point of an axis.

    The axis after the nest's last has one point.
    """

    _fields_ = _words("axis factor target_stride source_stride")


@dataclasses.dataclass(frozen=True)
class Plan:
    table: bytes
    routines: tuple[Routine, ...]
    scratch_bytes: int


def make(kernel: spec.Kernel, isa: InstructionSet, *, threads: int, streams: float) -> Plan:
    """`streams` is the share of the results that the caches cannot keep."""
    packer = _Packer(len(kernel.operands), isa)
    for nest in schedule.nests(kernel, isa):
        packer.add(nest, streamed_share(kernel, nest, streams, threads))
    on_linux, overwritten = sys.platform == "linux", {j for _, j in kernel.aliases}
    huge = [
        x.nbytes * (on_linux and x.nbytes >= _HUGE_PAGE_BYTES and j not in overwritten)
        for j, x in enumerate(kernel.results)
    ]
    return packer.finish(threads, huge)


def streamed_share(
    kernel: spec.Kernel, nest: schedule.TiledNest, wanted: float, threads: int
) -> float:
    """How much of the nest's results is stored past the caches: none, half or all.

    Scratch memory must stay in the cache, and an overwritten operand is there already. Half takes
    pairs of tiles, which must be enough for the threads and cannot share a staged copy.
    """
    overwritten = {j for _, j in kernel.aliases}
    cached = any(x.staged or x.view.buffer in overwritten for x in nest.accesses if x.written)
    if cached or not nest.streamable:
        return 0
    enough = task_count(nest, 0.5) >= min(threads, _SATURATING_THREADS)
    pairs = enough and math.prod(nest.tile_counts) > 1 and not any(x.staged for x in nest.accesses)
    return round(2 * wanted) / 2 if pairs and not _hides_stores(nest) else round(wanted)


def _hides_stores(nest: schedule.TiledNest) -> bool:
    """Whether its arithmetic outlasts any stores, so that turns would only interrupt it."""
    arrays, loop = sum(not x.per_row for x in nest.accesses), nest.loop
    long = len(loop.varying) >= _COMPUTE_BOUND * arrays
    return long and loop.isa.vector_bytes <= 32 and not nest.reducing


def task_count(nest: schedule.TiledNest, streamed: float) -> int:
    """How many tiles, or pairs of them, the threads can share."""
    return math.ceil(math.prod(nest.tile_counts) / (2 if streamed == 0.5 else 1))


def _turn(nest: schedule.TiledNest) -> tuple[int, int]:
    """Its rows and their length. The routine must see all the terms of a sum in one call."""
    rows, length = nest.tile[nest.width], math.prod(nest.tile[: nest.width])
    if nest.reducing or nest.loop.summed:
        return rows, length
    nbytes = _TURN_BYTES << min(len(nest.loop.hot.instructions) // 8, 2)
    points = nbytes // max(x.dtype.itemsize for x in nest.accesses if x.written)
    return max(points // length, 1), max(points, nest.block)


class _Packer:
    def __init__(self, operand_count: int, isa: InstructionSet) -> None:
        self._operand_count, self._isa = operand_count, isa
        self._table = bytearray(ctypes.sizeof(Header))
        self._routines: dict[Routine, int] = {}
        self._nests: list[Nest] = []
        self._accesses: list[Access] = []
        self._shifted: list[tuple[int, tuple[spec.DynamicOffset, ...], int]] = []
        self._tiles = self._scratch_bytes = 0

    def add(self, nest: schedule.TiledNest, streamed: float) -> None:
        counts, first_access, scratch = nest.tile_counts, len(self._accesses), 0
        for access in nest.accesses:
            record, nbytes = self._access(nest, access, scratch)
            self._accesses.append(record)
            scratch += nbytes
        self._scratch_bytes = max(self._scratch_bytes, scratch)
        first_tile, self._tiles = self._tiles, self._tiles + task_count(nest, streamed)
        turn_rows, turn_length = _turn(nest)
        self._nests.append(
            Nest(
                first_tile=first_tile,
                end_tile=self._tiles,
                tile_count=math.prod(counts),
                routine=self._number(nest.routine),
                stores=Stores.STREAMED if streamed == 1 else Stores.PLAIN,
                turn_rows=turn_rows,
                turn_length=turn_length,
                block=1 if nest.reducing else nest.block,
                axes=self._append(list(map(Axis, nest.extents, nest.tile, counts))),
                rank=len(counts),
                width=nest.width,
                first_access=first_access,
                access_count=len(nest.accesses),
            )
        )

    def finish(self, threads: int, huge: Sequence[int]) -> Plan:
        offsets = Offsets(tuple(self._shifted), self._isa)
        header = Header(
            tiles=self._tiles,
            threads=min(threads, self._tiles),
            scratch_bytes=self._scratch_bytes,
            nests=self._append(self._nests),
            accesses=self._append(self._accesses),
            access_count=len(self._accesses),
            offsets=self._number(offsets) if self._shifted else NONE,
            huge=self._append(list(map(ctypes.c_int64, huge))),
        )
        self._table[: ctypes.sizeof(Header)] = bytes(header)
        return Plan(bytes(self._table), tuple(self._routines), self._scratch_bytes)

    def _append(self, records: Sequence[Any]) -> int:
        start = len(self._table)
        self._table += b"".join(map(bytes, records))
        return start

    def _number(self, routine: Routine) -> int:
        return self._routines.setdefault(routine, len(self._routines))

    def _access(
        self, nest: schedule.TiledNest, x: schedule.Access, scratch: int
    ) -> tuple[Access, int]:
        """Its record, and the scratch memory that it takes from `scratch` on."""
        view, itemsize, block = x.view, x.dtype.itemsize, nest.block
        unit = 1 if view.buffer is None else itemsize
        if view.dynamic_offsets:
            self._shifted.append((len(self._accesses), view.dynamic_offsets, unit))
        if x.staged:
            length = 1 if x.per_row else math.prod(nest.tile[: nest.width]) + block
        else:
            length = block * (nest.has_tails and not x.per_row)
        # A copy may write one vector too many. The odd line also spreads rows over cache sets.
        row_bytes = (-(-length * itemsize // CACHE_LINE) + x.staged) * CACHE_LINE
        repeats = not x.strides[nest.width]
        record = Access(
            buffer=NONE if view.buffer is None else view.buffer + self._operand_count * x.written,
            offset=view.offset * unit,
            strides=self._append([ctypes.c_int64(stride * unit) for stride in x.strides]),
            written=x.written,
            step=0 if x.per_row else itemsize,
            scratch=scratch,
            scratch_stride=0 if repeats else row_bytes,
            copy=NONE,
        )
        if x.staged:
            pattern, levels = _staging_of(nest, x, record.scratch_stride)
            record.copy = self._number(staging.Copy(pattern, itemsize, self._isa))
            record.levels, record.depth = self._append(levels), len(levels)
        return record, row_bytes * (1 if repeats else nest.tile[nest.width])


def pattern_of(nest: schedule.TiledNest, access: schedule.Access) -> Pattern:
    return _staging_of(nest, access, CACHE_LINE * bool(access.strides[nest.width]))[0]


def _staging_of(
    nest: schedule.TiledNest, access: schedule.Access, row_bytes: int
) -> tuple[Pattern, list[Level]]:
    """How to copy a tile of a staged access, and the loops of that, innermost first."""
    size, width = access.dtype.itemsize, nest.width
    unit = 1 if access.view.buffer is None else size
    packed = [size * math.prod(nest.tile[:i]) for i in range(width)] + [row_bytes]
    levels: list[Level] = []
    for axis in range(width + bool(row_bytes)):
        strides = packed[axis], access.strides[axis] * unit
        level = Level(axis, 1, *(strides[::-1] if access.written else strides))
        # Only the last axis of a row is cut, so the others have their whole extent in each tile.
        if 0 < axis < width and not access.per_row:
            inner, steps = levels[-1], levels[-1].factor * nest.tile[axis - 1]
            span = inner.target_stride * steps, inner.source_stride * steps
            if (level.target_stride, level.source_stride) == span:
                inner.axis, inner.factor = axis, steps
                continue
        levels.append(level)
    if access.per_row:
        levels[:width] = []
        levels.insert(0, Level(len(nest.extents), 1, size, 0))
    if len(levels) < 2:
        levels.append(Level(len(nest.extents), 1, 0, 0))

    def points(level: Level) -> int:
        return int((*nest.tile, 1)[level.axis] * level.factor)

    if access.view.buffer is None:
        return Pattern.INDICES, levels
    if levels[0].target_stride == size:
        known = {size: Pattern.CONTIGUOUS, 0: Pattern.REPEATED}
        if points(levels[0]) >= staging.TRANSPOSED_BYTES // size:
            known |= {-size: Pattern.REVERSED, 2 * size: Pattern.ALTERNATE}
        if levels[0].source_stride in known:
            return known[levels[0].source_stride], levels
    wide = [x for x in levels if points(x) >= staging.TRANSPOSED_BYTES // size]
    along = next((x for x in wide if x.target_stride == size), None)
    across = next((x for x in wide if x.source_stride == size), None)
    if along and across and along is not across:
        return Pattern.TRANSPOSED, [along, across, *(x for x in levels if x not in (along, across))]
    return Pattern.STRIDED, sorted(levels, key=points, reverse=True)
