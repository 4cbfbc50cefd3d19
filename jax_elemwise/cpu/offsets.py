"""Generates the routine that computes a kernel's run-time offsets, as of a dynamic slice.

It takes the addresses of the buffers, and adds to the addresses of the accesses. It runs before
any tile, so it reads an index before the kernel can overwrite that.
"""

import dataclasses
import functools
import operator

import numpy as np

from jax_elemwise.cpu import loops
from jax_elemwise.cpu.builder import I64, Function, Module, Value
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import spec
from jax_elemwise.ir.program import Program


@dataclasses.dataclass(frozen=True)
class Offsets:
    """`shifted` holds an access's number, its dynamic offsets, and its element size."""

    shifted: tuple[tuple[int, tuple[spec.DynamicOffset, ...], int], ...]
    isa: InstructionSet

    def generate(self) -> Module:
        module = Module()
        function = module.function(ROUTINE, 2)
        addresses = function.arguments[1]
        read, run = functools.partial(_read, function), functools.partial(_run, function, self.isa)
        for number, dynamic_offsets, itemsize in self.shifted:
            offsets = [dynamic.emit(read, run) for dynamic in dynamic_offsets]
            offset = functools.reduce(operator.add, offsets) * itemsize
            addresses.store(addresses.load(index=number) + offset, number)
        return module


def _read(function: Function, view: spec.View, offsets: list[Value], dtype: np.dtype) -> Value:
    index = functools.reduce(operator.add, offsets, function.constant(view.offset))
    if view.buffer is None:
        return index.cast(dtype).splat(1)
    return loops.load(function.arguments[0].load(index=view.buffer), dtype, 1, index)


def _run(function: Function, isa: InstructionSet, program: Program, inputs: list[Value]) -> Value:
    code = program.basic_block(DIALECT)
    values = loops.Values(zip(code.inputs, inputs, strict=True))
    loops.evaluate(function, code.instructions, [values], isa, 1)
    return loops.read(function, values, code.outputs[0], 1).lane(0).cast(I64)
