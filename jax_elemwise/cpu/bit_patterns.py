"""Rewrites a program that does no arithmetic on its 16-bit floats to work on their bits.

A vector then holds twice as many elements, and none is converted. A comparison with a constant
becomes a test for ranges of bit patterns: in float16, `x > 0` holds from 0x0001 to 0x7C00.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.ir import program as programs
from jax_elemwise.ir.basic_block import BasicBlock, Constant, Instruction, Var, replay
from jax_elemwise.ir.dtypes import BF16, F16, F32, FLOATS
from jax_elemwise.ir.program import Program

_HALVES = (F16, BF16)
_BITS = np.dtype("i2")
_PATTERNS = 1 << 16
_SIGN = -(1 << 15)
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_EXTREMA = ("max", "min")
_ANY_OPERANDS = ("neg", "abs", "is_finite", "select_n", "bitcast_convert_type")


def rewritten(program: Program) -> Program | None:
    """The program with int16 in the place of its floats, if it can do without their values."""
    code = program.basic_block(DIALECT)
    insts = [x for x in code.instructions if not _casts_an_input(x, code)]
    used = (x for inst in insts for x in inst.operands)
    floats = {x.dtype for x in (*used, *code.outputs)} & FLOATS
    if insts and floats and floats.issubset(_HALVES) and all(map(_needs_no_value, insts)):
        return _traced(code)
    return None


def _casts_an_input(inst: Instruction, code: BasicBlock) -> bool:
    """Whether it makes a 16-bit float of another input, such as an eager call's Python number."""
    source = inst.operands[0]
    narrows = source.dtype not in _HALVES and inst.result.dtype in _HALVES
    return inst.name == "convert_element_type" and narrows and source in code.inputs


def _needs_no_value(inst: Instruction) -> bool:
    floats = {x.dtype for x in (*inst.operands, inst.result)} & FLOATS
    if not floats:
        return True
    variables = {x for x in inst.operands if isinstance(x, Var)}
    if not variables or not floats.issubset(_HALVES):
        return False
    if inst.name in (*_RELATIONS, *_EXTREMA):
        constants = (x.value for x in inst.operands if isinstance(x, Constant))
        return len(variables) == 1 and not any(map(np.isnan, constants))
    return inst.name in _ANY_OPERANDS


def _held(dtype: np.dtype) -> np.dtype:
    return _BITS if dtype in _HALVES else dtype


@functools.lru_cache(maxsize=256)
def _traced(code: BasicBlock) -> Program:
    def run(*scalars: Array) -> list[Any]:
        return replay(code, scalars, _on_bits, lambda x: x.value.view(_held(x.dtype)))

    with jax.enable_x64(True):
        scalars = [jax.core.ShapedArray((), _held(x.dtype)) for x in code.inputs]
        return programs.trace("bit_patterns", run, scalars)


def _on_bits(inst: Instruction, operands: Sequence[Any]) -> Any:
    name, x = inst.name, operands[0]
    if name == "bitcast_convert_type":
        return lax.bitcast_convert_type(x, _held(inst.result.dtype))
    if name == "select_n" or inst.operands[0].dtype not in _HALVES:
        y = inst.primitive.bind(*operands, **dict(inst.params))
        return lax.bitcast_convert_type(y, _BITS) if y.dtype in _HALVES else y
    if name in ("neg", "abs"):
        return x ^ np.int16(_SIGN) if name == "neg" else x & np.int16(~_SIGN)

    every = _values(inst.operands[0].dtype)
    if name == "is_finite":
        return _is_among(x, np.isfinite(every))
    a, b = inst.operands
    if name in _RELATIONS:
        sides = (every[v] if isinstance(y, Constant) else every for y, v in zip((a, b), operands))
        return _is_among(operands[isinstance(a, Constant)], _RELATIONS[name](*sides))
    bound, x = operands if isinstance(a, Constant) else operands[::-1]
    if a == b:
        return x
    # For a minimum, turn the order around. Of two zeros, the positive one is then the larger.
    every = every if name == "max" else -every
    beaten = every < every[bound] if np.signbit(every[bound]) else every <= every[bound]
    return lax.select(_is_among(x, beaten), bound, x)


@functools.cache
def _values(dtype: np.dtype) -> np.ndarray:
    """What each bit pattern stands for in a kernel, which flushes float32's subnormal numbers."""
    with np.errstate(invalid="ignore"):
        wide = np.arange(_PATTERNS, dtype="u2").view(dtype).astype(F32)
        return np.where(abs(wide) < 2.0**-126, np.copysign(0, wide), wide)


def _is_among(bits: Array, members: np.ndarray) -> Any:
    """`members[bits]`, as a test for each run of members. A run may wrap around."""
    positive, negative = np.split(members, 2)
    if (positive == negative).all():  # doubling drops the sign, which halves the runs
        bits, members = bits + bits, np.repeat(positive, 2)
    starts = np.flatnonzero(members & ~np.roll(members, 1))
    tests = []
    for start in starts:
        # The sum wraps, which puts the run at the bottom of the signed range.
        length = np.argmin(np.roll(members, -start))
        tests.append(bits + (_SIGN - start).astype(_BITS) < (_SIGN + length).astype(_BITS))
    return functools.reduce(operator.or_, tests) if tests else members[0]
