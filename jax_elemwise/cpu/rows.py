"""Generates the compute routine of a loop nest that reduces its rows.

It takes what an ordinary loop takes, but a row may have any length: the last block of a ragged one
overlaps the block before it. A few rows at a time go through all of the program's phases, so each
is read from memory once, and meanwhile the next few are fetched. It returns 1 if there is no memory
for the values that it keeps.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from jax_elemwise.cpu import conversions, loops, row_phases, row_totals
from jax_elemwise.cpu.builder import CACHE_LINE, I64, Function, Module, Value
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.loops import Cursor, Loop, Values
from jax_elemwise.cpu.row_blocks import Block
from jax_elemwise.cpu.row_phases import Phase
from jax_elemwise.ir import spec
from jax_elemwise.ir.basic_block import Instruction, Var
from jax_elemwise.ir.dtypes import BF16, FLOATS, signed

# A block of a sum's terms. It is the same for every instruction set, and so is their order.
_BLOCK_BYTES = 128
# The points of the rows that go through the phases together.
_GROUP_POINTS = 2048
# The phases divide the fetching of a row among them, in this many parts.
_SHARES = 16

Vectors = list[Value]  # a block of one variable
Step = Callable[[list[Vectors], Value], list[Vectors]]


@dataclasses.dataclass(frozen=True)
class Rows:
    """`whole` is the loop nest's program, with the totals as its last inputs and the terms as its
    last outputs. `row_results` are the positions of the results that are one value a row, and
    `fetched` those of the operands whose next row is not in the cache yet. The sums along a row
    are compensated after each `run` of so many blocks, or never if that is 0."""

    whole: Loop
    kinds: tuple[spec.Reduction, ...]
    row_results: frozenset[int]
    fetched: frozenset[int]
    run: int = 0

    def for_length(self, length: int) -> "Rows":
        """A plain sum is enough for one run."""
        stored = {x for j, x in enumerate(self.whole.stored) if j not in self.whole.summed}
        read = {x.dtype for x, per_row in self.operands.items() if not per_row}
        is_coarse = stored == {BF16} and read & set(FLOATS) == {BF16}
        run = row_totals.BFLOAT16_RUN if is_coarse else row_totals.RUN
        return dataclasses.replace(self, run=run if length > run * self.block else 0)

    @property
    def isa(self) -> InstructionSet:
        return self.whole.isa

    @property
    def totals(self) -> tuple[Var, ...]:
        return self.whole.code.inputs[-len(self.kinds) :]

    @property
    def operands(self) -> dict[Var, bool]:
        """Each with whether it is one value a row."""
        reads = (x for x in self.whole.inputs if x not in self.totals)
        return dict(zip(reads, self.whole.per_row, strict=True))

    @property
    def block(self) -> int:
        """A shorter row must have room for this many elements."""
        return _BLOCK_BYTES // max(x.dtype.itemsize for x in self.totals)

    @functools.cached_property
    def phases(self) -> list[Phase]:
        return row_phases.divide(self.whole.code, self.operands, self.totals, self.row_results)

    def generate(self) -> Module:
        module = Module()
        _Generator(self, module.function(ROUTINE, 4)).run()
        return module


@dataclasses.dataclass(frozen=True)
class _Array:
    """Rows in memory. One in `scratch` memory holds each block as the vectors have it."""

    address: Value
    stride: Value
    per_row: bool = False
    scratch: bool = False

    def from_row(self, row: Value) -> "_Array":
        return dataclasses.replace(self, address=self.address + row * self.stride)


class _Generator:
    def __init__(self, rows: Rows, function: Function) -> None:
        self.rows, self.function, self.length = rows, function, function.arguments[2]
        whole, first = rows.whole, function.arguments[0]
        flags = [*whole.per_row, *(j in rows.row_results for j in range(len(whole.stored)))]
        self._given = [
            _Array(cursor[Cursor.address], cursor[Cursor.row_stride], flag)
            for flag, cursor in zip(flags, loops.cursors(first, len(flags)), strict=True)
        ]
        dtypes = [*(x.dtype for x in rows.operands), *whole.stored]
        moved = [dtype for dtype, flag in zip(dtypes, flags, strict=True) if not flag]
        lanes = rows.block * rows.isa.vector_bytes // _BLOCK_BYTES
        self.block = Block(rows.block, lanes, 2 * moved.count(BF16) >= len(moved))
        self._last_start = (self.length - rows.block).at_least(0)
        self._pitch = (self.length + (rows.block - 1)) & -rows.block
        self.group = (self._pitch.like(_GROUP_POINTS) / self._pitch).at_least(1)
        self.stores = self._stores()

    def start_of(self, column: Value) -> Value:
        return column.at_most(self._last_start)

    def run(self) -> None:
        rows, function, count = self.rows, self.function, self.function.arguments[1]
        memory, sums, kept = self._allocate()
        totals = {
            x: _Array(function.allocate(_GROUP_POINTS // rows.block * 8), count.like(8), True)
            for x in rows.totals
        }
        with function.loop(0, count, self.group) as first:
            arrays = [x.from_row(first) for x in self._given]
            sources = dict(zip(rows.operands, arrays, strict=False)) | totals | kept
            results = enumerate(arrays[len(rows.operands) :])
            targets = [*(sums.get(j, x) for j, x in results), *totals.values()]
            for phase, share in zip(rows.phases, self._shares(), strict=True):
                with function.loop(0, self.group.at_most(count - first)) as row:
                    here = {x: array.from_row(row) for x, array in sources.items()}
                    _Row(self, phase, share, here, [x.from_row(row) for x in targets]).run()
        for j, array in sums.items():
            self._store_sums(j, array.address)
        function.call("free", memory)

    def _stores(self) -> Value:
        results = enumerate(self._given[len(self.rows.operands) :])
        written = (x for j, x in results if not x.per_row and j not in self.rows.whole.summed)
        ragged = self.length & self.block.size - 1
        offsets = functools.reduce(operator.or_, (x.address | x.stride for x in written), ragged)
        return loops.stores_at(offsets, self.function.arguments[3])

    def _allocate(self) -> tuple[Value, dict[int, _Array], dict[Var, _Array]]:
        """The memory to free, the sums down the columns, and the values kept for later phases."""
        whole, function, pitch = self.rows.whole, self.function, self._pitch
        widths = {j: pitch * whole.code.outputs[j].dtype.itemsize for j in sorted(whole.summed)}
        strides = {x: pitch * x.dtype.itemsize for phase in self.rows.phases for x in phase.kept}
        sizes = [*widths.values(), *(x * self.group for x in strides.values())]
        *offsets, end = itertools.accumulate(sizes, initial=pitch.like(0))
        if not sizes:
            return end, {}, {}
        memory = function.call("malloc", end + CACHE_LINE, result=I64)
        with function.when(memory.eq(0)):
            function.leave(1)
        addresses = (((memory + CACHE_LINE) & -CACHE_LINE) + offset for offset in offsets)
        sums = {j: _Array(next(addresses), end.like(0), scratch=True) for j in widths}
        for j, array in sums.items():
            function.call("memset", array.address, 0, widths[j])
        kept = {x: _Array(next(addresses), stride, scratch=True) for x, stride in strides.items()}
        return memory, sums, kept

    def _shares(self) -> Iterator[range]:
        """The parts of the next row that each phase fetches, in proportion to its work."""
        rows = self.rows
        looping = (x for x in rows.phases if not rows.row_results.issuperset(x.outputs))
        work = [len(x.hot.instructions) + 2 for x in looping] + [0] * bool(rows.row_results)
        ends = itertools.accumulate(work, initial=0)
        return itertools.starmap(range, itertools.pairwise(_SHARES * x // sum(work) for x in ends))

    def _store_sums(self, j: int, sums: Value) -> None:
        wide, dtype = self.rows.whole.code.outputs[j].dtype, self.rows.whole.stored[j]
        target = self._given[len(self.rows.operands) + j].address
        with self.function.loop(0, self.length, self.block.size) as column:
            vectors = (
                loops.load(sums, wide, self.block.lanes, column + i) for i in self.block.starts
            )
            rounded = [conversions.convert(x, wide, dtype) for x in vectors]
            (target + self.start_of(column) * dtype.itemsize).store(
                self.block.packed(rounded, dtype)
            )


class _Row:
    """One phase of one row. `targets` are where each output of the whole program goes."""

    def __init__(
        self,
        outer: _Generator,
        phase: Phase,
        share: range,
        sources: dict[Var, _Array],
        targets: Sequence[_Array],
    ) -> None:
        self._outer, self._phase, self._share = outer, phase, share
        self._sources, self._targets = sources, targets
        self._rows, self._function, self._block = outer.rows, outer.function, outer.block
        inputs = dict(zip(phase.code.inputs, map(sources.__getitem__, phase.inputs), strict=True))
        self._streamed = {x: array for x, array in inputs.items() if not array.per_row}
        self._scalars: Values = {
            x: loops.load(array.address, x.dtype, 1).shuffle([0] * self._block.lanes)
            for x, array in inputs.items()
            if array.per_row
        }
        done = (outer.length * share.start).bits / _SHARES
        self._ahead = [
            (sources[x].from_row(outer.group).address + done * x.dtype.itemsize, x.dtype.itemsize)
            for i, x in enumerate(self._rows.operands)
            if i in self._rows.fetched
        ]
        first = len(self._rows.whole.stored)
        self._totals = {
            j: row_totals.of(self._rows.kinds[j - first], self._rows.isa, self._rows.run > 0)
            for j in phase.outputs
            if j >= first
        }

    def run(self) -> None:
        if self._rows.row_results.issuperset(self._phase.outputs):
            self._row_results()
            return
        fixed, varying = loops.hoist(
            self._function, self._phase.hot, self._scalars, self._rows.isa, self._block.lanes
        )
        initial = [total.start(self._identities(j)) for j, total in self._totals.items()]
        step = functools.partial(self._step, fixed, varying)
        if any(isinstance(x, row_totals.CompensatedSum) for x in self._totals.values()):
            span = self._rows.run * self._block.size
            run = functools.partial(self._run, step, span)
            states = self._function.fold(self._outer.length, span, initial, run)
        else:
            states = self._function.fold(self._outer.length, self._block.size, initial, step)
        for (j, total), state in zip(self._totals.items(), states, strict=True):
            self._targets[j].address.store(total.finish(state))

    def _run(self, step: Step, span: int, states: list[Vectors], first: Value) -> list[Vectors]:
        totals, length = self._totals.values(), (self._outer.length - first).at_most(span)
        opened = [total.open(state) for total, state in zip(totals, states, strict=True)]
        runs = self._function.fold(
            length, self._block.size, opened, lambda run, i: step(run, first + i)
        )
        return [total.close(*pair) for total, *pair in zip(totals, states, runs, strict=True)]

    def _row_results(self) -> None:
        code, values = self._phase.code, dict(self._scalars)
        self._evaluate(code.instructions, [values])
        for j, y in zip(self._phase.outputs, code.outputs, strict=True):
            result = loops.read(self._function, values, y, self._block.lanes)
            self._targets[j].address.store(conversions.to_memory(result, y.dtype).lane(0))

    def _evaluate(self, insts: Sequence[Instruction], parts: Sequence[Values]) -> None:
        loops.evaluate(self._function, insts, parts, self._rows.isa, self._block.lanes)

    def _identities(self, j: int) -> Vectors:
        dtype, block = self._rows.whole.code.outputs[j].dtype, self._block
        identity = self._function.constant(self._totals[j].identity, dtype, block.lanes)
        return [identity for _ in block.starts]

    def _step(
        self, fixed: Values, varying: Sequence[Instruction], states: list[Vectors], column: Value
    ) -> list[Vectors]:
        phase, function, block = self._phase, self._function, self._block
        self._fetch(column)
        start = self._outer.start_of(column)
        parts = [dict(fixed) for _ in block.starts]
        for x, array in self._streamed.items():
            for values, vector in zip(parts, self._load(x, array, column, start), strict=True):
                values[x] = vector
        self._evaluate(varying, parts)
        results, is_cold = loops.hot_results(function, phase.hot, parts, block.lanes)
        if is_cold is not None:
            results = function.amend(is_cold, results, lambda: self._cold(column, start))
        outputs = dict(zip(phase.outputs, results, strict=False))
        for x, vectors in zip(phase.kept, results[len(outputs) :], strict=True):
            for i, vector in zip(block.starts, vectors, strict=True):
                self._sources[x].address.store(vector, column + i)
        self._store({j: x for j, x in outputs.items() if j not in self._totals}, column, start)
        if not self._totals:
            return []
        terms = {j: outputs[j] for j in self._totals}
        is_ragged = column > self._outer.length - block.size
        masked = functools.partial(self._masked, terms, column, start)
        fresh = function.amend(is_ragged, list(terms.values()), masked)
        triples = zip(self._totals.values(), states, fresh, strict=True)
        return [total.update(state, vectors) for total, state, vectors in triples]

    def _fetch(self, column: Value) -> None:
        for start, size in self._ahead:
            nbytes = len(self._share) * size  # for each `_SHARES` columns
            address = start + (column * nbytes).bits / _SHARES
            for offset in range(0, self._block.size * nbytes // _SHARES, CACHE_LINE):
                (address + offset).prefetch()

    def _load(self, x: Var, array: _Array, column: Value, start: Value) -> Vectors:
        block = dataclasses.replace(self._block, paired=False) if array.scratch else self._block
        index = column if array.scratch else start
        return block.load(array.address + index * x.dtype.itemsize, x.dtype)

    def _cold(self, column: Value, start: Value) -> list[Vectors]:
        """The block again, with the cold paths. It passes through the stack, a vector at a time."""
        code, function, block = self._phase.code, self._function, self._block
        spills = {x: function.allocate(block.size * x.dtype.itemsize) for x in self._streamed}
        results = [(y, function.allocate(block.size * y.dtype.itemsize)) for y in code.outputs]
        for x, array in self._streamed.items():
            for i, vector in zip(block.starts, self._load(x, array, column, start), strict=True):
                spills[x].store(conversions.to_memory(vector, x.dtype), i)
        with function.loop(0, block.size, block.lanes) as index:
            values = self._scalars | {
                x: loops.load(address, x.dtype, block.lanes, index) for x, address in spills.items()
            }
            self._evaluate(code.instructions, [values])
            for y, address in results:
                result = loops.read(function, values, y, block.lanes)
                address.store(conversions.to_memory(result, y.dtype), index)
        return [[loops.load(x, y.dtype, block.lanes, i) for i in block.starts] for y, x in results]

    def _store(self, outputs: dict[int, Vectors], column: Value, start: Value) -> None:
        blocks = []
        for j, vectors in outputs.items():
            address, dtype = self._targets[j].address, self._rows.whole.stored[j]
            if j not in self._rows.whole.summed:
                blocks.append(
                    (address + start * dtype.itemsize, self._block.packed(vectors, dtype))
                )
                continue
            for i, x in zip(self._block.starts, vectors, strict=True):
                address.store(address.load(x.dtype, x.lanes, column + i) + x, column + i)
        loops.store(blocks, self._outer.stores)

    def _masked(self, terms: dict[int, Vectors], column: Value, start: Value) -> list[Vectors]:
        """Without the elements that the block before had, or that lie past a short row's end."""
        block, found = self._block, []
        for j, vectors in terms.items():
            dtype = signed(vectors[0].dtype)
            low, high = (
                (x - start).cast(dtype).splat(block.lanes) for x in (column, self._outer.length)
            )
            numbers = block.split(self._function.lane_numbers(dtype, block.size))
            fresh = [(i >= low) & (i < high) for i in numbers]
            found.append(list(map(Value.select, fresh, vectors, self._identities(j))))
        return found
