"""Generates the compute routine of a loop nest that reduces its rows.

It takes what an ordinary loop takes, but a row may have any length. A few rows at a time go through
a series of ordinary loops, so only the first reads them from memory. For a softmax:

1. A loop writes `x` to scratch memory as float32, and each row of that is reduced to its maximum.
2. A loop writes `exp(x - maximum)` there, and each row is summed.
3. A loop divides those exponentials by the sum, and writes the result.
"""

import ctypes
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jax_elemwise.cpu import conversions, instructions
from jax_elemwise.cpu.builder import CACHE_LINE, I64, Function, Module, Value
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.loops import Cursor, Loop
from jax_elemwise.ir import basic_block, spec
from jax_elemwise.ir.basic_block import Operand, Var

# The partial totals of a row. It is the same for every instruction set, and so is their order.
_TOTAL_BYTES = 128
# The points of the rows that go through the loops together.
_GROUP_POINTS = 2048
# Terms that took more steps are kept for later loops.
_RECOMPUTED_STEPS = 4
_IDENTITIES = {"add": 0.0, "max": -np.inf, "min": np.inf}


@dataclasses.dataclass(frozen=True)
class _Phase:
    """A loop from the variables `inputs` to the program's outputs at the positions `outputs`."""

    loop: Loop
    inputs: tuple[Var, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Rows:
    """`whole` is the loop nest's program, with the totals as its last inputs and the terms as its
    last outputs. `row_results` are the positions of the results that are one value a row."""

    whole: Loop
    kinds: tuple[spec.Reduction, ...]
    row_results: frozenset[int]

    @property
    def isa(self) -> InstructionSet:
        return self.whole.isa

    @property
    def totals(self) -> tuple[Var, ...]:
        return self.whole.code.inputs[-len(self.kinds) :]

    @property
    def block(self) -> int:
        """A shorter row must have room for this many elements."""
        return max(phase.loop.block for phase in self.phases)

    @functools.cached_property
    def phases(self) -> list[_Phase]:
        code, first = self.whole.code, len(self.whole.stored)
        reads = [x for x in self.whole.inputs if x not in self.totals]
        per_row = dict(zip(reads, self.whole.per_row, strict=True)) | dict.fromkeys(
            self.totals, True
        )

        def phase(outputs: Sequence[int]) -> _Phase:
            part, inputs = basic_block.part(code, list(per_row), [code.outputs[j] for j in outputs])
            stored = tuple(self._stored(j) for j in outputs)
            flags = tuple(per_row[x] for x in inputs)
            loop = Loop(part, basic_block.hot_path(part), stored, frozenset(), self.isa, flags)
            return _Phase(loop, inputs, tuple(outputs))

        found, pending = [], dict(enumerate(self.totals, first))
        while pending:
            alone = {j: phase([j]) for j in pending}
            ready = [j for j, x in alone.items() if set(pending.values()).isdisjoint(x.inputs)]
            found.append(phase(ready))
            for j in ready:
                del pending[j]
                terms, hot = code.outputs[j], alone[j].loop
                costly = len(hot.hot.instructions) > _RECOMPUTED_STEPS and not all(hot.per_row)
                if isinstance(terms, Var) and costly:
                    per_row[terms] = False
        others = [j for j in range(first) if j not in self.row_results]
        return found + [phase(group) for group in (sorted(self.row_results), others) if group]

    def _stored(self, j: int) -> np.dtype:
        in_scratch = j >= len(self.whole.stored) or j in self.whole.summed
        return self.whole.code.outputs[j].dtype if in_scratch else self.whole.stored[j]

    def generate(self) -> Module:
        module = Module()
        routines = [x.loop.define(module, f"phase{i}") for i, x in enumerate(self.phases)]
        _Generator(self, module.function(ROUTINE, 4), routines).run()
        return module


@dataclasses.dataclass(frozen=True)
class _Array:
    """Rows in memory. `step` is the bytes from one column to the next."""

    address: Value
    stride: Value
    step: int

    def from_row(self, row: Value) -> "_Array":
        return dataclasses.replace(self, address=self.address + row * self.stride)


class _Generator:
    def __init__(self, rows: Rows, function: Function, routines: Sequence[Function]) -> None:
        self._rows, self._function, self._routines = rows, function, routines
        self._whole, self._length = rows.whole, function.arguments[2]

    def run(self) -> None:
        rows, whole, function = self._rows, self._whole, self._function
        first, count, length, _ = function.arguments
        reads = [x for x in whole.inputs if x not in rows.totals]
        steps = [
            x.dtype.itemsize * (not flag) for x, flag in zip(reads, whole.per_row, strict=True)
        ]
        given = [
            _Array(cursor[Cursor.address], cursor[Cursor.row_stride], step)
            for i, step in enumerate([*steps, *(dtype.itemsize for dtype in whole.stored)])
            for cursor in [first + i * ctypes.sizeof(Cursor)]
        ]
        # A row of scratch memory has room for a block, and for the padding of its reduction.
        pitch = (length.at_least(rows.block) + (2 * CACHE_LINE - 1)) & -CACHE_LINE
        group = (pitch.like(_GROUP_POINTS) / pitch).at_least(1)
        memory, scratch, sums = self._allocate(pitch, group)
        totals = {
            x: _Array(function.allocate(_GROUP_POINTS // CACHE_LINE * 8), function.constant(8), 0)
            for x in rows.totals
        }
        with function.loop(0, count, group) as row:
            arrays = [x.from_row(row) for x in given]
            sources: dict[Operand, _Array] = {**dict(zip(reads, arrays, strict=False)), **totals}
            self._group(sources, arrays[len(reads) :], scratch, sums, group.at_most(count - row))
        for j, address in sums.items():
            function.call(
                "memcpy", given[len(reads) + j].address, address, length * scratch[j].step
            )
        function.call("free", memory)

    def _allocate(
        self, pitch: Value, group: Value
    ) -> tuple[Value, dict[int, _Array], dict[int, Value]]:
        """The memory to free, the outputs that pass through it, and each column sum so far."""
        whole, function = self._whole, self._function
        passing = (
            *whole.summed,
            *self._rows.row_results,
            *range(len(whole.stored), len(whole.code.outputs)),
        )
        sizes = {j: whole.code.outputs[j].dtype.itemsize for j in sorted(passing)}
        row_bytes = pitch * sum(sizes[j] for j in whole.summed)
        nbytes = pitch * group * sum(sizes.values()) + row_bytes
        memory = address = function.call("aligned_alloc", CACHE_LINE, nbytes, result=I64)
        function.call("memset", memory, 0, row_bytes)
        scratch, sums = {}, {}
        for j in sorted(whole.summed):
            sums[j], address = address, address + pitch * sizes[j]
        for j, size in sizes.items():
            scratch[j], address = (
                _Array(address, pitch * size, size),
                address + pitch * group * size,
            )
        return memory, scratch, sums

    def _group(
        self,
        sources: dict[Operand, _Array],
        results: Sequence[_Array],
        scratch: dict[int, _Array],
        sums: dict[int, Value],
        count: Value,
    ) -> None:
        rows, outputs, function = self._rows, self._whole.code.outputs, self._function
        for phase, routine in zip(rows.phases, self._routines, strict=True):
            arrays = [sources[x] for x in phase.inputs]
            arrays += [scratch[j] if j in scratch else results[j] for j in phase.outputs]
            streams = function.arguments[3] if scratch.keys().isdisjoint(phase.outputs) else 0
            one_value = rows.row_results.issuperset(phase.outputs)
            length = function.constant(phase.loop.block) if one_value else self._length
            self._call(routine, phase.loop.block, arrays, count, length, streams)
            for j in (j for j in phase.outputs if j in scratch):
                dtype = conversions.memory_dtype(outputs[j].dtype)
                with function.loop(0, count) as row:
                    terms = scratch[j].from_row(row).address
                    if j in sums:
                        self._add_to(sums[j], terms, dtype)
                    elif one_value:
                        results[j].from_row(row).address.store(terms.load(dtype))
                    else:
                        k = j - len(results)
                        total = self._reduced(rows.kinds[k], terms, dtype)
                        sources[rows.totals[k]].from_row(row).address.store(total)
                sources.setdefault(outputs[j], scratch[j])

    def _call(
        self,
        routine: Function,
        block: int,
        arrays: Sequence[_Array],
        count: Value,
        length: Value,
        streams: Value | int,
    ) -> None:
        """The last block of a ragged row overlaps the one before it."""
        function = self._function
        first = function.allocate(len(arrays) * ctypes.sizeof(Cursor))

        def call(start: Value, length: Value | int, streams: Value | int) -> None:
            for i, x in enumerate(arrays):
                cursor = first + i * ctypes.sizeof(Cursor)
                cursor[Cursor.address], cursor[Cursor.row_stride] = (
                    x.address + start * x.step,
                    x.stride,
                )
            function.call(routine, first, count, length, streams)

        call(function.constant(0), length & -block, streams)
        with function.when((length & block - 1).ne(0)):
            call((length - block).at_least(0), block, 0)

    def _add_to(self, sums: Value, terms: Value, dtype: np.dtype) -> None:
        lanes = _TOTAL_BYTES // dtype.itemsize
        with self._function.loop(0, self._length, lanes) as i:
            sums.store(sums.load(dtype, lanes, i) + terms.load(dtype, lanes, i), i)

    def _reduced(self, kind: spec.Reduction, terms: Value, dtype: np.dtype) -> Value:
        lanes = _TOTAL_BYTES // dtype.itemsize
        combine = functools.partial(instructions.combine, kind, self._rows.isa)
        identity = self._function.constant(_IDENTITIES[kind], dtype, lanes)
        terms.store(identity, self._length)
        total = self._function.fold(
            self._length, lanes, identity, lambda x, i: combine(x, terms.load(dtype, lanes, i))
        )
        while (half := total.lanes // 2) > 0:
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total
