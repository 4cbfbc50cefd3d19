"""Each instruction of a scalar program as vector instructions, with XLA's meaning.

Only correctly rounded operations are used, so every instruction set gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_elemwise.cpu import conversions
from jax_elemwise.cpu.builder import I32, Value, signed
from jax_elemwise.cpu.conversions import narrowed, widened
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.basic_block import Instruction, by_squaring
from jax_elemwise.ir.dtypes import BF16, BOOL, F32, F64, FLOATS, has_exact_reciprocal

Rule = Callable[..., Value]
# The parameter of a rounding to bfloat16 whose operand has no NaN with bits in its lower half.
SHORT_NANS = ("short_nans", True)


def covers(inst: Instruction) -> bool:
    return inst.name in _ANY_DTYPE or inst.name in _rules(inst.operands[0].dtype)


def emit(inst: Instruction, operands: Sequence[Value], isa: InstructionSet) -> Value:
    name, dtype = inst.name, inst.operands[0].dtype
    if inst.result.dtype == BF16 and SHORT_NANS in inst.params:
        return conversions.rounded_bfloat16(*operands)
    if name in _ANY_DTYPE:
        return _ANY_DTYPE[name](inst, *operands)
    rule = functools.partial(_rules(dtype)[name], *inst.static_arguments)
    if dtype not in FLOATS:
        return rule(*operands)
    if name in _EXTREMA:
        rule = functools.partial(rule, isa)
    if operands[0].dtype.kind == "u" and name in _ON_BITS:
        return _ON_BITS[name](*operands)
    # float32 has over twice the digits of a narrower float, so that rounding a sum or a product a
    # second time gives the correctly rounded result.
    result = rule(*(widened(x, dtype) for x in operands))
    if inst.result.dtype != dtype:
        return result
    if dtype == BF16 and name in _ONE_INSTRUCTION:
        return conversions.rounded_bfloat16(result)
    return narrowed(result, dtype, exact=name in _EXACT)


def _rules(dtype: np.dtype) -> dict[str, Rule]:
    return _FLOAT if dtype in FLOATS else _BOOLEAN if dtype == BOOL else _INTEGER


def _sign_bit(x: Value) -> int:
    return 1 << (8 * x.dtype.itemsize - 1)


def _convert(inst: Instruction, x: Value) -> Value:
    return conversions.convert(x, inst.operands[0].dtype, inst.result.dtype)


def _recast(inst: Instruction, x: Value) -> Value:
    """A formula's NaN is quiet or is its operand, which spares `convert`'s care for the rest."""
    if (inst.operands[0].dtype, inst.result.dtype) == (F32, BF16):
        return narrowed(x, BF16)
    return _convert(inst, x)


def _bitcast(inst: Instruction, x: Value) -> Value:
    stored = conversions.to_memory(x, inst.operands[0].dtype)
    return conversions.from_memory(stored, inst.result.dtype)


def _select(inst: Instruction, which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return which.select(cases[-1], cases[0])
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = (which >= i).select(case, result)
    return result


_ANY_DTYPE: dict[str, Rule] = {
    "convert_element_type": _convert,
    "recast": _recast,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "rare": lambda _, condition, cold, hot: condition.select(cold, hot),
    "barrier": lambda _, x: x,
}


def _extreme(largest: bool, isa: InstructionSet, x: Value, y: Value) -> Value:
    """Keeps NaN, and orders the zeros."""
    if isa.ieee_extrema:
        return x.intrinsic("maximum" if largest else "minimum", y)
    bounded = Value.at_least if largest else Value.at_most
    if x.number is not None:
        x, y = y, x
    if y.number is not None and not math.isnan(y.number):
        if y.number == 0 and largest != np.signbit(y.number):  # this zero beats the other
            return (x <= y if largest else x >= y).select(y, x)
        return bounded(x, y)
    # These differ only for zeros and NaN, where each gives another operand.
    a, b = bounded(x, y).bits, bounded(y, x).bits
    return ((a | b) ^ ((a ^ b) & _sign_bit(x)) if largest else a | b).view(x.dtype)


def _divide(x: Value, y: Value) -> Value:
    return x * (1 / y.number) if has_exact_reciprocal(y.number) else x / y


def _power(exponent: int, x: Value) -> Value:
    return by_squaring(x, exponent, x.like(1))


def _round(method: lax.RoundingMethod, x: Value) -> Value:
    return x.intrinsic("roundeven" if method == lax.RoundingMethod.TO_NEAREST_EVEN else "round")


def _from_libm(name: str, *operands: Value) -> Value:
    first = operands[0]
    result = first.like(0.0)
    for i in range(first.lanes):
        scalars = (x.lane(i).cast(F64) for x in operands)
        value = first.function.call(name, *scalars, result=F64).cast(first.dtype)
        result = result.with_lane(i, value)
    return result


_COMMON: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Value.eq,
    "ne": Value.ne,
    "add_any": operator.add,
    "square": lambda x: x * x,
    "integer_pow": _power,
}
_EXTREMA: dict[str, Rule] = {
    "max": functools.partial(_extreme, True),
    "min": functools.partial(_extreme, False),
    "clamp": lambda isa, low, x, high: _extreme(False, isa, _extreme(True, isa, x, low), high),
}
_FLOAT: dict[str, Rule] = {
    **_COMMON,
    **_EXTREMA,
    **{x.name: functools.partial(_from_libm, name) for name, x in intrinsics.LIBM.items()},
    "div": _divide,
    "sign": lambda x: (abs(x) > 0.0).select(x.like(1.0).intrinsic("copysign", x), x),
    "one_minus_square": lambda x: (x + 1.0) * (x.like(1.0) - x),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": _round,
    "is_finite": lambda x: abs(x) < np.inf,
    "mad": lambda a, b, c: a.intrinsic("fma", b, c),
    "with_sign_of": lambda source, x: x.intrinsic("copysign", source),
    "truncate": lambda x: x.intrinsic("trunc"),
    # Formulas also apply it to lanes whose result they then discard.
    "truncate_to_integer": lambda x: x.derive(f"freeze {x.cast(signed(x.dtype))}", signed(x.dtype)),
}
_ON_BITS: dict[str, Rule] = {
    "neg": lambda x: x ^ _sign_bit(x),
    "abs": lambda x: x & (_sign_bit(x) - 1),
}
_EXACT = {*_EXTREMA, *_ON_BITS, "sign", "floor", "ceil", "round", "truncate", "with_sign_of"}
# Their NaN is an operand's or the processor's default, so a bfloat16's lower half stays zero.
_ONE_INSTRUCTION = {"add", "add_any", "sub", "mul", "div", "square", "sqrt"}


def _quotient(x: Value, y: Value) -> Value:
    """`x / 0` is all ones, and the most negative number over -1 wraps."""
    if y.number is not None and y.number > 0:
        return x / y
    undefined = y.eq(0) | (x.eq(_sign_bit(x)) & y.eq(-1)) if x.dtype.kind == "i" else y.eq(0)
    divisor = undefined.select(1, y)
    if x.dtype.itemsize == 8:
        result = x / divisor
    else:  # No processor divides vectors of integers. Floats with more digits truncate alike.
        wide, whole = (F64, x.dtype) if x.dtype.itemsize == 4 else (F32, I32)
        result = (x.cast(wide) / divisor.cast(wide)).cast(whole).cast(x.dtype)
    return y.eq(0).select(-1, result)


def _shift_in_zeros(shift: Any, x: Value, count: Value) -> Value:
    return (count.bits < 8 * x.dtype.itemsize).select(shift(x.bits, count), 0).view(x.dtype)


def _shift_in_signs(x: Value, count: Value) -> Value:
    return (x.view(signed(x.dtype)) >> count.bits.at_most(8 * x.dtype.itemsize - 1)).view(x.dtype)


def _high_product(x: Value, y: Value) -> Value:
    width = 8 * x.dtype.itemsize
    double = f"<{x.lanes} x i{2 * width}>"  # NumPy has no name for 128 bits
    extend = "sext" if x.dtype.kind == "i" else "zext"
    a, b = (x.derive(f"{extend} {v} to {double}").name for v in (x, y))
    product = x.derive(f"mul {double} {a}, {b}").name
    upper = x.derive(f"lshr {double} {product}, splat (i{2 * width} {width})").name
    return x.derive(f"trunc {double} {upper} to {x.type}")


_INTEGER: dict[str, Rule] = {
    **_COMMON,
    "div": _quotient,
    "rem": lambda x, y: x - _quotient(x, y) * y,
    "sign": lambda x: (x.at_least(-1) if x.dtype.kind == "i" else x).at_most(1),
    "max": Value.at_least,
    "min": Value.at_most,
    "clamp": lambda low, x, high: x.at_least(low).at_most(high),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": functools.partial(_shift_in_zeros, operator.lshift),
    "shift_right_logical": functools.partial(_shift_in_zeros, operator.rshift),
    "shift_right_arithmetic": _shift_in_signs,
    "clz": lambda x: x.intrinsic("ctlz", x.function.false),
    "population_count": lambda x: x.intrinsic("ctpop"),
    "mulhi": _high_product,
    "high_product": _high_product,
}
_BOOLEAN: dict[str, Rule] = {
    **_INTEGER,
    **dict.fromkeys(("add", "add_any", "max"), operator.or_),
    **dict.fromkeys(("mul", "min"), operator.and_),
}
