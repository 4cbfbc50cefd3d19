"""Emits the blocks of a loop nest that sums down columns, in a fixed order and with no atomics."""

import functools
from collections.abc import Sequence

from jaxlib.mlir.dialects import arith, gpu, llvm

from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.access import THREADS
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.indices import Index, all_of
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.pallas.memory import Memory, address
from jax_elemwise.pallas.plan import Columns, Part
from jax_elemwise.pallas.scalar import Emitter

# Rows whose loads are in flight together.
_ROWS_AT_ONCE = 4


def sum_columns(part: Part, columns: Columns, memory: Memory, block: Index, thread: Index) -> None:
    nest, tile, width = part.nest, part.tile, THREADS // columns.teams
    # One sum for each point of the tile and each summed output.
    keys = [(k, i) for k in range(tile.points) for i in sorted(nest.summed)]
    team, run = thread // width, block * width + thread % width
    first = run * tile.points + columns.start
    active = [run.below(columns.runs)] if columns.runs % width else []

    def store(sums: Sequence[Value]) -> None:
        totals: list[dict[int, Value]] = [{} for _ in range(tile.points)]
        for total, (k, i) in zip(sums, keys, strict=True):
            totals[k][i] = total
        memory.store(tile, first, None, totals)

    def slot(n: int, other_team: int = 0) -> tuple[Value, Value]:
        """Where a thread leaves its n-th sum, and the sum's type."""
        type_ = b.register_type(nest.program.outputs[keys[n][1]].dtype)
        place = thread + (n * THREADS + other_team * width)
        return address(memory.shared, b.integer_type(8 * columns.slot_bytes), place), type_

    with b.when(all_of(active)):
        sums = _sum_rows(part, memory, first, keys, team, columns.teams)
        if columns.teams == 1:
            store(sums)
            return
        for n, total in enumerate(sums):
            llvm.store(total, slot(n)[0])
    gpu.barrier()
    with b.when(all_of([*active, thread.below(width)])):
        slots = ([slot(n, t) for t in range(columns.teams)] for n in range(len(keys)))
        terms = ([llvm.load(type_, place) for place, type_ in x] for x in slots)
        store([_pairwise(x) for x in terms])


def _pairwise(terms: Sequence[Value]) -> Value:
    """As many additions as from left to right, but most of them round smaller numbers."""
    half = len(terms) // 2
    return arith.addf(_pairwise(terms[:half]), _pairwise(terms[half:])) if half else terms[0]


def _sum_rows(
    part: Part,
    memory: Memory,
    first: Index,
    keys: Sequence[tuple[int, int]],
    team: Index,
    teams: int,
) -> Sequence[Value]:
    """The sums over a team's rows, which lie `teams` apart. It stores the other outputs."""
    code, tile, height = part.nest.program.basic_block(DIALECT), part.tile, part.nest.shape[0]

    def add(count: int, offset: int, start: Value, sums: Sequence[Value]) -> Sequence[Value]:
        emit = Emitter(code)
        rows = [Index(start) + team + (offset + n * teams) for n in range(count)]
        terms = []
        for row, inputs in [(row, memory.load(tile, first, row)) for row in rows]:
            points = [dict(enumerate(emit(point))) for point in inputs]
            terms.append([points[k].pop(i) for k, i in keys])
            memory.store(tile, first, row, points)
        return [arith.addf(s, _pairwise(x)) for s, *x in zip(sums, *terms, strict=True)]

    sums: Sequence[Value] = [b.constant(code.outputs[i].dtype, 0) for _, i in keys]
    index_type, stride = first.value.type, teams * _ROWS_AT_ONCE
    if even := height - height % stride:
        sums = b.loop(index_type, even, stride, functools.partial(add, _ROWS_AT_ONCE, 0), sums)
    if height > even:
        left = (team * -1 + (height - even)).value
        sums = b.loop(index_type, left, teams, functools.partial(add, 1, even), sums)
    return sums
