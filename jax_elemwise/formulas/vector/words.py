"""A float as its bits, and the small steps that the formulas share.

AVX2 has no 64-bit arithmetic shift or conversion, so nothing here uses one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.significands import as_float, bits_of
from jax_elemwise.ir.dtypes import signed
from jax_elemwise.ir.intrinsics import mad

Value = Array | float


def fraction_bits(x: Array) -> int:
    return 23 if x.dtype.itemsize == 4 else 52


def bias(x: Array) -> int:
    """The bias of the float type's exponent field."""
    return 127 if x.dtype.itemsize == 4 else 1023


def by_width(x: Array, single: Any, double: Any) -> Any:
    return single if x.dtype.itemsize == 4 else double


def word(value: float, like: Array) -> int:
    """The bits of a constant in the float type of `like`."""
    return int(np.asarray(value, like.dtype).view(signed(like.dtype)))


def shift_left(bits: Array, count: int) -> Array:
    return lax.shift_left(bits, bits.dtype.type(count))


def shift_right(bits: Array, count: int) -> Array:
    return lax.shift_right_logical(bits, bits.dtype.type(count))


def small_integer(bits: Array, offset: int) -> Array:
    """`bits - offset` as a float, for non-negative `bits` that fit in its fraction."""
    unit = 2.0 ** fraction_bits(bits)
    base = int(np.asarray(unit, f"f{bits.dtype.itemsize}").view(bits.dtype))
    return as_float(bits | base) - (unit + offset)


def select(condition: Array, a: Value, b: Value, like: Array | None = None) -> Array:
    """`where`, but faster to trace. `like` gives the dtype if both values are constants."""
    dtype = next(x.dtype for x in (a, b, like) if isinstance(x, Array))
    a, b = (x if isinstance(x, Array) else dtype.type(x) for x in (a, b))
    return lax.select(condition, a, b)


def at_most(x: Array, bound: float) -> Array:
    return lax.min(x, x.dtype.type(bound))


def at_least(x: Array, bound: float) -> Array:
    return lax.max(x, x.dtype.type(bound))


def odd_polynomial(x: Array, tail: Sequence[float]) -> Array:
    """`x + x³ tail(x²)`, for a tail that starts negative. The tiny term keeps the sign of -0."""
    square = x * x
    return mad(x, mad(square, horner(square, tail), 2.0**-100), x)


def not_positive_normal(x: Array) -> Array:
    """Whether x is negative, zero, subnormal, infinite or NaN, in one addition and comparison."""
    smallest, sign = 1 << fraction_bits(x), word(-0.0, x)
    # The sum wraps, which puts the positive normal numbers at the bottom of the signed range.
    return bits_of(x) + (-sign - smallest) >= word(np.inf, x) - smallest + sign
