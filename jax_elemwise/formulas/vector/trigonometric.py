"""The circular functions and their inverses. Huge angles take a cold path."""

import math
from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.pairs import PI, fast_two_sum, split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import digits, rounder
from jax_elemwise.formulas.significands import as_float, bits_of, copysign, flipped, sign_bit
from jax_elemwise.formulas.vector import fits, huge_angles
from jax_elemwise.formulas.vector.words import (
    at_least,
    at_most,
    bias,
    odd_polynomial,
    select,
    shift_left,
    shift_right,
    word,
)
from jax_elemwise.ir.intrinsics import LIBM, mad, rare

Sum = tuple[Array, Array]


def _parts(value: Fraction, *widths: int) -> list[float]:
    """Positive numbers of so many bits each that add up to `value`. They keep the sign of -0."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        parts.append(float(value // unit * unit))
        value %= unit
    return parts


_SINGLE_PI, _SINGLE_REACH = _parts(PI, 24, 24, 24), 2.0**17
# The second part's product with a count under 2^24 is exact.
_DOUBLE_HALF_PI, _DOUBLE_REACH = _parts(PI / 2, 53, 29, 53), 2.0**24


def _or_libm(name: str, x: Array, reach: float, hot: Array) -> Array:
    """`hot` up to `reach`, and beyond it the C library's float64 function, rounded to float32."""
    wide = LIBM[name](lax.convert_element_type(x, np.float64))
    return rare(abs(x) > reach, cold=lax.convert_element_type(wide, x.dtype), hot=hot)


def _single_sine(x: Array, count: Array, total: Array) -> Array:
    """sin(x - count π), negated if the integer in the low bits of `total` is odd."""
    for part in _SINGLE_PI:
        x = mad(count, -part, x)
    sine = at_most(at_least(odd_polynomial(x, fits.SIN_HALF_TURN[4]), -1), 1)
    return flipped(sine, shift_left(bits_of(total), 31))


def _quadrant(a: Array) -> tuple[Array, Sum, Sum]:
    """For a float64 a = n π/2 + r: a word that ends in n, and sin(r) and cos(r) as sums."""
    total = mad(a, 2 / math.pi, rounder(a.dtype))
    n = total - rounder(a.dtype)
    first, second, third = _DOUBLE_HALF_PI
    exact = mad(n, -first, a)
    r = mad(n, -second, exact)
    r_low = mad(n, -third, mad(n, -second, exact - r))
    paths = zip(huge_angles.reduced(a), (bits_of(total), r, r_low), strict=True)
    count, r, r_low = (rare(a > _DOUBLE_REACH, cold=cold, hot=hot) for cold, hot in paths)
    z, half = r * r, r * -0.5
    cosine = mad(half, r, 1)
    sine_tail = mad(r * z, horner(z, fits.SIN[8]), r_low * cosine)
    cosine_tail = mad(z * z, horner(z, fits.COS[8]), mad(-r, r_low, mad(half, r, 1 - cosine)))
    return count, (r, sine_tail), (cosine, cosine_tail)


def _double_sine(n: Array, sine: Sum, cosine: Sum) -> Array:
    """sin(n π/2 + r)."""
    value = select(shift_left(n, 63) < 0, cosine[0] + cosine[1], sine[0] + sine[1])
    return flipped(value, shift_left(shift_right(n, 1), 63))


def sin(x: Array) -> Array:
    if x.dtype.itemsize == 4:
        total = mad(x, 1 / math.pi, rounder(x.dtype))
        return _or_libm("sin", x, _SINGLE_REACH, _single_sine(x, total - rounder(x.dtype), total))
    return flipped(_double_sine(*_quadrant(abs(x))), sign_bit(x))


def cos(x: Array) -> Array:
    if x.dtype.itemsize == 4:  # cos(r + (n - 1/2) π) = sin(r + n π)
        total = mad(abs(x), 1 / math.pi, 0.5) + rounder(x.dtype)
        count = (total - rounder(x.dtype)) - 0.5
        hot = select(abs(x) < 2.0**-12, 1, _single_sine(abs(x), count, total))
        return _or_libm("cos", x, _SINGLE_REACH, hot)
    n, sine, cosine = _quadrant(abs(x))
    return _double_sine(n + 1, sine, cosine)


def tan(x: Array) -> Array:
    """tan(n π/2 + r) is sin(r) / cos(r) for an even n, and -cos(r) / sin(r) for an odd one."""
    if x.dtype.itemsize == 4:
        return _or_libm("tan", x, _DOUBLE_REACH, _single_tan(x))
    n, sine, cosine = _quadrant(abs(x))
    sign = shift_left(n, 63)
    pairs = list(zip(fast_two_sum(*sine), fast_two_sum(*cosine)))
    above, above_low = (select(sign < 0, c, s) for s, c in pairs)
    below, below_low = (select(sign < 0, s, c) for s, c in pairs)
    inverse = 1 / below
    quotient = above * inverse
    residual = mad(-quotient, below, above) + mad(-quotient, below_low, above_low)
    return flipped(mad(residual, inverse, quotient), sign ^ sign_bit(x))


