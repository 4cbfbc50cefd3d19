"""Generates the compute loop: a scalar program over the rows of a tile.

The routine takes the address of a `Cursor` for each access, the number of rows, their length, and
one of `Stores`. The length is a whole number of blocks. No size is in the code, so a new shape
compiles nothing.
"""

import ctypes
import dataclasses
import enum
import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from jax_elemwise.cpu import column_totals, conversions, instructions, ordering, payloads
from jax_elemwise.cpu.builder import CACHE_LINE, U32, Function, Module, Value, joined
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir.basic_block import BasicBlock, Constant, Instruction, Operand, Var, hot_path
from jax_elemwise.ir.dtypes import BF16, F16, F32, F64, FLOATS
from jax_elemwise.ir.program import Program

# The hardware's own prefetcher stops at the end of each page.
_PREFETCH_BYTES = 4096
# Reordering pays on AVX2 and AVX-512 up to here. Beyond, spills can double a loop's time.
_MOST_LIVE_VECTORS = 28
# Up to so many cycles of latency for each instruction, two vectors hide a program's chains.
_SHALLOW = 1.7
# So few instructions on broadcast values, such as casts of Python numbers, may be of any width.
_SHORT_SET_UP = 16

Values = dict[Operand, Value]


class Stores(enum.IntEnum):
    """How a routine may store its results.

    An ordinary store first reads its cache line. Asking for that ahead pays where it is far away.
    """

    PLAIN = 0
    STREAMED = 1
    PREFETCHED = 2


class Cursor(ctypes.Structure):
    """Where the loop finds an access's first row, and the bytes from one row to the next."""

    _fields_ = (("address", ctypes.c_int64), ("row_stride", ctypes.c_int64))


def cursors(first: Value, count: int) -> list[Value]:
    return [first + i * ctypes.sizeof(Cursor) for i in range(count)]


@dataclasses.dataclass(frozen=True)
class Loop:
    """All that decides the code of a compute loop.

    `hot` is `code` without its cold paths. `per_row` says of each of `inputs` whether it is one
    value a row, and the `broadcast` ones are so for any length of block. The results are stored as
    the dtypes `stored`, and those in `summed` are added up over the rows. `most_unroll` is lowered
    for rows that a longer block would not fit.
    """

    code: BasicBlock
    hot: BasicBlock = dataclasses.field(compare=False)
    stored: tuple[np.dtype, ...]
    summed: frozenset[int]
    isa: InstructionSet
    broadcast: frozenset[Var] = frozenset()
    per_row: tuple[bool, ...] = ()
    most_unroll: int = 4
    prefetches: bool = True

    @classmethod
    def of(
        cls,
        program: Program,
        stored: tuple[np.dtype, ...],
        summed: frozenset[int],
        isa: InstructionSet,
    ) -> "Loop":
        code, hot = program.basic_block(DIALECT), program.hot_path(DIALECT)
        reductions = len(code.outputs) - len(stored)  # their terms follow the results
        if (marked := payloads.marked(code, reductions)) != code:
            code, hot = marked, hot_path(marked)
        return cls(code, hot, stored, summed, isa)

    @functools.cached_property
    def inputs(self) -> list[Var]:
        return [x for x, used in zip(self.code.inputs, self.code.reads(), strict=True) if used]

    @property
    def keeps_errors(self) -> bool:
        """Whether its sums down columns are compensated. Without that, 32 equal terms can be 4 ULP
        off, which is nothing beside the rounding of 16-bit operands."""
        floats = {x.dtype for x in self.inputs if x not in self.broadcast}.intersection(FLOATS)
        return not floats or not floats.isdisjoint((F32, F64))

    @functools.cached_property
    def varying(self) -> list[Instruction]:
        """The hot instructions that depend on more than the `broadcast` inputs."""
        changing = self.hot.downstream(x for x in self.hot.inputs if x not in self.broadcast)
        return [x for x in self.hot.instructions if x.result in changing]

    @functools.cached_property
    def lanes(self) -> int:
        """Fills a register with the type that most instructions work in. LLVM splits wider ones."""
        little = len(self.hot.instructions) - len(self.varying) <= _SHORT_SET_UP
        insts = self.varying if little else self.hot.instructions
        operands = [inst.operands[-1] for inst in insts] or self.hot.outputs[:-1]
        sizes = [max(x.dtype.itemsize, 4 * (x.dtype in FLOATS)) for x in operands]
        widest = 8 if 2 * sizes.count(8) > len(sizes) else min(4, max(sizes))
        return self.isa.vector_bytes // widest * (1 + self._selects_halves)

    @functools.cached_property
    def _selects_halves(self) -> bool:
        """Whether it is short and selects among float16 values, which fill half a register."""
        selected = [x.result.dtype for x in self.hot.instructions if x.name == "select_n"]
        return F16 in selected and len(self.hot.instructions) <= 12

    @property
    def unroll(self) -> int:
        """Independent vectors hide the latency of a chain, but take registers and compile time."""
        insts = len(self.hot.instructions)
        fewer = insts > 100 or self._selects_halves or self._spills_for_nothing
        return min(1 if insts > 1000 else 2 if fewer else 4, self.most_unroll)

    @functools.cached_property
    def _spills_for_nothing(self) -> bool:
        """Whether four vectors would overflow 16 registers, where two keep the processor busy."""
        spills = self.isa.registers <= 16 and ordering.most_live(self.varying) > 4
        return spills and ordering.cycles_an_instruction(self.varying) <= _SHALLOW

    @property
    def block(self) -> int:
        """The elements of one iteration."""
        return self.lanes * self.unroll

    def cursors(self, first: Value) -> list[Value]:
        """The address of each access's `Cursor`: the inputs', then the results'."""
        return cursors(first, len(self.inputs) + len(self.stored))

    def generate(self) -> Module:
        module = Module()
        self.define(module, ROUTINE)
        return module

    def define(self, module: Module, name: str) -> Function:
        function = module.function(name, 4, internal=name != ROUTINE)
        _Generator(self, function).run()
        return function


