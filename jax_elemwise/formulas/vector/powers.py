"""Powers, cube roots and remainders."""

from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import digits, rounder
from jax_elemwise.formulas.scaled_exponentials import EXACT_LN2, LN2, nearest_power
from jax_elemwise.formulas.significands import as_float, bits_of, copysign, flipped, sign_bit
from jax_elemwise.formulas.vector import fits
from jax_elemwise.formulas.vector.exponentials import (
    exp_parts,
    expm1_of_rest,
    ln2_parts,
)
from jax_elemwise.formulas.vector.logarithms import reduced
from jax_elemwise.formulas.vector.words import (
    bias,
    by_width,
    fraction_bits,
    not_positive_normal,
    select,
    shift_left,
    shift_right,
    small_integer,
)
from jax_elemwise.ir.intrinsics import LIBM, mad, rare, truncate


def _precise_log(x: Array) -> tuple[Array, Array]:
    """log(x) as a sum, with about 8 more bits than float32 has or 13 more than float64.

    It is k ln(2) + s + s³ (1/12 + s² P(s²)), with s = 2f / (2 + f). Each `_low` is the rounding
    error of its namesake.
    """
    k, f = reduced(x)
    half = f * 0.5
    inverse = 1 / (half + 1)
    s = f * inverse
    s_low = mad(-s, half, f - s) * inverse
    z = s * s
    cube = z * s
    cube_low = mad(mad(s, s, -z), s, mad(z, s, -cube))
    twelfth, twelfth_low = split_constant(Fraction(1, 12), digits(x))
    polynomial = horner(z, fits.LOG_PRECISE[x.dtype.itemsize])
    factor = mad(z, polynomial, twelfth)
    head = mad(cube, factor, s)
    low = mad(cube_low, factor, mad(cube, factor, s - head))
    # The logarithm's slope in s is 1 / (1 - z/4).
    if x.dtype.itemsize == 4:
        low = mad(s_low, mad(z, 0.25, 1), mad(cube, twelfth_low, low))
    else:
        factor_low = mad(z, polynomial, twelfth - factor) + twelfth_low
        low = mad(s_low, horner(z, (1, 1 / 4, 1 / 16)), mad(cube, factor_low, low))
    ln2_high, ln2_low = ln2_parts(x)
    total = mad(k, ln2_high, head)
    return total, mad(k, ln2_low, low) + (mad(k, ln2_high, -total) + head)


def power(x: Array, y: Array, size: int) -> Array:
    return _low_precision_power(x, y, size) if size < 4 else _precise_power(x, y)


def _low_precision_power(x: Array, y: Array, size: int) -> Array:
    k, f = reduced(abs(x))
    exponent = y * mad(f, horner(f, fits.LOG2_RELATIVE[2]), k)
    significand, scale = exp_parts(exponent, size, rate=EXACT_LN2)
    hot, in_range = significand * scale, abs(exponent) < bias(x) - 1
    size_is_right = in_range & ~not_positive_normal(abs(x))  # so that (-x)² is x² to the bit
    cold = select(size_is_right, _signed_power(x, y, hot), _precise_power(x, y))
    return rare(not_positive_normal(x) | ~in_range, cold=cold, hot=hot)


def _precise_power(x: Array, y: Array) -> Array:
    """exp(y log|x|), whose error before the last rounding is small enough to keep 3² at 9."""
    a = abs(x)
    log, log_low = _precise_log(a)
    z = y * log
    n, scale = nearest_power(z)
    lead, tail = expm1_of_rest(z, n, mad(y, log_low, mad(y, log, -z)))
    head = 1 + lead
    significand = head + (tail + ((1 - head) + lead))

    # The cold path scales in two steps, as 2^n may be out of range where the result is not.
    shift = select(z > 0, -8, 8, like=x)
    size = significand * nearest_power(z, shift=shift)[1] * select(z > 0, 2.0**8, 2.0**-8, like=x)
    exponent = y * select(a == 0, -np.inf, select(a < np.inf, log, a))
    ends = select(exponent < 0, 0, exponent * np.inf)
    size = select(abs(exponent) < (bias(x) + 4) * LN2, size, ends)
    unusual = not_positive_normal(x) | ~(abs(z) < (bias(x) - 2) * LN2)
    return rare(unusual, cold=_signed_power(x, y, size), hot=significand * scale)


def _signed_power(x: Array, y: Array, size: Array) -> Array:
    """x^y from |x|^y, by the rules of IEEE 754."""
    size = select((y == 0) | (x == 1) | ((x == -1) & (abs(y) == np.inf)), 1, size)
    integral = lax.floor(y) == y
    odd = integral & (lax.floor(y * 0.5) * 2 != y)
    undefined = (x < 0) & (x > -np.inf) & ~integral
    return select(undefined, np.nan, select(odd, flipped(size, sign_bit(x)), size))


def cbrt(x: Array) -> Array:
    """Refines y = |x|^(-1/3), which needs no division, and ends with Newton's step on the root."""
    small = abs(x) < 1  # scaled up, so that the last residual is not flushed
    a = abs(x) * select(small, 2.0**96, 1, like=x)
    # A float's bits are nearly its logarithm, so a third of them gives y within 3.5%.
    dropped = by_width(x, 9, 32)
    start = (4 / 3 * bias(x) - 0.0662) * 2 ** (fraction_bits(x) - dropped)
    estimate = mad(small_integer(shift_right(bits_of(a), dropped), 0), -1 / 3, start)
    y = as_float(shift_left(bits_of(estimate + rounder(x.dtype) / 1.5), dropped))
    series = (1 / 3, 2 / 9, 14 / 81, 35 / 243)  # of ((1 - e)^(-1/3) - 1) / e
    for terms in by_width(x, (4,), (3, 2)):
        e = mad(-a * y, y * y, 1)
        y = mad(y * e, horner(e, series[:terms]), y)
    root = a * (y * y)
    square = root * root
    residual = mad(-root, mad(root, root, -square), mad(-square, root, a))
    root = mad(residual, y * y * (1 / 3), root) * select(small, 2.0**-32, 1, like=x)
    return select(not_positive_normal(abs(x)), x + x, copysign(root, x))


def rsqrt(x: Array) -> Array:
    """For a longer program, beside whose products the divider works."""
    return 1 / lax.sqrt(x)


def rsqrt_by_products(x: Array, size: int) -> Array:
    """Halving a float's bits nearly halves its logarithm, which puts x y² in [3/4, 27/32]."""
    if size == 8:
        return rsqrt(x)
    y = as_float(0x5F200000 - shift_right(bits_of(x), 1))
    y = y * horner(x * y * y, fits.RSQRT[max(size, 2)])
    if size == 4:
        e = mad(-(x * y), y, 1)
        y = mad(y * e, mad(e, 3 / 8, 1 / 2), y)
    return rare(not_positive_normal(x), cold=rsqrt(x), hot=y)


def remainder(x: Array, y: Array) -> Array:
    """Exact, with the sign of x. The rounded quotient's whole part is right, or one too large."""
    a, b = abs(x), abs(y)
    quotient = truncate(a / b)
    # A negative remainder keeps its sign bit even if it is flushed.
    over = bits_of(mad(-quotient, b, a)) < 0
    hot = copysign(mad(-select(over, quotient - 1, quotient), b, a), x)
    wide = [lax.convert_element_type(v, np.float64) for v in (x, select(y == 0, 0, y))]
    cold = lax.convert_element_type(LIBM["fmod"](*wide), x.dtype)
    return rare((quotient > 2.0 ** fraction_bits(x)) | (b == np.inf), cold=cold, hot=hot)
