"""Finds the roundings to bfloat16 that change nothing, or need not look out for NaN.

XLA computes bfloat16 in float32, so even a `floor` is rounded afterwards. Looking out for NaN is
half of the cost. Rounding adds to a float32's bits, so it harms only a NaN that has some set in its
lower half. The processor's own NaN has none, nor has one from a bfloat16, and arithmetic passes a
payload on.
"""

import dataclasses

import numpy as np

from jax_elemwise.cpu.instructions import EXACT, SHORT_NANS
from jax_elemwise.ir.basic_block import BasicBlock, Constant, Instruction, Operand, Var
from jax_elemwise.ir.composites import SELECTING
from jax_elemwise.ir.dtypes import BF16, BOOL, F32

_CASTS = {"convert_element_type", "recast"}
_TO_WHOLE = {"floor", "ceil", "round"}
_PASSING = {"add", "add_any", "sub", "mul", "mad", "div", "sqrt", "square", "integer_pow"}
_PASSING |= {"neg", "abs", "with_sign_of", "select_n", "rare", "barrier", *_TO_WHOLE, *SELECTING}


def marked(code: BasicBlock, reductions: int) -> BasicBlock:
    """Gives those roundings a parameter. The last inputs are the totals of the last outputs."""
    if not any(map(_rounds, code.instructions)):
        return code
    totals = {code.inputs[-i]: code.outputs[-i] for i in range(1, reductions + 1)}
    made: dict[Operand, Instruction] = {inst.result: inst for inst in code.instructions}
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
            return first in made and _clears_lower_half(made[first])
        if inst.name in SELECTING and sum(map(_may_be_nan, inst.operands)) > 1:
            return False  # it merges the bits of both
        return inst.name in _PASSING and all(map(is_short, inst.operands))

    # A total's terms may be listed after its first use.
    for _ in range(len(totals) + 1):
        short.update(
            x.result for x in code.instructions if x.result.dtype == F32 and gives_short(x)
        )

    def is_exact(x: Operand) -> bool:
        if x.dtype != F32 or x not in made:
            return x.dtype == BF16
        return made[x].name in _CASTS | _TO_WHOLE and is_exact(made[x].operands[0])

    def mark(inst: Instruction) -> Instruction:
        if _rounds(inst) and inst.operands[0] in short:
            parameter = EXACT if is_exact(inst.operands[0]) else SHORT_NANS
            return dataclasses.replace(inst, params=(*inst.params, parameter))
        return inst

    return dataclasses.replace(code, instructions=tuple(map(mark, code.instructions)))


def _rounds(inst: Instruction) -> bool:
    return inst.name in _CASTS and inst.result.dtype == BF16


def _may_be_nan(x: Operand) -> bool:
    return isinstance(x, Var) or bool(np.isnan(x.value))


def _clears_lower_half(inst: Instruction) -> bool:
    count = inst.operands[-1]
    return inst.name == "shift_left" and isinstance(count, Constant) and int(count.value) >= 16
