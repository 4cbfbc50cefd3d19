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
    """`shifted` holds an access's number, its dynamic offsets, and its element size."""

    shifted: tuple[tuple[int, tuple[spec.DynamicOffset, ...], int], ...]
    isa: InstructionSet

    def generate(self) -> Module:
        module = Module()
        function = module.function(ROUTINE, 2)
        addresses = function.arguments[1]
        for number, dynamic_offsets, itemsize in self.shifted:
            offset = self._total(function, dynamic_offsets) * itemsize
            addresses.store(addresses.load(index=number) + offset, number)
        return module

    def _total(self, function: Function, dynamic_offsets: Sequence[spec.DynamicOffset]) -> Value:
        offsets = (self._offset(function, dynamic) for dynamic in dynamic_offsets)
        return functools.reduce(operator.add, offsets, function.constant(0))

    def _offset(self, function: Function, dynamic: spec.DynamicOffset) -> Value:
        code, values = dynamic.program.basic_block(DIALECT), loops.Values()
        for var, view in zip(code.inputs, dynamic.reads, strict=True):
            index = self._total(function, view.dynamic_offsets) + view.offset
            if view.buffer is None:
                values[var] = index.cast(var.dtype).splat(1)
            else:
                buffer = function.arguments[0].load(index=view.buffer)
                values[var] = loops.load(buffer, var.dtype, 1, index)
        loops.evaluate(function, code.instructions, [values], self.isa, 1)
        start = loops.read(function, values, code.outputs[0], 1).lane(0).at_least(0)
        return start.cast(U64).at_most(dynamic.limit).view(I64) * dynamic.stride
