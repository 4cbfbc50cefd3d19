"""The logarithms, and the inverse hyperbolic functions.

Each writes its operand as 2^k (1 + f) with an exact f near zero.
"""

import math
from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.elementary import fits
from jax_elemwise.formulas.elementary.exponentials import ln2_parts
from jax_elemwise.formulas.elementary.words import (
    as_float,
    bias,
    fraction_bits,
    not_positive_normal,
    select,
    shift_right,
    small_integer,
    word,
)
from jax_elemwise.formulas.lifted_exponentials import EXACT_LN2, LN2
from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import digits
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.ir.intrinsics import mad, rare


def _exponent(x: Array, start: float) -> tuple[Array, Array]:
    """The k with x / 2^k in [start, 2 start): as a float, and shifted to the exponent field."""
    width = fraction_bits(x)
    moved = bits_of(x) - word(start, x)
    if x.dtype.itemsize == 4:
        k = lax.convert_element_type(moved >> width, x.dtype)
    else:
        k = small_integer(shift_right(moved + word(1, x), width), bias(x))
    return k, moved & -(1 << width)


def reduced(x: Array) -> tuple[Array, Array]:
    """k and f for a positive normal x, with 1 + f between the roots of 1/2 and 2."""
    k, field = _exponent(x, math.sqrt(0.5))
    return k, as_float(bits_of(x) - field) - 1


def _double_tail(f: Array, fit: fits.Polynomial, addend: Array | float) -> Array:
    """log(1 + f) - f + addend. With s = 2f / (2 + f), s - f is -f²/2 + s f²/4.

    So the rounding error of s reaches only terms of the third order.
    """
    half = f * 0.5
    s = f / (half + 1)
    z = s * s
    return mad(-half, f, mad(s, mad(z, horner(z, fit), half * half), addend))


def _natural(k: Array, f: Array, fit: dict[int, fits.Polynomial]) -> Array:
    if f.dtype.itemsize == 4:
        return mad(k, LN2, mad(f * f, horner(f, fit[4]), f))
    high, low = ln2_parts(f)
    return mad(k, high, f + _double_tail(f, fit[8], k * low))


def _at_ends(x: Array) -> Array:
    """The logarithm of what is not a positive normal number."""
    return select(x == 0, -np.inf, select(x < 0, np.nan, x))


def _completed(x: Array, usual: Array) -> Array:
    return rare(not_positive_normal(x), cold=_at_ends(x), hot=usual)


def log(x: Array) -> Array:
    return _completed(x, _natural(*reduced(x), fits.LOG))


def log2(x: Array) -> Array:
    k, f = reduced(x)
    single = x.dtype.itemsize == 4
    tail = f * f * horner(f, fits.LOG[4]) if single else _double_tail(f, fits.LOG[8], 0)
    high, low = split_constant(Fraction(1) / EXACT_LN2, digits(x))
    return _completed(x, k + mad(f, high, mad(tail, high, f * low)))


def approximate_log2(x: Array) -> Array:
    if x.dtype.itemsize == 8:
        return log2(x)
    k, f = reduced(x)
    return _completed(x, mad(f, horner(f, fits.LOG2_APPROXIMATE[4]), k))


def _log1p(x: Array, doublings: Array | None = None) -> Array:
    """log(2^doublings (1 + x)). With 1 + f in [3/4, 3/2), f = (x + 1) / 2^k - 1 is exact."""
    k, field = _exponent(x + 1, 0.75)
    # 4 / 2^k is normal even for the largest k.
    f = as_float(bits_of(x) - field) + mad(as_float(word(4, x) - field), 0.25, -1)
    return _completed(x + 1, _natural(k if doublings is None else k + doublings, f, fits.LOG1P))


def log1p(x: Array) -> Array:
    return copysign(_log1p(x), x)


def _log1p_or_doubled(excess: Array, x: Array) -> Array:
    """log1p(excess), but log(2x) for a huge x, whose square may have overflowed in `excess`."""
    huge = x > 2.0**60
    return _log1p(select(huge, x, excess), select(huge, 1, 0, like=x))


def asinh(x: Array) -> Array:
    a = abs(x)
    return copysign(_log1p_or_doubled(mad(a, a / (1 + lax.sqrt(mad(a, a, 1))), a), a), x)


def acosh(x: Array) -> Array:
    d = select(x < 1, np.nan, x - 1)
    return _log1p_or_doubled(d + lax.sqrt(mad(d, d, d + d)), x)


def atanh(x: Array) -> Array:
    """Half of log1p(2a / (1 - a)). Below 1/2 the divisor is rounded, so it gets a smaller part."""
    a = abs(x)
    ratio = (a + a) / (1 - a)
    return copysign(0.5 * _log1p(select(a < 0.5, mad(ratio, a, a + a), ratio)), x)
