"""A kernel's schedule on a GPU: which thread takes which points. It generates no code."""

import dataclasses
import functools
from typing import NamedTuple

from jax_elemwise.ir.axes import coalesced
from jax_elemwise.ir.spec import Kernel, LoopNest
from jax_elemwise.pallas import access, block_tiling, cost
from jax_elemwise.pallas.access import THREADS, VECTOR_BYTES, AccessPattern
from jax_elemwise.pallas.block_tiling import BlockTiling
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.pallas.space import Space, ThreadTile

THREAD_BYTES = 2 * VECTOR_BYTES
_MAX_UNROLL = 8
# With more large views than this a thread has enough loads in flight, and registers run short.
_MANY_VIEWS = 8
# Of the instructions that hide behind each byte moved, about this many compute addresses.
_ADDRESSING = 2
TABLE_ENTRIES = 256
# A table pays when a block has many more points than it has entries. So a thread takes this many,
# if `_MAX_UNROLL` vectors hold them.
_TABLE_POINTS = 32
# A column sum is split among more teams until it has this many threads, within three limits.
_SUMMING_THREADS = 1 << 16
_FEWEST_ROWS = 16  # for each thread
_MOST_TEAMS = 8  # so that a team still reads whole cache lines
_MOST_EXCHANGED = 1 << 15  # bytes of shared memory, so that a multiprocessor fits several blocks


class Table(NamedTuple):
    """The program's result for every value of the read at position `key`."""

    key: int
    entry_bytes: int


