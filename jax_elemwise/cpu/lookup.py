"""Generates a compute loop that looks up a long function of one 8 or 16-bit value.

The routine fills its table on its first call, with the ordinary loop, so both give the same bits.
Threads that arrive together all fill it, with equal values.
"""

import ctypes
import dataclasses

import numpy as np

from jax_elemwise.cpu import loops
from jax_elemwise.cpu.builder import U32, U64, Function, Module, Value, unsigned
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.loops import Cursor
from jax_elemwise.ir.dtypes import BOOL, FLOAT8

# A lookup takes about as long as this many instructions on one byte of a vector.
_LOOKUP_COST = 0.4
# Widening a float8 and rounding it again take about this many instructions.
_FLOAT8_STEPS = 20
# With fewer uses of each entry, filling the table and fetching it from memory cost too much.
_USES_AN_ENTRY = 4
_FILL_BLOCK = 256
_STORE_BYTES = 16


def pays(loop: loops.Loop, size: int) -> bool:
    if len(loop.inputs) != 1 or len(loop.stored) != 1 or loop.summed or any(loop.per_row):
        return False
    key, result = loop.inputs[0].dtype, loop.stored[0]
    if key == BOOL or max(key.itemsize, result.itemsize) > 2 or loop.block * key.itemsize < 4:
        return False
    insts = len(loop.hot.instructions) + _FLOAT8_STEPS * (
        result in FLOAT8 and len(loop.hot.instructions) > 1
    )
    return size >= _USES_AN_ENTRY * 256**key.itemsize and insts > _LOOKUP_COST * 4 * loop.lanes


@dataclasses.dataclass(frozen=True)
class Lookup:
    loop: loops.Loop

    @property
    def isa(self) -> InstructionSet:
        return self.loop.isa

    def generate(self) -> Module:
        module = Module()
        formula = self.loop.define(module, "formula")
        function = module.function(ROUTINE, 4)
        key, result = unsigned(self.loop.inputs[0].dtype), unsigned(self.loop.stored[0])
        table = function.zeros("table", 256**key.itemsize * result.itemsize)
        filled = function.zeros("filled", 8)
        with function.when(filled.atomic("add", 0).eq(0)):
            _fill(function, formula, table, key, result)
            filled.atomic("xchg", 1)

        first, rows, length, _ = function.arguments
        cursors = first, first + ctypes.sizeof(Cursor)
        with function.loop(0, rows) as row:
            source, target = (x[Cursor.address] + row * x[Cursor.row_stride] for x in cursors)
            with function.loop(0, length, self.loop.block) as column:
                start, end = source + column * key.itemsize, target + column * result.itemsize
                loops.prefetch(start, self.loop.block * key.itemsize)
                _look_up(table, start, end, self.loop.block, key, result)
        return module


def _fill(
    function: Function, formula: Function, table: Value, key: np.dtype, result: np.dtype
) -> None:
    keys = function.allocate(_FILL_BLOCK * key.itemsize)
    source = function.allocate(2 * ctypes.sizeof(Cursor))
    target = source + ctypes.sizeof(Cursor)
    source[Cursor.address], source[Cursor.row_stride], target[Cursor.row_stride] = keys, 0, 0
    with function.loop(0, 256**key.itemsize, _FILL_BLOCK) as first:
        with function.loop(0, _FILL_BLOCK) as i:
            keys.store((first + i).cast(key), i)
        target[Cursor.address] = table + first * result.itemsize
        function.call(formula, source, 1, _FILL_BLOCK, 0)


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
