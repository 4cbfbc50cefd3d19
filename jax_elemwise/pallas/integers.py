"""Integer and boolean primitives, defined as in XLA where LLVM leaves them undefined."""

import functools
from collections.abc import Callable
from typing import Any

from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as mlir_math

from jax_elemwise.ir.basic_block import by_squaring
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.convert import operand_of, place_of

Rule = Callable[..., Value]


def _like(x: Value, n: int) -> Value:
    return b.integer(x.type, n)


def _add(x: Value, y: Value) -> Value:
    """A dot product takes a byte out of its loaded word, widens it and adds it in one step."""
    for extension, sign in (("arith.extsi", "s"), ("arith.extui", "u")):
        byte = operand_of(x, extension) if x.type.width == 32 else None
        if byte is not None and byte.type.width == 8 and (place := place_of(byte)):
            weights = _like(x, 1 << 8 * place.lane)
            return b.ptx(f"dp4a.{sign}32.u32", x.type, place.word(), weights, y)
    return arith.addi(x, y)


def _divide(sign: str, remainder: bool, x: Value, y: Value) -> Value:
    """`x / 0` is all ones and `x % 0` is `x`; the most negative number over -1 wraps."""
    by_zero = b.compare("eq", y, 0)
    undefined = by_zero
    if sign == "s":
        most_negative = b.compare("eq", x, 1 << (x.type.width - 1))
        undefined = arith.ori(by_zero, arith.andi(most_negative, b.compare("eq", y, -1)))
    operation = getattr(arith, f"{'rem' if remainder else 'div'}{sign}i")
    result = operation(x, arith.select(undefined, _like(y, 1), y))
    return arith.select(by_zero, x if remainder else _like(x, -1), result)


def _shift_in_zeros(shift: Rule, x: Value, count: Value) -> Value:
    return arith.select(b.compare("ult", count, x.type.width), shift(x, count), _like(x, 0))


def _high_product(sign: str, x: Value, y: Value) -> Value:
    wide = [b.resize(b.integer_type(2 * x.type.width), v, signed=sign == "s") for v in (x, y)]
    return arith.trunci(x.type, arith.shrui(arith.muli(*wide), _like(wide[0], x.type.width)))


def _rules(sign: str) -> dict[str, Rule]:
    larger: Any = getattr(arith, f"max{sign}i")
    smaller: Any = getattr(arith, f"min{sign}i")
    lowest_sign = -1 if sign == "s" else 0
    return {
        **{name: functools.partial(b.compare, name) for name in ("eq", "ne")},
        **{name: functools.partial(b.compare, sign + name) for name in ("lt", "le", "gt", "ge")},
        "add": _add,
        "add_any": arith.addi,
        "sub": arith.subi,
        "mul": arith.muli,
        "mulhi": functools.partial(_high_product, sign),
        "div": functools.partial(_divide, sign, False),
        "rem": functools.partial(_divide, sign, True),
        "neg": lambda x: arith.subi(_like(x, 0), x),
        "abs": lambda x: larger(x, arith.subi(_like(x, 0), x)) if sign == "s" else x,
        "sign": lambda x: smaller(larger(x, _like(x, lowest_sign)), _like(x, 1)),
        "max": larger,
        "min": smaller,
        "clamp": lambda low, x, high: smaller(larger(low, x), high),
        "square": lambda x: arith.muli(x, x),
        "integer_pow": lambda exponent, x: by_squaring(x, exponent, _like(x, 1), arith.muli),
        "and": arith.andi,
        "or": arith.ori,
        "xor": arith.xori,
        "not": lambda x: arith.xori(x, _like(x, -1)),
        "shift_left": functools.partial(_shift_in_zeros, arith.shli),
        "shift_right_logical": functools.partial(_shift_in_zeros, arith.shrui),
        "shift_right_arithmetic": lambda x, count: arith.shrsi(
            x, arith.minui(count, _like(x, x.type.width - 1))
        ),
        "clz": mlir_math.ctlz,
        "population_count": mlir_math.ctpop,
    }


def _boolean_rules() -> dict[str, Rule]:
    """All as logic, which can be packed. A sum is an `or`."""
    rules = _rules("u")
    opposite = rules["not"]
    return {
        **rules,
        **dict.fromkeys(("add", "add_any", "max"), arith.ori),
        **dict.fromkeys(("mul", "min"), arith.andi),
        "ne": arith.xori,
        "eq": lambda x, y: arith.xori(opposite(x), y),
        "lt": lambda x, y: arith.andi(opposite(x), y),
        "le": lambda x, y: arith.ori(opposite(x), y),
        "gt": lambda x, y: arith.andi(x, opposite(y)),
        "ge": lambda x, y: arith.ori(x, opposite(y)),
    }


# For signed integers, unsigned ones and booleans.
RULES = {"s": _rules("s"), "u": _rules("u"), "b": _boolean_rules()}