@dataclasses.dataclass(frozen=True)
class Runs:
    """`threads` threads take `unroll` runs of points each, from point `start` on.

    Neighbouring threads take neighbouring runs, so a warp's accesses are contiguous. Each block
    first fills the `table`, if there is one.
    """

    start: int
    threads: int
    unroll: int
    table: Table | None = None

    @property
    def blocks(self) -> int:
        return -(-self.threads // THREADS)

    @property
    def shared_bytes(self) -> int:
        return TABLE_ENTRIES * self.table.entry_bytes if self.table else 0


@dataclasses.dataclass(frozen=True)
class Columns:
    """`runs` runs of points, from point `start` on, are each summed down the loop nest's rows.

    A block's threads form `teams` that take the rows in turn, and then add their sums through
    shared memory. There each thread has `slots` places of `slot_bytes`.
    """

    start: int
    runs: int
    teams: int
    slots: int
    slot_bytes: int

    @property
    def blocks(self) -> int:
        return -(-self.runs * self.teams // THREADS)

    @property
    def shared_bytes(self) -> int:
        return THREADS * self.slots * self.slot_bytes if self.teams > 1 else 0


@dataclasses.dataclass(frozen=True)
class Part:
    """Blocks that run the same code. `point` is the tile of one point, for the cold path.

    If a `BlockTiling` serves several loop nests, the other fields are those of the largest.
    """

    nest: LoopNest
    layout: Runs | Columns | BlockTiling
    tile: ThreadTile
    point: ThreadTile


@dataclasses.dataclass(frozen=True)
class Plan:
    parts: tuple[Part, ...]
    index_bits: int

    @property
    def blocks(self) -> int:
        return sum(part.layout.blocks for part in self.parts)

    @property
    def shared_bytes(self) -> int:
        return max((part.layout.shared_bytes for part in self.parts), default=0)


@functools.lru_cache(maxsize=256)
def plan(kernel: Kernel) -> Plan:
    nests = [nest for nest in kernel.nests if nest.size]
    sizes = [x.size for x in (*kernel.operands, *kernel.results)] + [s.size for s in nests]
    for nest in nests:  # an index that is computed, not stored, may exceed every buffer
        sizes += [
            abs(v.offset) + sum(abs(s) * n for s, n in zip(v.strides, nest.shape, strict=True))
            for v in nest.reads
            if v.buffer is None
        ]
    spaces = [Space(kernel, nest) for nest in nests]
    parts = []
    for layout in block_tiling.choose(spaces):
        first = layout.thread_tilings[0]
        parts.append(Part(first.nest, layout, first.tile, first.point))
        spaces = [x for x in spaces if all(x.nest is not y.nest for y in layout.thread_tilings)]
        sizes.append(max(sizes) + layout.shared_bytes)  # the idle threads beyond a row's end
    parts += [part for space in spaces for part in _runs(space)]
    return Plan(tuple(parts), 32 if max(sizes, default=0) < 2**31 else 64)


def _runs(space: Space) -> list[Part]:
    reads, writes = ({i: _merged(w) for i, w in g.items()} for g in (space.reads, space.writes))
    lanes, point = _lanes(space), space.tile(reads, writes, 1)
    unroll = _unroll(space, lanes)
    longer = min(_TABLE_POINTS // lanes, _MAX_UNROLL)
    pays = min(space.size, THREADS * lanes * longer) >= 8 * TABLE_ENTRIES
    table = _table(space) if pays else None
    unroll = longer if table else unroll
    threads, left = divmod(space.size, lanes * unroll)

    def part(runs: Runs, tile: ThreadTile) -> Part:
        nest = space.nest
        return Part(nest, _columns(nest, runs, tile) if nest.summed else runs, tile, point)

    parts = [part(Runs(0, threads, unroll, table), space.tile(reads, writes, lanes))]
    if left:
        parts.append(part(Runs(space.size - left, left, 1), point))
    return parts


def _columns(nest: LoopNest, runs: Runs, tile: ThreadTile) -> Columns:
    slots = tile.points * len(nest.summed)
    size = max(nest.program.outputs[i].dtype.itemsize for i in nest.summed)
    most = min(_MOST_TEAMS, nest.shape[0] // _FEWEST_ROWS)
    teams = 1
    if THREADS * slots * size <= _MOST_EXCHANGED:
        while 2 * teams <= most and runs.threads * teams < _SUMMING_THREADS:
            teams *= 2
    return Columns(runs.start, runs.threads, teams, slots, size)


def _lanes(space: Space) -> int:
    """The longest run that keeps every store one aligned access of at most 128 bits.

    Loads that do not line up are gathered instead: the L1 cache merges their sectors, whereas a
    partial store would reach L2 as it is.
    """
    lanes = min(
        *(max(1, VECTOR_BYTES // (x.itemsize * _interleaving(x.pattern))) for x in space.written),
        *(THREAD_BYTES // x.itemsize for x in space.streamed),
        1 << (space.size.bit_length() - 1),
        VECTOR_BYTES,
    )

    def aligned(pattern: AccessPattern) -> bool:
        pattern = _merged(pattern)
        counts = access.run_counts(pattern.axes, lanes)
        return counts is not None and access.alignment(pattern, counts) % lanes == 0

    while not all(map(aligned, space.writes.values())):
        lanes //= 2
    return lanes


def _unroll(space: Space, lanes: int) -> int:
    moved = space.written + space.streamed
    if space.nest.summed or len(moved) > _MANY_VIEWS:
        return 1
    wanted = THREAD_BYTES // (lanes * max(x.itemsize * _interleaving(x.pattern) for x in moved))
    return max(1, min(wanted, _MAX_UNROLL, space.size // lanes))


def _table(space: Space) -> Table | None:
    """A table, if the only read that varies is a byte, and a long program maps it to one result."""
    code = space.nest.program.hot_path(DIALECT)
    varying = [i for i, pattern in space.reads.items() if any(axis.stride for axis in pattern.axes)]
    if len(varying) != 1 or len(space.writes) != 1 or space.nest.summed:
        return None
    key, entry = code.inputs[varying[0]], code.outputs[0].dtype
    if key.dtype.itemsize > 1 or entry.kind == "b":
        return None
    dependent = code.downstream([key])
    work = [inst for inst in code.instructions if inst.result in dependent]
    approximations = sum(bool(inst.intrinsic and inst.intrinsic.error) for inst in work)
    # Long arithmetic takes the time of moving more bytes than a key and an entry have.
    usual = sum(map(cost.instructions, work)) / (cost.INSTRUCTIONS_PER_BYTE - _ADDRESSING)
    long = max(usual, cost.BYTES_PER_APPROXIMATION * approximations) > 1 + entry.itemsize
    return Table(varying[0], entry.itemsize) if long else None


def _merged(pattern: AccessPattern) -> AccessPattern:
    return dataclasses.replace(pattern, axes=coalesced(pattern.axes))


def _interleaving(pattern: AccessPattern) -> int:
    """How many views share a vector with this one, as when pairs are stacked on the last axis."""
    return pattern.axes[-1].stride if pattern.axes and pattern.axes[-1].stride in (2, 4) else 1
