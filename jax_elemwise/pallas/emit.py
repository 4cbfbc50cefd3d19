"""Emits a kernel's body: what one thread does, given its block and its place in it."""

import functools
import math
from collections.abc import Callable, Sequence

from jaxlib.mlir.dialects import arith, gpu

from jax_elemwise.ir.basic_block import Constant
from jax_elemwise.ir.spec import Kernel, LoopNest
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas import staging, summing
from jax_elemwise.pallas.access import THREADS
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.indices import Coordinates, Index, all_of
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.pallas.memory import Memory, Point
from jax_elemwise.pallas.plan import Columns, Part, Runs, plan
from jax_elemwise.pallas.scalar import Emitter
from jax_elemwise.pallas.space import ThreadTile
from jax_elemwise.pallas.thread_tiling import ThreadTiling


def body(
    kernel: Kernel, operands: Sequence[Value], results: Sequence[Value], shared: Value | None
) -> None:
    """`operands` and `results` point to global memory, and `shared` to what the plan asks for."""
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
        run(parts[0], block + -first_block)
        # LLVM would merge the ends of like parts, and then select among all their pointers.
        if len(chosen.parts) > 1:
            b.comment(f"blocks from {first_block}")

    def run(part: Part, number: Index) -> None:
        if isinstance(layout := part.layout, Runs):
            _map_runs(part, layout, memory(part.nest), number, thread)
            return
        if isinstance(layout, Columns):
            summing.sum_columns(part, layout, memory(part.nest), number, thread)
            return
        nests = [tiling.nest for tiling in layout.thread_tilings]
        block_tile = staging.BlockTile(layout, memory(*nests), number, thread)
        block_tile.load()
        for tiling in layout.thread_tilings:
            work = functools.partial(_map_thread_tile, tiling, memory(tiling.nest), block_tile)
            staging.distribute(math.prod(tiling.grid), thread, work)
        block_tile.store()

    def memory(*nests: LoopNest) -> Memory:
        return Memory(kernel, nests, operands, results, shared, index_type)

    dispatch(chosen.parts, 0)


def _map_runs(part: Part, runs: Runs, memory: Memory, block: Index, thread: Index) -> None:
    # A thread's runs lie `width` runs apart. In a partial last block that is the number of active
    # threads, so each thread has all its runs or none, and one test guards them all.
    active, lanes = None, part.tile.points
    width: Index | int = THREADS
    if runs.threads % THREADS:
        width = (block * -THREADS + runs.threads).at_most(THREADS)
        active = thread.below(width)
    # Idle threads help with a table. Their loads repeat the last thread's.
    place = thread.at_most(width + -1) if runs.table else thread

    def corner(n: Index | int) -> Index:
        first = (block * (THREADS * runs.unroll) + place) * lanes + runs.start
        if isinstance(n, Index):
            return first + n * (width * lanes)
        return first + width * (n * lanes) if n else first

    def redo_point(n: Index) -> None:
        _map_point(part.nest, part.point, memory, corner(n // lanes) + n % lanes)

    if runs.table:
        key = runs.table.key
        # The table is filled while the loads are in flight.
        loaded = [(x, memory.load(part.tile, x, None)) for x in map(corner, range(runs.unroll))]
        _fill_table(part.nest, memory, loaded[0][1][0], key, thread)
        with b.when(active):
            for first, points in loaded:
                found = [{0: memory.entry(point[key])} for point in points]
                memory.store(part.tile, first, None, found)
        return
    with b.when(active):
        corners = [corner(n) for n in range(runs.unroll)]
        redo = functools.partial(_repeat, runs.unroll * lanes, thread, redo_point)
        _map_tiles(part.nest, part.tile, memory, corners, redo)


def _fill_table(
    nest: LoopNest, memory: Memory, inputs: dict[int, Value], key: int, thread: Index
) -> None:
    """Only the input at `key` differs from one point to another, so any point gives the rest."""
    emit = Emitter(nest.program.basic_block(DIALECT))
    entries = 2 ** inputs[key].type.width
    with b.when(thread.below(entries) if entries < THREADS else None):
        for first in range(0, entries, THREADS):
            value = arith.trunci(inputs[key].type, (thread + first).value)
            memory.set_entry(value, *emit(inputs | {key: value}))
    gpu.barrier()


def _map_thread_tile(
    tiling: ThreadTiling, memory: Memory, block_tile: staging.BlockTile, number: Index
) -> None:
    position = dict(zip(tiling.order, number.unravel(tiling.grid), strict=True))
    corner = [position[i] * side for i, side in enumerate(tiling.sides)]
    # The axes on which a thread's tile may overhang the block's, and how many points lie within.
    limits = {i: number.constant(n) for i, n in enumerate(tiling.shape) if n % tiling.sides[i]}
    limits |= block_tile.limits
    inside = {i: (limits[i] + corner[i] * -1).at_most(tiling.sides[i]) for i in limits}

    def redo() -> None:
        def point(n: Index) -> None:
            steps = n.unravel(tiling.sides)
            with b.when(all_of(steps[i].below(count) for i, count in inside.items())):
                at = Coordinates((*block_tile.place, *map(Index.__add__, corner, steps)), n)
                _map_point(tiling.nest, tiling.point, memory, at)

        _repeat(tiling.tile.points, number, point)

    def whole() -> None:
        first = Coordinates((*block_tile.place, *corner), number)
        _map_tiles(tiling.nest, tiling.tile, memory, [first], redo)

    with b.when(all_of(corner[i].below(limit) for i, limit in limits.items())):
        if ragged := [i for i in inside if tiling.extents[i] % tiling.sides[i]]:
            b.either(
                all_of(b.compare("eq", inside[i].value, tiling.sides[i]) for i in ragged),
                whole,
                redo,
            )
        else:
            whole()


def _repeat(count: int, like: Index, work: Callable[[Index], None]) -> None:
    def step(n: Value, _: Sequence[Value]) -> Sequence[Value]:
        work(Index(n))
        return ()

    b.loop(like.value.type, count, 1, step)


def _map_point(nest: LoopNest, tile: ThreadTile, memory: Memory, point: Point) -> None:
    (values,) = memory.load(tile, point, None)
    results = Emitter(nest.program.basic_block(DIALECT))(values)
    memory.store(tile, point, None, [dict(enumerate(results))])


def _map_tiles(
    nest: LoopNest,
    tile: ThreadTile,
    memory: Memory,
    corners: Sequence[Point],
    redo: Callable[[], None],
) -> None:
    """Runs the hot path. A thread that meets a rare input calls `redo` in place of storing."""
    hot = nest.program.hot_path(DIALECT)
    deferred = tile.points > 1 and not isinstance(hot.outputs[-1], Constant)
    emit = Emitter(hot if deferred else nest.program.basic_block(DIALECT))
    # Every load comes before the first store, which might alias it as far as LLVM knows.
    inputs = [memory.load(tile, first, None) for first in corners]
    outputs = [[dict(enumerate(emit(point))) for point in points] for points in inputs]

    def store() -> None:
        for first, points in zip(corners, outputs, strict=True):
            memory.store(tile, first, None, points)

    if deferred:
        flags = dict.fromkeys(p[len(hot.outputs) - 1] for points in outputs for p in points)
        b.either(functools.reduce(arith.ori, flags), redo, store)
    else:
        store()