def evaluate(
    function: Function,
    insts: Iterable[Instruction],
    parts: Sequence[Values],
    isa: InstructionSet,
    lanes: int,
) -> None:
    """Adds the instructions' results to each of `parts`, whose instructions it interleaves."""
    for inst in insts:
        for values in parts:
            operands = [read(function, values, x, lanes) for x in inst.operands]
            values[inst.result] = instructions.emit(inst, operands, isa)


def read(function: Function, values: Values, x: Operand, lanes: int) -> Value:
    if isinstance(x, Constant) and x not in values:
        values[x] = conversions.constant(function, x.value, lanes)
    return values[x]


def hoist(
    function: Function, hot: BasicBlock, scalars: Values, isa: InstructionSet, lanes: int
) -> tuple[Values, list[Instruction]]:
    """Computes what depends only on a row's scalars, and gives the instructions that are left."""
    changing = hot.downstream(x for x in hot.inputs if x not in scalars)
    fixed, invariant = dict(scalars), [x for x in hot.instructions if x.result not in changing]
    evaluate(function, invariant, [fixed], isa, lanes)
    return fixed, [x for x in hot.instructions if x.result in changing]


def hot_results(
    function: Function, hot: BasicBlock, parts: Sequence[Values], lanes: int
) -> tuple[list[list[Value]], Value | None]:
    """Each output's vectors, and whether any lane needs a cold path, if the program has one."""
    *results, flags = ([read(function, v, y, lanes) for v in parts] for y in hot.outputs)
    never = isinstance(flag := hot.outputs[-1], Constant) and not flag.value
    return results, None if never else functools.reduce(operator.or_, flags).any()


def stores_at(offsets: Value, wanted: Value) -> Value:
    """Which of `Stores` to use. Unless `offsets` are whole cache lines, it cannot stream."""
    misaligned = wanted.eq(Stores.STREAMED) & (offsets & CACHE_LINE - 1).ne(0)
    return misaligned.select(wanted.like(Stores.PREFETCHED), wanted)


def store(blocks: Sequence[tuple[Value, Value]], stores: Value, prefetches: bool = True) -> None:
    """Stores each block at its address, in the way of one of `Stores`."""
    if not blocks:
        return
    streamed, cached = stores.function.branches(stores.eq(Stores.STREAMED))
    with streamed:
        for address, block in blocks:
            address.store(block, streaming=True)
    with cached:
        if prefetches:
            with stores.function.when(stores.eq(Stores.PREFETCHED)):
                for address, block in blocks:
                    prefetch(address, block.lanes * block.dtype.itemsize)
        for address, block in blocks:
            address.store(block)


def load(address: Value, dtype: np.dtype, lanes: int, index: Value | int = 0) -> Value:
    stored = address.load(conversions.memory_dtype(dtype), lanes, index)
    return conversions.from_memory(stored, dtype)


def prefetch(start: Value, nbytes: int) -> None:
    """Asks for the block that a later iteration will access in the place of this one."""
    for offset in range(0, nbytes, CACHE_LINE):
        (start + (_PREFETCH_BYTES + offset)).prefetch()


def _is_flushed(code: BasicBlock, y: Operand) -> bool:
    """Whether it comes from arithmetic, and so is never subnormal."""
    inst = next((x for x in code.instructions if x.result == y), None)
    if inst and inst.name in ("recast", "convert_element_type"):
        return _is_flushed(code, inst.operands[0])
    return inst is not None and inst.name in ("add", "add_any", "sub", "mul", "div", "mad")


