"""The logarithms, and the inverse hyperbolic functions.

Each writes its operand as 2^k (1 + f) with an exact f near zero.
"""

import math
from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import digits
from jax_elemwise.formulas.scaled_exponentials import EXACT_LN2, EXACT_LN10, LN2
from jax_elemwise.formulas.significands import as_float, bits_of, copysign
from jax_elemwise.formulas.vector import fits
from jax_elemwise.formulas.vector.exponentials import ln2_parts
from jax_elemwise.formulas.vector.words import (
    at_least,
    bias,
    fraction_bits,
    not_positive_normal,
    select,
    shift_right,
    small_integer,
    word,
)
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


def _natural(k: Array, f: Array, fit: fits.Polynomial, addend: Array | None = None) -> Array:
    """k ln(2) + log(1 + f), plus a tiny `addend`."""
    if f.dtype.itemsize == 4:
        tail = horner(f, fit)
        rest = mad(f * f, tail, f) if addend is None else f + mad(f * f, tail, addend)
        return mad(k, LN2, rest)
    high, low = ln2_parts(f)
    return mad(
        k, high, f + _double_tail(f, fit, k * low if addend is None else mad(k, low, addend))
    )


def _at_ends(x: Array) -> Array:
    """The logarithm of what is not a positive normal number."""
    return select(x == 0, -np.inf, select(x < 0, np.nan, x))


def _completed(x: Array, usual: Array) -> Array:
    return rare(not_positive_normal(x), cold=_at_ends(x), hot=usual)


def log(x: Array, size: int) -> Array:
    return _completed(x, _natural(*reduced(x), fits.LOG[size]))


def times_log(x: Array, size: int) -> Array:
    """x log(x). In float64 the logarithm is not rounded, unless x would flush its low part."""
    plain = x * log(x, size)
    if size < 8:
        return plain
    (k, f), (high, low) = reduced(x), ln2_parts(x)
    head = mad(k, high, f)
    rest = (mad(k, high, -head) + f) + _double_tail(f, fits.LOG[8], k * low)
    extreme = ~((x > 2.0**-900) & (x < 2.0**1000))
    return rare(extreme, cold=plain, hot=mad(x, head, x * rest))


def _in_base(x: Array, size: int, log_of_base: Fraction) -> Array:
    """The logarithm in another base, rounded about once, so a power of it gives an integer."""
    if size < 4:
        return log(x, size) * float(1 / log_of_base)
    k, f = reduced(x)
    tail = f * f * horner(f, fits.LOG[4]) if size == 4 else _double_tail(f, fits.LOG[8], 0)
    unit, unit_low = split_constant(1 / log_of_base, digits(x))
    step, step_low = ln2_parts(x, log_of_base)
    lead = f * unit
    head = mad(k, step, lead)
    low = mad(f, unit_low, mad(f, unit, -lead)) + (mad(k, step, -head) + lead)
    return _completed(x, head + mad(tail, unit, mad(k, step_low, low) if step_low else low))


def log2(x: Array, size: int) -> Array:
    return _in_base(x, size, EXACT_LN2)


def log10(x: Array, size: int) -> Array:
    return _in_base(x, size, EXACT_LN10)


def approximate_log2(x: Array) -> Array:
    if x.dtype.itemsize == 8:
        return log2(x, 8)
    k, f = reduced(x)
    return _completed(x, mad(f, horner(f, fits.LOG2_APPROXIMATE[4]), k))


def _log1p(x: Array, size: int, addend: Array | None = None, twice: Array | None = None) -> Array:
    """log(1 + x) + addend, plus ln(2) if `twice`.

    With 1 + f in [3/4, 3/2), f = (x + 1) / 2^k - 1 is exact.
    """
    k, field = _exponent(x + 1, 0.75)
    # 4 / 2^k is normal even for the largest k.
    f = as_float(bits_of(x) - field) + mad(as_float(word(4, x) - field), 0.25, -1)
    k = k if twice is None else k + select(twice, 1, 0, like=x)
    return _completed(x + 1, _natural(k, f, fits.LOG1P[size], addend))


def log1p(x: Array, size: int) -> Array:
    return copysign(_log1p(x, size), x)


def _log1p_of_root(x: Array, t: Array, residual: Array, root: Array) -> Array:
    """log1p(t), where 1 + t is nearly x + root and leaves `residual` in its quadratic equation.

    For a huge x, whose square may have overflowed, it is log(2x).
    """
    huge = x > 2.0**52
    addend = select(huge, 0, residual * -0.5 / mad(root, t, root))
    return _log1p(select(huge, x, t), x.dtype.itemsize, addend, huge)


def asinh(x: Array) -> Array:
    a = abs(x)
    root = lax.sqrt(mad(a, a, 1))
    t = mad(a, a / (1 + root), a)
    # t is between a and 2a, so both differences are exact.
    residual = mad(t, mad(a, -2, t), 2 * (t - a))
    return copysign(_log1p_of_root(a, t, residual, root), x)


def acosh(x: Array) -> Array:
    d = select(x < 1, np.nan, x - 1)
    root = lax.sqrt(mad(d, d, d + d))
    t = d + root
    gap = t - (d + d)
    residual = mad(t, (t - gap) - (d + d), mad(t, gap, -(d + d)))
    return _log1p_of_root(x, t, residual, at_least(root, 2.0**-60))


def atanh(x: Array) -> Array:
    """Half of log1p(2a / (1 - a)), with the quotient's rounding errors added back."""
    a = abs(x)
    below = 1 - a
    t = (a + a) / below
    residual = mad(-t, (1 - below) - a, mad(-t, below, a + a))
    log = _log1p(select(a > 1, np.nan, t), x.dtype.itemsize, residual / (1 + a))
    return copysign(0.5 * log, x)
