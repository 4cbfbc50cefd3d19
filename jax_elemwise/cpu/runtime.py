"""Generates the code that walks a plan's tiles. One copy of it serves every kernel.

A *kernel* here is the address of a loaded plan: its table, and the addresses of its routines.
"""

import contextlib
import ctypes
import dataclasses
from collections.abc import Iterator
from typing import Any

from jax_elemwise.cpu.builder import I32, I64, Function, Module, Operand, Value
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.loops import Cursor, Stores
from jax_elemwise.cpu.plan import NONE, Access, Axis, Header, Level, Nest


class Kernel(ctypes.Structure):
    _fields_ = (("table", ctypes.c_void_p), ("routines", ctypes.c_void_p), ("used", ctypes.c_int64))


class _AccessTile(ctypes.Structure):
    """Where an access's tile begins in its buffer, and which tile its scratch memory last held."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("start", "held", "rows", "length"))


def element(array: Value, record: Any, index: Operand) -> Value:
    return array + array.like(index) * ctypes.sizeof(record)


def define_locate(module: Module) -> Function:
    """`locate(kernel, buffers, origins)` finds the address of each access's first element."""
    function = module.function("locate", 3)
    kernel, buffers, origins = function.arguments
    table = kernel[Kernel.table]
    with function.loop(0, table[Header.access_count]) as i:
        access = element(table + table[Header.accesses], Access, i)
        buffer = access[Access.buffer]
        start = buffer.eq(NONE).select(0, buffers.load(index=buffer.at_least(0)))
        origins.store(start + access[Access.offset], i)
    with function.when(table[Header.offsets].ne(NONE)):
        function.call(_routine(kernel, table[Header.offsets]), buffers, origins)
    return function


def define_run(module: Module, isa: InstructionSet) -> Function:
    """`run(kernel, origins, first, end)` computes a range of tiles, and returns 1 on failure."""
    run_nest = _TileLoop(module).function
    function = module.function("run", 4)
    kernel, origins, first, end = function.arguments
    table = kernel[Kernel.table]
    cursor = function.variable(table + table[Header.nests])
    failed = function.variable(0)
    with _flushing_subnormals(function, isa), function.repeat() as stop_if:
        nest = cursor.load()
        start, stop = first.at_least(nest[Nest.first_tile]), end.at_most(nest[Nest.end_tile])
        with function.when(start < stop):
            status = function.call(run_nest, kernel, origins, nest, start, stop)
            failed.store(failed.load() | status)
        stop_if(stop.eq(end))
        cursor.store(element(nest, Nest, 1))
    function.statement("fence seq_cst")  # streaming stores are otherwise unordered
    function.leave(failed.load())
    return function


def _routine(kernel: Value, number: Value) -> Value:
    return kernel[Kernel.routines].load(index=number)


@contextlib.contextmanager
def _flushing_subnormals(function: Function, isa: InstructionSet) -> Iterator[None]:
    """XLA flushes them too, but not on every thread that it lends."""
    if isa.architecture == "aarch64":
        saved = function.call("llvm.aarch64.get.fpcr", result=I64)
        function.call("llvm.aarch64.set.fpcr", saved | isa.flush_bits)
        yield
        function.call("llvm.aarch64.set.fpcr", saved)
        return
    before, during = function.allocate(4), function.allocate(4)
    function.call("llvm.x86.sse.stmxcsr", before.pointer())
    during.store(before.load(I32) | isa.flush_bits)
    function.call("llvm.x86.sse.ldmxcsr", during.pointer())
    yield
    function.call("llvm.x86.sse.ldmxcsr", before.pointer())


def _define_stage(module: Module) -> Function:
    """`stage(copy, levels, depth, sizes, target, source)` loops down to a copy of two levels."""
    function = module.function("stage", 6)
    copy, levels, depth, sizes, target, source = function.arguments
    outer = element(levels, Level, depth - 1)
    count = sizes.load(index=outer[Level.axis]) * outer[Level.factor]
    target_stride, source_stride = outer[Level.target_stride], outer[Level.source_stride]
    innermost, deeper = function.branches(depth.eq(2))
    with innermost:
        counts = sizes.load(index=levels[Level.axis]) * levels[Level.factor], count
        strides = levels[Level.target_stride], target_stride, levels[Level.source_stride]
        function.call(copy, target, source, *counts, *strides, source_stride)
    with deeper, function.loop(0, count) as i:
        starts = target + i * target_stride, source + i * source_stride
        function.call(function, copy, levels, depth - 1, sizes, *starts)
    return function


