"""Integer and boolean primitives, as MLIR's instructions."""

import functools

import numpy as np
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as mlir_math

from jax_elemwise.ir import composites
from jax_elemwise.ir.composites import Basics, Rule, Unchecked
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.convert import operand_of, place_of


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


def _high_product(sign: str, x: Value, y: Value) -> Value:
    wide = [b.resize(b.integer_type(2 * x.type.width), v, signed=sign == "s") for v in (x, y)]
    return arith.trunci(x.type, arith.shrui(arith.muli(*wide), _like(wide[0], x.type.width)))


def _not(x: Value) -> Value:
    return arith.xori(x, _like(x, -1))


# As logic, which can be packed.
_BOOLEAN_COMPARISONS: dict[str, Rule] = {
    "ne": arith.xori,
    "eq": lambda x, y: arith.xori(_not(x), y),
    "lt": lambda x, y: arith.andi(_not(x), y),
    "le": lambda x, y: arith.ori(_not(x), y),
    "gt": lambda x, y: arith.andi(x, _not(y)),
    "ge": lambda x, y: arith.ori(x, _not(y)),
}


@functools.cache
def basics(dtype: np.dtype) -> Basics:
    sign = _sign(dtype)
    own = {
        **{name: functools.partial(b.compare, name) for name in ("eq", "ne")},
        **{name: functools.partial(b.compare, sign + name) for name in ("lt", "le", "gt", "ge")},
        "add": _add,
        "sub": arith.subi,
        "mul": arith.muli,
        "mulhi": functools.partial(_high_product, sign),
        "neg": lambda x: arith.subi(_like(x, 0), x),
        "abs": lambda x: arith.maxsi(x, arith.subi(_like(x, 0), x)) if sign == "s" else x,
        "max": getattr(arith, f"max{sign}i"),
        "min": getattr(arith, f"min{sign}i"),
        "and": arith.andi,
        "or": arith.ori,
        "xor": arith.xori,
        "not": _not,
        "clz": mlir_math.ctlz,
        "population_count": mlir_math.ctpop,
    }
    return Basics(own | _BOOLEAN_COMPARISONS if dtype.kind == "b" else own, _like, arith.select)


@functools.cache
def rules(dtype: np.dtype) -> dict[str, Rule]:
    unchecked = Unchecked(
        div=getattr(arith, f"div{_sign(dtype)}i"),
        rem=getattr(arith, f"rem{_sign(dtype)}i"),
        shift_left=arith.shli,
        shift_right_logical=arith.shrui,
        shift_right_arithmetic=arith.shrsi,
        unsigned_less=functools.partial(b.compare, "ult"),
        unsigned_min=lambda x, n: arith.minui(x, _like(x, n)),
    )
    return composites.integer_rules(basics(dtype), unchecked, dtype)


def _sign(dtype: np.dtype) -> str:
    """The letter by which MLIR's instructions tell signed from unsigned."""
    return "s" if dtype.kind == "i" else "u"