def _single_tan(x: Array) -> Array:
    """In float64, which costs less than carrying the rounding errors of float32."""
    r = lax.convert_element_type(x, np.float64)
    total = mad(r, 2 / math.pi, rounder(r.dtype))
    for part in _parts(PI / 2, 53, 53):
        r = mad(total - rounder(r.dtype), -part, r)
    sine, cosine = r * horner(r * r, (1, *fits.SIN[4])), horner(r * r, (1, -0.5, *fits.COS[4]))
    odd = shift_left(bits_of(total), 63) < 0
    return lax.convert_element_type(select(odd, -cosine, sine) / select(odd, sine, cosine), x.dtype)


def _plus_eighth_turns(count: Array, head: Array, tail: Array) -> Array:
    """count π/4 + head + tail, rounded about once, for a count from 0 to 4."""
    high, low = split_constant(PI / 4, digits(head) - 2)
    total = mad(count, high, head)
    return total + ((mad(count, high, -total) + head) + mad(count, low, tail))


def _arcsine(x: Array) -> tuple[Array, Array, Array]:
    """Whether |x| > 1/2, and a sum: if so arccos|x| = 2 arcsin(√(1/2 - |x|/2)), else arcsin|x|."""
    a = abs(x)
    far = a > 0.5
    z = select(far, mad(a, -0.5, 0.5), a * a)
    root = lax.sqrt(z)
    head = select(far, root + root, a)
    head_low = select(far, mad(-root, root, z) / at_least(root, 2.0**-60), 0)
    return far, head, mad(head * z, horner(z, fits.ASIN[x.dtype.itemsize]), head_low)


def asin(x: Array) -> Array:
    far, head, tail = _arcsine(x)
    return copysign(_plus_eighth_turns(select(far, -2, 0, like=x), head, tail), x)


def acos(x: Array) -> Array:
    far, head, tail = _arcsine(x)
    count = select(far, select(x < 0, -4, 0, like=x), select(x < 0, 2, -2, like=x))
    return abs(_plus_eighth_turns(count, head, tail))


def _rough_reciprocal(x: Array) -> Array:
    """Up to 11% too small, as a float's bits are nearly its logarithm."""
    return as_float(word(1, x) + word(0.914, x) - bits_of(x))


def _arctangent(a: Array, b: Array, count: Array) -> Array:
    """|count π/4 + arctan(a / b)| for 0 <= a <= b."""
    if a.dtype.itemsize == 4:
        t = a / b
        high, low = split_constant(PI / 4, 24)  # the count is a power of two
        tail = mad(t * (t * t), horner(t * t, fits.ATAN[4]), count * low)
        return abs(mad(count, high, t + tail))
    # Past 1/2 it is π/4 + arctan((a - b) / (a + b)), whose numerator is exact.
    far = a + a > b
    above, addend = a - select(far, b, 0), select(far, a, 0)
    below, below_low = fast_two_sum(b, addend)
    t = above / below
    t_low = mad(-t, below_low, mad(-t, below, above)) * _rough_reciprocal(below)
    z = t * t
    tail = mad(z, mad(t, horner(z, fits.ATAN[8]), -t_low), t_low)
    return abs(_plus_eighth_turns(count + select(far, 1, 0, like=a), t, tail))


def atan(x: Array) -> Array:
    a = at_most(abs(x), 2.0**100)
    return copysign(_arctangent(at_most(a, 1), at_least(a, 1), select(a > 1, -2, 0, like=x)), x)


def atan2(y: Array, x: Array) -> Array:
    steep, left = abs(y) > abs(x), bits_of(x) < 0
    a, b = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    count = select(steep, select(left, 2, -2, like=x), select(left, -4, 0, like=x))
    # The cold path replaces 0 / 0 and infinities, and keeps float64's residual from being flushed.
    top = 2.0 ** (bias(x) - 23)
    unusual, factor = (b > top) | (b == 0), lax.full_like(b, 1)
    if x.dtype.itemsize == 8:
        unusual = (b > top) | (a < 2.0**-900)
        factor = select(b > top, 2.0**-24, select(b < 2.0**100, 2.0**900, factor))
    cold_a = select(b == np.inf, select(a == np.inf, 1, a * 0), a * factor)
    cold_b = select((b == np.inf) | (b == 0), 1, b * factor)
    a, b = rare(unusual, cold=cold_a, hot=a), rare(unusual, cold=cold_b, hot=b)
    return copysign(_arctangent(a, b, count), y)
