"""Generates a compute loop that looks up a long function of one 8 or 16-bit value.

The ordinary loop fills the table, so both give the same bits. That happens on the first call, and
threads that arrive together all fill it, with equal values. A function of a byte may also have
parameters with one value a row, such as a scale. Each row then fills a table on the stack.
"""

import ctypes
import dataclasses

import numpy as np

from jax_elemwise.cpu import loops
from jax_elemwise.cpu.builder import U8, U32, U64, Function, Module, Value
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.loops import Cursor, Stores
from jax_elemwise.ir.dtypes import BOOL, FLOAT8, unsigned

# A lookup takes about as long as this many instructions on one byte of a vector.
_LOOKUP_COST = 0.4
# A vector of bytes takes about this many instructions to look up, for each slice of its table.
_SHUFFLE_STEPS = 2.5
# Widening a float8 and rounding it again take about this many instructions.
_FLOAT8_STEPS = 20
# With fewer uses of each entry, filling the table and fetching it from memory cost too much.
_USES_AN_ENTRY = 4
_FILL_BLOCK = 256
_STORE_BYTES = 16


def pays(loop: loops.Loop, size: int, row_length: int) -> bool:
    if loop.per_row.count(False) != 1 or len(loop.stored) != 1 or loop.summed:
        return False
    key, result = Lookup(loop).dtypes
    if key == BOOL or max(key.itemsize, result.itemsize) > 2 or loop.block * key.itemsize < 4:
        return False
    widens = result in FLOAT8 and any(x.name not in ("neg", "abs") for x in loop.hot.instructions)
    insts = len(loop.hot.instructions) + _FLOAT8_STEPS * widens
    _, lanes, length = loop.isa.byte_shuffle
    cost = _SHUFFLE_STEPS * 256 / length / lanes if Lookup(loop).shuffles else _LOOKUP_COST * 4
    uses = row_length if any(loop.per_row) else size
    return uses >= _USES_AN_ENTRY * 256**key.itemsize and insts > cost * loop.lanes


@dataclasses.dataclass(frozen=True)
class Lookup:
    loop: loops.Loop

    @property
    def isa(self) -> InstructionSet:
        return self.loop.isa

    @property
    def position(self) -> int:
        """Which of the loop's inputs is the key."""
        return self.loop.per_row.index(False)

    @property
    def dtypes(self) -> tuple[np.dtype, np.dtype]:
        """Of the key and of the result."""
        return self.loop.inputs[self.position].dtype, self.loop.stored[0]

    @property
    def shuffles(self) -> bool:
        return all(x.itemsize == 1 for x in self.dtypes)

    @property
    def block(self) -> int:
        return self.isa.byte_shuffle[1] if self.shuffles else self.loop.block

    def generate(self) -> Module:
        module = Module()
        formula = self.loop.define(module, "formula")
        function = module.function(ROUTINE, 4)
        key, result = map(unsigned, self.dtypes)
        nbytes, has_parameters = 256**key.itemsize * result.itemsize, any(self.loop.per_row)
        table = function.allocate(nbytes) if has_parameters else function.zeros("table", nbytes)
        if not has_parameters:
            filled = function.zeros("filled", 8)
            with function.when(filled.atomic("add", 0).eq(0)):
                self._fill(formula, table)
                filled.atomic("xchg", 1)

        first, rows, length, _ = function.arguments
        with function.loop(0, rows) as row:
            cursors = self.loop.cursors(first)
            *parameters, target = (x[Cursor.address] + row * x[Cursor.row_stride] for x in cursors)
            source = parameters.pop(self.position)
            if has_parameters:
                self._fill(formula, table, *parameters)
            slices = _slices(table, self.isa) if self.shuffles else []
            with function.loop(0, length, self.block) as column:
                start, end = source + column * key.itemsize, target + column * result.itemsize
                loops.prefetch(start, self.block * key.itemsize)
                if self.shuffles:
                    end.store(_shuffled(slices, start.load(U8, self.block), self.isa))
                else:
                    _look_up(table, start, end, self.block, key, result)
        return module

    def _fill(self, formula: Function, table: Value, *parameters: Value) -> None:
        """Runs the formula on every key, with the parameters at these addresses."""
        function, (key, result) = table.function, map(unsigned, self.dtypes)
        keys = function.allocate(_FILL_BLOCK * key.itemsize)
        cursors = self.loop.cursors(
            function.allocate((len(parameters) + 2) * ctypes.sizeof(Cursor))
        )
        with function.loop(0, 256**key.itemsize, _FILL_BLOCK) as first:
            keys.store(function.lane_numbers(key, _FILL_BLOCK) + first.cast(key).splat(_FILL_BLOCK))
            addresses = [*parameters, table + first * result.itemsize]
            addresses.insert(self.position, keys)
            for cursor, address in zip(cursors, addresses, strict=True):
                cursor[Cursor.address], cursor[Cursor.row_stride] = address, 0
            function.call(formula, cursors[0], 1, _FILL_BLOCK, Stores.PLAIN)


def _slices(table: Value, isa: InstructionSet) -> list[Value]:
    """Each slice of a table of bytes, repeated to fill a vector."""
    _, lanes, length = isa.byte_shuffle
    picks = [i % length for i in range(lanes)]
    return [table.load(U8, length, first).shuffle(picks) for first in range(0, 256, length)]


def _shuffled(slices: list[Value], keys: Value, isa: InstructionSet) -> Value:
    """Shuffles every slice by the keys' lower bits, and selects by the upper ones."""
    intrinsic, lanes, length = isa.byte_shuffle
    lower = keys & length - 1
    is_set = {n: (keys & length * n).ne(0) for n in (1, 2, 4, 8) if n < len(slices)}

    def among(some: list[Value]) -> Value:
        if not (half := len(some) // 2):
            return keys.function.call(intrinsic, some[0], lower, result=U8, lanes=lanes)
        return is_set[half].select(among(some[half:]), among(some[:half]))

    return among(slices)


def _look_up(
    table: Value, source: Value, target: Value, count: int, key: np.dtype, result: np.dtype
) -> None:
    """Loads each entry straight into its lane, which on Zen 3 takes 0.6 of a gather's time."""
    lanes, keys_a_word = min(count, _STORE_BYTES // result.itemsize), 4 // key.itemsize
    for start in range(0, count, lanes):
        found = source.function.constant(0, result, lanes)
        for lane in range(lanes):
            if (place := lane % keys_a_word) == 0:
                word = source.load(U32, 0, (start + lane) // keys_a_word).cast(U64)
            index = (word >> 8 * key.itemsize * place) & 256**key.itemsize - 1
            found = found.with_lane(lane, table.load(result, 0, index))
        target.store(found, start)
