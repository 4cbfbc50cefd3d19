"""Generates the routine that computes a kernel's run-time offsets, as of a dynamic slice.

It takes the addresses of the buffers, and adds to the addresses of the accesses. It runs before
any tile, so it reads an index before the kernel can overwrite that.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

from jax_elemwise.cpu import loops
from jax_elemwise.cpu.builder import I64, U64, Function, Module, Value
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import spec


@dataclasses.dataclass(frozen=True)
class Offsets:
    """`shifted` holds an access's number, its shifts, and the bytes of one of its elements."""

    shifted: tuple[tuple[int, tuple[spec.Shift, ...], int], ...]
    isa: InstructionSet

    def generate(self) -> Module:
        module = Module()
        function = module.function(ROUTINE, 2)
        addresses = function.arguments[1]
        for number, shifts, itemsize in self.shifted:
            offset = self._total(function, shifts) * itemsize
            addresses.store(addresses.load(index=number) + offset, number)
        return module

    def _total(self, function: Function, shifts: Sequence[spec.Shift]) -> Value:
        offsets = (self._offset(function, shift) for shift in shifts)
        return functools.reduce(operator.add, offsets, function.constant(0))

    def _offset(self, function: Function, shift: spec.Shift) -> Value:
        code, values = shift.program.listing(DIALECT), loops.Values()
        for slot, view in zip(code.inputs, shift.reads, strict=True):
            index = self._total(function, view.shifts) + view.offset
            if view.buffer is None:
                values[slot] = index.cast(slot.dtype).splat(1)
            else:
                buffer = function.arguments[0].load(index=view.buffer)
                values[slot] = loops.load(buffer, slot.dtype, 1, index)
        loops.evaluate(function, code.steps, [values], self.isa, 1)
        start = loops.read(function, values, code.outputs[0], 1).lane(0).at_least(0)
        return start.cast(U64).at_most(shift.limit).view(I64) * shift.stride