def _repeat(start: Value, known: Value, total: Value) -> None:
    """Fills `total` bytes with the first `known`. Stale values could take a formula's cold path."""
    function = start.function
    filled = function.variable(known)
    with function.repeat() as stop_if:
        stop_if(filled.load() >= total)
        function.call(
            "memcpy", start + filled.load(), start, filled.load().at_most(total - filled.load())
        )
        filled.store(filled.load() * 2)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """The addresses of what is kept about a tile while it is computed.

    `sizes` has one for each axis, then a 1, and then the length of the tile's rows.
    """

    cursors: Value
    access_tiles: Value
    corner: Value
    sizes: Value


class _TileLoop:
    """Defines `run_nest(kernel, origins, nest, first, end)`, for tiles of one nest."""

    def __init__(self, module: Module) -> None:
        self._stage = _define_stage(module)
        self.function = function = module.function("run_nest", 5)
        self._kernel, origins, self._nest, first, end = function.arguments
        self._table = table = self._kernel[Kernel.table]
        nest, number = self._nest, self._nest[Nest.first_access]
        self._count, self._rank, self._width = (
            nest[field] for field in (Nest.access_count, Nest.rank, Nest.width)
        )
        self._accesses = element(table + table[Header.accesses], Access, number)
        self._origins = origins + number * 8
        self._scratch = function.allocate(table[Header.scratch_bytes])
        self._turn_cursors = function.allocate(self._count * ctypes.sizeof(Cursor))
        self._bytes = (
            self._count * ctypes.sizeof(Cursor),
            self._count * ctypes.sizeof(_AccessTile),
            self._rank * 8,
            self._rank * 8 + 16,
        )
        self._pair = [function.allocate(nbytes * 2) for nbytes in self._bytes]
        function.call("memset", self._pair[1], 0, self._bytes[1])
        with function.loop(first, end) as tile:
            self._run(tile - nest[Nest.first_tile])

    def _tile(self, position: Operand) -> _Tile:
        """The first or the second of a pair."""
        return _Tile(*(x + n * position for x, n in zip(self._pair, self._bytes, strict=True)))

    @contextlib.contextmanager
    def _each_access(self, tile: _Tile) -> Iterator[tuple[Value, Value, Value, Value]]:
        with self.function.loop(0, self._count) as i:
            arrays = (
                (self._accesses, Access),
                (tile.cursors, Cursor),
                (tile.access_tiles, _AccessTile),
            )
            access, cursor, access_tile = (element(array, record, i) for array, record in arrays)
            yield i, access, cursor, access_tile

    def _extent(self, tile: _Tile) -> tuple[Value, Value, Value]:
        """Its rows, their length, and how much of that is in whole blocks."""
        length = tile.sizes.load(index=self._rank + 1)
        return tile.sizes.load(index=self._width), length, length & -self._nest[Nest.block]

    def _run(self, number: Value) -> None:
        function, nest = self.function, self._nest
        distance = nest[Nest.end_tile] - nest[Nest.first_tile]
        paired = number + distance < nest[Nest.tile_count]
        count = paired.select(number.like(2), 1)
        with function.loop(0, count) as position:
            self._measure(tile := self._tile(position), number + position * distance)
            with self._each_access(tile) as (i, access, cursor, access_tile):
                self._open(tile, self._origins.load(index=i), access, cursor, access_tile)
        together, alone = function.branches(paired)
        with together:
            self._take_turns()
        with alone:
            rows, _, whole = self._extent(tile := self._tile(0))
            self._compute(tile.cursors, rows, whole, nest[Nest.stores])
        with function.loop(0, count) as position:
            self._close(self._tile(position))

    def _measure(self, tile: _Tile, number: Value) -> None:
        """Finds the tile's corner and sizes."""
        function = self.function
        rest, length = function.variable(number), function.variable(1)
        with function.loop(0, self._rank) as i:
            axis = element(self._table + self._nest[Nest.axes], Axis, i)
            start = rest.load() % axis[Axis.count] * axis[Axis.tile]
            rest.store(rest.load() / axis[Axis.count])
            size = axis[Axis.tile].at_most(axis[Axis.extent] - start)
            tile.corner.store(start, i)
            tile.sizes.store(size, i)
            length.store(length.load() * (i < self._width).select(size, 1))
        tile.sizes.store(1, self._rank)
        tile.sizes.store(length.load(), self._rank + 1)

    def _open(
        self, tile: _Tile, origin: Value, access: Value, cursor: Value, access_tile: Value
    ) -> None:
        """Points the cursor at the tile, or at a staged copy of it."""
        function, strides = self.function, self._table + access[Access.strides]
        access_tile[_AccessTile.start] = origin
        with function.loop(0, self._rank) as i:
            access_tile[_AccessTile.start] += tile.corner.load(index=i) * strides.load(index=i)
        start, scratch = access_tile[_AccessTile.start], self._scratch + access[Access.scratch]
        staged = access[Access.copy].ne(NONE)
        cursor[Cursor.address] = staged.select(scratch, start)
        cursor[Cursor.row_stride] = staged.select(
            access[Access.scratch_stride], strides.load(index=self._width)
        )
        with function.when(staged & access[Access.written].eq(0)):
            # A broadcast operand often has the same tile as last time.
            rows, length, _ = self._extent(tile)
            stale = start.ne(access_tile[_AccessTile.held]) | (rows > access_tile[_AccessTile.rows])
            with function.when(stale | (length > access_tile[_AccessTile.length])):
                self._copy(tile, access, scratch, start)
                access_tile[_AccessTile.held] = start
                access_tile[_AccessTile.rows] = rows
                access_tile[_AccessTile.length] = length

    def _take_turns(self) -> None:
        """Computes the whole blocks of a pair of tiles, a little of each at a time."""
        function = self.function
        most_rows, most_length = self._nest[Nest.turn_rows], self._nest[Nest.turn_length]
        first, second = (self._extent(self._tile(position)) for position in (0, 1))
        with (
            function.loop(0, first[0].at_least(second[0]), most_rows) as row,
            function.loop(0, first[2].at_least(second[2]), most_length) as column,
            function.loop(0, 2) as position,
        ):
            rows, _, whole = self._extent(tile := self._tile(position))
            with function.when((row < rows) & (column < whole)):
                with self._each_access(tile) as (i, access, cursor, _):
                    moved = element(self._turn_cursors, Cursor, i)
                    moved[Cursor.row_stride] = stride = cursor[Cursor.row_stride]
                    offset = row * stride + column * access[Access.step]
                    moved[Cursor.address] = cursor[Cursor.address] + offset
                sizes = most_rows.at_most(rows - row), most_length.at_most(whole - column)
                stores = position.eq(0).select(position.like(Stores.PREFETCHED), Stores.STREAMED)
                self._compute(self._turn_cursors, *sizes, stores)

    def _close(self, tile: _Tile) -> None:
        """Computes the tails of the rows, and copies the staged results to their places."""
        rows, length, whole = self._extent(tile)
        with self.function.when(whole < length):
            self._tails(tile, rows, whole, length - whole)
        with self._each_access(tile) as (_, access, _, access_tile):
            with self.function.when(access[Access.copy].ne(NONE) & access[Access.written].ne(0)):
                scratch = self._scratch + access[Access.scratch]
                self._copy(tile, access, access_tile[_AccessTile.start], scratch)

    def _copy(self, tile: _Tile, access: Value, target: Value, source: Value) -> None:
        copy = _routine(self._kernel, access[Access.copy])
        levels = self._table + access[Access.levels], access[Access.depth]
        self.function.call(self._stage, copy, *levels, tile.sizes, target, source)

    def _compute(self, cursors: Value, rows: Value, length: Value, stores: Operand) -> None:
        routine = _routine(self._kernel, self._nest[Nest.routine])
        with self.function.when(self.function.call(routine, cursors, rows, length, stores).ne(0)):
            self.function.leave(1)

    def _tails(self, tile: _Tile, rows: Value, start: Value, length: Value) -> None:
        """Computes the end of each row as a whole block in scratch memory."""
        function = self.function

        def exchange(access: Value, access_tile: Value, *, written: bool) -> None:
            step, stride = access[Access.step], access[Access.scratch_stride]
            row_stride = (self._table + access[Access.strides]).load(index=self._width)
            count = stride.eq(0).select(1, rows)
            with function.when(access[Access.written].eq(int(written))):
                with function.loop(0, count) as row:
                    tail = access_tile[_AccessTile.start] + row * row_stride + start * step
                    copy = self._scratch + access[Access.scratch] + row * stride
                    function.call(
                        "memcpy", *((tail, copy) if written else (copy, tail)), length * step
                    )
                    if not written:
                        _repeat(copy, length * step, self._nest[Nest.block] * step)

        def in_place(access: Value) -> Value:
            return access[Access.copy].eq(NONE) & access[Access.step].ne(0)

        with self._each_access(tile) as (_, access, cursor, access_tile):
            cursor[Cursor.address] += start * access[Access.step]
            with function.when(in_place(access)):
                exchange(access, access_tile, written=False)
                cursor[Cursor.address] = self._scratch + access[Access.scratch]
                cursor[Cursor.row_stride] = access[Access.scratch_stride]
        self._compute(tile.cursors, rows, self._nest[Nest.block], Stores.PLAIN)
        with self._each_access(tile) as (_, access, _, access_tile):
            with function.when(in_place(access)):
                exchange(access, access_tile, written=True)