class _Generator:
    def __init__(self, loop: Loop, function: Function) -> None:
        self._loop, self._function, self._lanes = loop, function, loop.lanes
        self._streamed = [
            x for x, fixed in zip(loop.inputs, loop.per_row, strict=True) if not fixed
        ]
        # If all vectors hold bfloat16, it is no matter which lane an element takes.
        dtypes = {*loop.stored, *(x.dtype for x in self._streamed)}
        self._paired = dtypes == {BF16} and loop.unroll % 2 == 0 and not loop.summed
        self._sources: Values = {}
        self._targets: list[Value] = []
        self._totals: dict[int, column_totals.Sums] = {}

    def run(self) -> None:
        loop, function = self._loop, self._function
        first, rows, length, stores = function.arguments
        starts = [(x[Cursor.address], x[Cursor.row_stride]) for x in loop.cursors(first)]
        self._clear_totals(length)
        with function.loop(0, rows) as row:
            addresses = [start + row * stride for start, stride in starts]
            self._sources = dict(zip(loop.inputs, addresses, strict=False))
            self._targets = addresses[len(loop.inputs) :]
            self._row(length, stores_at(functools.reduce(operator.or_, self._targets), stores))
        for j in self._totals:
            self._store_total(j, starts[len(loop.inputs) + j][0], length)

    def _row(self, length: Value, stores: Value) -> None:
        loop, function, lanes = self._loop, self._function, self._lanes
        scalars: Values = {
            x: load(address, x.dtype, 1).shuffle([0] * lanes)
            for x, address in self._sources.items()
            if x not in self._streamed
        }
        fixed, varying = hoist(function, loop.hot, scalars, loop.isa, lanes)
        steps = ordering.ordered(varying, _MOST_LIVE_VECTORS // loop.unroll)
        with function.loop(0, length, loop.block) as column:
            parts = [dict(fixed) for _ in range(loop.unroll)]
            for x in self._streamed:
                for values, vector in zip(parts, self._load_block(x, column), strict=True):
                    values[x] = vector
            evaluate(function, steps, parts, loop.isa, lanes)
            results, is_cold = hot_results(function, loop.hot, parts, lanes)
            if is_cold is None:
                self._store_block(results, column, stores)
                return
            cold, hot = function.branches(is_cold, rare=True)
            with cold, function.loop(column, column + loop.block, lanes) as index:
                self._cold_path(scalars, index)
            with hot:
                self._store_block(results, column, stores)

    def _cold_path(self, scalars: Values, index: Value) -> None:
        """One vector again, with the cold paths."""
        code, function, lanes = self._loop.code, self._function, self._lanes
        values = scalars | {
            x: load(self._sources[x], x.dtype, lanes, index) for x in self._streamed
        }
        evaluate(function, code.instructions, [values], self._loop.isa, lanes)
        for j, y in enumerate(code.outputs):
            result = read(function, values, y, lanes)
            if j in self._totals:
                self._totals[j].add(result, index)
            else:
                self._targets[j].store(conversions.to_memory(result, y.dtype), index)

    def _load_block(self, x: Var, column: Value) -> list[Value]:
        address, lanes, block = self._sources[x], self._lanes, self._loop.block
        start = address + column * x.dtype.itemsize
        if self._loop.prefetches:
            prefetch(start, block * x.dtype.itemsize)
        if not self._paired:
            return [load(start, x.dtype, lanes, i) for i in range(0, block, lanes)]
        words = (start.load(U32, lanes, i) for i in range(0, block // 2, lanes))
        return [half for pairs in words for half in conversions.split_bfloat16(pairs)]

    def _store_block(self, results: Sequence[list[Value]], column: Value, stores: Value) -> None:
        blocks = []
        for j, (parts, dtype) in enumerate(zip(results, self._loop.stored, strict=True)):
            if j in self._totals:
                for i, terms in enumerate(parts):
                    self._totals[j].add(terms, column + i * self._lanes)
                continue
            if self._paired:
                block = joined(list(map(functools.partial(self._pair, j), parts[::2], parts[1::2])))
            else:
                block = conversions.to_memory(joined(parts), dtype)
            blocks.append((self._targets[j] + column * dtype.itemsize, block))
        store(blocks, stores, self._loop.prefetches)

    def _pair(self, j: int, even: Value, odd: Value) -> Value:
        intrinsic, hot = self._loop.isa.bfloat16_rounding, self._loop.hot
        fits = 4 * self._lanes == self._loop.isa.vector_bytes and _is_flushed(hot, hot.outputs[j])
        if intrinsic and fits and even.wide is not None and odd.wide is not None:
            return conversions.rounded_pairs(even.wide, odd.wide, intrinsic)
        return conversions.join_bfloat16(even, odd)

    def _clear_totals(self, length: Value) -> None:
        for j in sorted(self._loop.summed):
            dtype = self._loop.code.outputs[j].dtype
            self._totals[j] = column_totals.Sums.zeros(
                self._function, length, dtype, self._lanes, self._loop.keeps_errors
            )

    def _store_total(self, j: int, address: Value, length: Value) -> None:
        wide, dtype = self._loop.code.outputs[j].dtype, self._loop.stored[j]
        with self._function.loop(0, length, self._lanes) as index:
            rounded = conversions.convert(self._totals[j].total(index), wide, dtype)
            address.store(conversions.to_memory(rounded, dtype), index)
