"""Each instruction of a scalar program as vector instructions, with XLA's meaning.

Only correctly rounded operations are used, so every instruction set gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax

from jax_elemwise.cpu import conversions
from jax_elemwise.cpu.builder import I32, U8, Value, joined
from jax_elemwise.cpu.conversions import narrowed, widened
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import composites, intrinsics
from jax_elemwise.ir.basic_block import Instruction
from jax_elemwise.ir.composites import SELECTING, Basics, Rule, Unchecked
from jax_elemwise.ir.dtypes import BF16, BOOL, F32, F64, FLOATS, has_exact_reciprocal, signed

# The parameter of a rounding to bfloat16 whose operand has no NaN with bits in its lower half.
SHORT_NANS = ("short_nans", True)
# That of one whose operand is a bfloat16's value already.
EXACT = ("exact", True)


def covers(inst: Instruction) -> bool:
    return inst.name in (*_ANY_DTYPE, "one_of_eight") or inst.name in _rules(inst.operands[0].dtype)


def emit(inst: Instruction, operands: Sequence[Value], isa: InstructionSet) -> Value:
    name, dtype = inst.name, inst.operands[0].dtype
    if EXACT in inst.params:
        return operands[0]
    if SHORT_NANS in inst.params:
        return conversions.rounded_bfloat16(*operands)
    if name == "one_of_eight":
        return _one_of_eight(operands[0], [x.number for x in operands[1:]], isa)
    if name in _ANY_DTYPE:
        return _ANY_DTYPE[name](inst, *operands)
    rule = functools.partial(_rules(dtype, isa.ieee_extrema)[name], *inst.static_arguments)
    if dtype not in FLOATS:
        return rule(*operands)
    if operands[0].dtype.kind == "u" and name in _ON_BITS:
        return _ON_BITS[name](*operands)
    result = rule(*(widened(x, dtype) for x in operands))
    if inst.result.dtype != dtype:
        return result
    if dtype == BF16 and name in _ONE_INSTRUCTION:
        return conversions.rounded_bfloat16(result)
    return narrowed(result, dtype, exact=name in _EXACT)


@functools.cache
def _rules(dtype: np.dtype, ieee_extrema: bool = False) -> dict[str, Rule]:
    if dtype not in FLOATS:
        return composites.integer_rules(_INTEGER, _UNCHECKED, dtype)
    largest, smallest = (functools.partial(_extreme, x, ieee_extrema) for x in (True, False))
    own = Basics({**_FLOAT, "max": largest, "min": smallest}, Value.like, Value.select)
    return composites.float_rules(own, lambda x, source: x.intrinsic("copysign", source))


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
    return composites.select_by_index(_INTEGER, which, cases)


def _one_of_eight(index: Value, entries: Sequence[int], isa: InstructionSet) -> Value:
    """Shuffles a register that holds the entries, or on NEON the bytes of two."""
    function, (intrinsic, lanes) = index.function, isa.word_shuffle
    table = function.vector(I32, [entries[i % 8] for i in range(max(lanes, 8))])

    def shuffled(part: Value) -> Value:
        if isa.architecture == "x86_64":
            return function.call(intrinsic, table, part, result=I32, lanes=lanes)
        halves = (table.shuffle(range(i, i + 4)).view(U8) for i in (0, 4))
        places = ((part & 7) * 0x04040404 + 0x03020100).view(U8)
        return function.call(intrinsic, *halves, places, result=U8, lanes=16).view(I32)

    starts = range(0, index.lanes, lanes)
    parts = (index.shuffle([(start + i) % index.lanes for i in range(lanes)]) for start in starts)
    return joined(list(map(shuffled, parts))).shuffle(range(index.lanes))


_ANY_DTYPE: dict[str, Rule] = {
    "convert_element_type": _convert,
    "recast": _recast,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "rare": lambda _, condition, cold, hot: condition.select(cold, hot),
    "barrier": lambda _, x: x,
}


def _extreme(largest: bool, ieee_extrema: bool, x: Value, y: Value) -> Value:
    """Keeps NaN, and orders the zeros."""
    if ieee_extrema:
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
}
_FLOAT: dict[str, Rule] = {
    **_COMMON,
    **{x.name: functools.partial(_from_libm, name) for name, x in intrinsics.LIBM.items()},
    "div": _divide,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": _round,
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
_EXACT = {*SELECTING, *_ON_BITS, "sign", "floor", "ceil", "round", "truncate", "with_sign_of"}
# Their NaN is an operand's or the processor's default, so a bfloat16's lower half stays zero.
_ONE_INSTRUCTION = {"add", "add_any", "sub", "mul", "div", "square", "sqrt"}


def _quotient(x: Value, y: Value) -> Value:
    if y.number is not None or x.dtype.itemsize == 8:
        return x / y
    # No processor divides vectors of integers. Floats with more digits truncate alike.
    wide, whole = (F64, x.dtype) if x.dtype.itemsize == 4 else (F32, I32)
    return (x.cast(wide) / y.cast(wide)).cast(whole).cast(x.dtype)


def _high_product(x: Value, y: Value) -> Value:
    width = 8 * x.dtype.itemsize
    double = f"<{x.lanes} x i{2 * width}>"  # NumPy has no name for 128 bits
    extend = "sext" if x.dtype.kind == "i" else "zext"
    a, b = (x.derive(f"{extend} {v} to {double}").name for v in (x, y))
    product = x.derive(f"mul {double} {a}, {b}").name
    upper = x.derive(f"lshr {double} {product}, splat (i{2 * width} {width})").name
    return x.derive(f"trunc {double} {upper} to {x.type}")


_INTEGER = Basics(
    {
        **_COMMON,
        "max": Value.at_least,
        "min": Value.at_most,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "not": operator.invert,
        "clz": lambda x: x.intrinsic("ctlz", x.function.false),
        "population_count": lambda x: x.intrinsic("ctpop"),
        "mulhi": _high_product,
        "high_product": _high_product,
    },
    Value.like,
    Value.select,
    operator.attrgetter("number"),
)
_UNCHECKED = Unchecked(
    div=_quotient,
    rem=lambda x, y: x - _quotient(x, y) * y,
    shift_left=operator.lshift,
    shift_right_logical=lambda x, count: (x.bits >> count).view(x.dtype),
    shift_right_arithmetic=lambda x, count: (x.view(signed(x.dtype)) >> count).view(x.dtype),
    unsigned_less=lambda x, n: x.bits < n,
    unsigned_min=lambda x, n: x.bits.at_most(n),
)
