"""Emits a kernel's body: what one thread does, given its block and its place in it."""

import functools
import math
from collections.abc import Callable, Sequence

from jaxlib.mlir.dialects import arith, gpu

from jax_elemwise.listing import Constant
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.memory import Index, Memory
from jax_elemwise.pallas.plan import THREADS, Part, Patches, Runs, plan
from jax_elemwise.pallas.scalar import Emitter
from jax_elemwise.pallas.spec import Kernel

# Rows of a summed axis whose loads are in flight together.
_ROWS_AT_ONCE = 4


def body(kernel: Kernel, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """`operands` and `results` are pointers to global memory."""
    chosen = plan(kernel)
    index_type = b.integer_type(chosen.index_bits)
    block, thread = (
        Index(arith.index_castui(index_type, register(gpu.Dimension.x)))
        for register in (gpu.block_id, gpu.thread_id)
    )

    def dispatch(parts: Sequence[Part], first_block: int) -> None:
        if len(parts) > 1:
            early, late = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            middle = first_block + sum(part.layout.blocks for part in early)
            b.either(
                block.below(middle),
                lambda: dispatch(early, first_block),
                lambda: dispatch(late, middle),
            )
            return
        (part,) = parts
        memory = Memory(kernel, part.section, operands, results, index_type)
        if isinstance(part.layout, Runs):
            place = _place_runs(part.layout, part.tile.points, block + -first_block, thread)
        else:
            place = _place_patch(part.layout, block + -first_block, thread)
        active, corner, count = place
        with b.when(active):
            (_sum_rows if part.section.summed else _map_tiles)(part, memory, corner, count)

    dispatch(chosen.parts, 0)


# Whether the thread has work (`None` if all have), the first point of its n-th tile, and how many.
Corner = Callable[[Index | int], Index]
Place = tuple[Value | None, Corner, int]


def _place_runs(runs: Runs, lanes: int, block: Index, thread: Index) -> Place:
    # A last block that is not full closes ranks, so that a thread has all its runs or none.
    active = None
    width: Index | int = THREADS
    if runs.threads % THREADS:
        width = (block * -THREADS + runs.threads).at_most(THREADS)
        active = thread.below(width)

    def corner(n: Index | int) -> Index:
        first = (block * (THREADS * runs.unroll) + thread) * lanes + runs.start
        if isinstance(n, Index):
            return first + n * (width * lanes)
        return first + width * (n * lanes) if n else first

    return active, corner, runs.unroll


def _place_patch(patches: Patches, block: Index, thread: Index) -> Place:
    across, width = patches.blocks_across, patches.width
    row = block // across * (THREADS // width) + thread // width
    column = block % across * width + thread % width
    active = arith.andi(row.below(patches.row_count), column.below(patches.columns.extent))
    return active, lambda _: row.along(patches.rows) + column * patches.columns.stride, 1


def _map_tiles(part: Part, memory: Memory, corner: Corner, count: int) -> None:
    program, tile = part.section.program, part.tile
    hot = program.listing("hot")
    deferred = tile.points > 1 and not isinstance(hot.outputs[-1], Constant)
    emit = Emitter(hot if deferred else program.listing("kernel"))
    corners = [corner(n) for n in range(count)]
    # Every load comes before the first store, which might alias it as far as LLVM knows.
    inputs = [memory.load(tile, first, None) for first in corners]
    outputs = [[dict(enumerate(emit(point))) for point in points] for points in inputs]

    def store() -> None:
        for first, points in zip(corners, outputs, strict=True):
            memory.store(tile, first, None, points)

    def redo_point(n: Value, _: Sequence[Value]) -> Sequence[Value]:
        point = corner(Index(n) // tile.points) + (Index(n) % tile.points).along(tile.axes)
        (values,) = memory.load(part.point, point, None)
        results = Emitter(program.listing("kernel"))(values)
        memory.store(part.point, point, None, [dict(enumerate(results))])
        return ()

    def redo() -> None:
        b.loop(corners[0].value.type, count * tile.points, 1, redo_point)

    if deferred:
        flags = dict.fromkeys(p[len(hot.outputs) - 1] for points in outputs for p in points)
        b.either(functools.reduce(arith.ori, flags), redo, store)
    else:
        store()


def _sum_rows(part: Part, memory: Memory, corner: Corner, _count: int) -> None:
    section, tile, first = part.section, part.tile, corner(0)
    code = section.program.listing("kernel")
    keys = [(k, i) for k in range(tile.points) for i in sorted(section.summed)]
    step = math.gcd(section.shape[0], _ROWS_AT_ONCE)

    def add_rows(start: Value, sums: Sequence[Value]) -> Sequence[Value]:
        emit, rows = Emitter(code), [Index(start) + n for n in range(step)]
        for row, inputs in [(row, memory.load(tile, first, row)) for row in rows]:
            points = [dict(enumerate(emit(point))) for point in inputs]
            sums = [arith.addf(s, points[k].pop(i)) for s, (k, i) in zip(sums, keys, strict=True)]
            memory.store(tile, first, row, points)
        return sums

    zeros = [b.constant(code.outputs[i].dtype, 0) for _, i in keys]
    totals: list[dict[int, Value]] = [{} for _ in range(tile.points)]
    sums = b.loop(first.value.type, section.shape[0], step, add_rows, zeros)
    for total, (k, i) in zip(sums, keys, strict=True):
        totals[k][i] = total
    memory.store(tile, first, None, totals)
