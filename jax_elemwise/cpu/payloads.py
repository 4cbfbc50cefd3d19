"""Finds the roundings to bfloat16 that need not look out for NaN, which is half of their cost.

Rounding adds to a float32's bits, so it harms only a NaN that has some set in its lower half. The
processor's own NaN has none, nor has one from a bfloat16, and arithmetic passes a payload on.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax_elemwise.cpu.instructions import SHORT_NANS
from jax_elemwise.ir.basic_block import BasicBlock, Constant, Instruction, Operand, Var
from jax_elemwise.ir.dtypes import BF16, BOOL, F32

_CASTS = {"convert_element_type", "recast"}
_PASSING = {"add", "add_any", "sub", "mul", "mad", "div", "sqrt", "square", "integer_pow"}
_PASSING |= {"neg", "abs", "with_sign_of", "select_n", "rare", "barrier"}


def marked(code: BasicBlock, totals: Mapping[Var, Operand]) -> BasicBlock:
    """Gives those roundings a parameter. `totals` are inputs, each with the terms it reduces."""
    made = {inst.result: inst for inst in code.instructions}
    short: set[Operand] = set()

    def is_short(x: Operand) -> bool:
        if isinstance(x, Constant):
            return not np.isnan(x.value) or x.data[:2] == bytes(2)
        return x in short or x.dtype in (BF16, BOOL) or (x in totals and is_short(totals[x]))

    def gives_short(inst: Instruction) -> bool:
        first = inst.operands[0]
        if inst.name in _CASTS:
            return first.dtype.kind in "iu" or is_short(first)
        if inst.name == "bitcast_convert_type":  # as an exponential builds a power of two
            return isinstance(first, Var) and first in made and _clears_lower_half(made[first])
        if inst.name in ("max", "min") and not any(isinstance(x, Constant) for x in inst.operands):
            return False  # it merges the bits of both
        return inst.name in (*_PASSING, "max", "min") and all(map(is_short, inst.operands))

    # A total's terms may be listed after its first use.
    for _ in range(len(totals) + 1):
        short.update(
            x.result for x in code.instructions if x.result.dtype == F32 and gives_short(x)
        )

    def mark(inst: Instruction) -> Instruction:
        if inst.name in _CASTS and inst.result.dtype == BF16 and inst.operands[0] in short:
            return dataclasses.replace(inst, params=(*inst.params, SHORT_NANS))
        return inst

    return dataclasses.replace(code, instructions=tuple(map(mark, code.instructions)))


def _clears_lower_half(inst: Instruction) -> bool:
    count = inst.operands[-1]
    return inst.name == "shift_left" and isinstance(count, Constant) and int(count.value) >= 16
