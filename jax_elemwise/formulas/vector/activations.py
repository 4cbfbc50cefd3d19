"""The activations, and the logarithm of a sum. Each is one exponential and at most one division."""

import math
from fractions import Fraction

from jax import Array, lax

from jax_elemwise.formulas import activation_fits
from jax_elemwise.formulas.pairs import split_constant, sum_pair
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.scaled_exponentials import EXACT_LN2, LN2, nearest_power
from jax_elemwise.formulas.vector import fits
from jax_elemwise.formulas.vector.exponentials import (
    eighth_terms,
    exp_parts,
    exp_terms,
    nearest_eighth,
    reduced,
    tanh,
)
from jax_elemwise.formulas.vector.words import at_least, at_most, bias, by_width, select
from jax_elemwise.ir.intrinsics import mad

# The tanh form of gelu is x sigmoid(z), with z = GELU_LINEAR x + GELU_CUBIC x^3.
GELU_LINEAR = Fraction("1.59576912160573071175978423973752747")  # sqrt(8 / pi)
GELU_CUBIC = GELU_LINEAR * Fraction("0.044715")
# From here on, exp(-x) vanishes beside 1.
_SATURATED = 40


def positive_part(x: Array) -> Array:
    """max(x, -0), to which adding a negative term gives a zero the sign of x."""
    return at_least(x, -0.0)


def _unsaturated(x: Array) -> Array:
    return at_most(at_least(x, -(bias(x) + 1.25) * LN2), _SATURATED)


def _decay(x: Array, size: int, shift: int = 0) -> tuple[Array, Array]:
    """`2^shift exp(-x)` as two factors."""
    if size != 4 or shift:
        return exp_parts(x, size, rate=-1, shift=shift)
    (n, scale), (high, low) = nearest_eighth(x, -1), split_constant(EXACT_LN2 / 8, 13)
    return horner(mad(n, low, mad(n, high, x)), eighth_terms(-1)), scale


def sigmoid(x: Array, size: int) -> Array:
    return 1 / mad(*_decay(_unsaturated(x), size), 1)


def sigmoid_of_sum(a: Array, b: Array, size: int) -> Array:
    total, low = sum_pair(a, b)
    x = _unsaturated(total)
    r, scale = reduced(x, size, rate=-1)
    r = r + select(x == total, low, 0)
    return 1 / mad(horner(r, exp_terms(size, rate=-1)), scale, 1)


def silu(x: Array, size: int) -> Array:
    # In float64, exp(-x) overflows while the result is still far from zero.
    shift = by_width(x, 0, -4)
    x = at_least(x, -(bias(x) + 1.25 - shift) * LN2)
    divisor = mad(*_decay(at_most(x, _SATURATED), size, shift), 2.0**shift)
    return (x * 2.0**shift if shift else x) / divisor


def mish(x: Array, size: int) -> Array:
    """x n / (n + 2), with n = e (e + 2) and e = exp(x). Scaling e keeps it from being flushed."""
    shift = 4
    x, drop = at_least(x, -(bias(x) + shift) * LN2), 2.0**-shift
    significand, scale = exp_parts(at_most(x, 21), size, shift=shift)
    e = significand * scale
    if size < 4:
        n = e * mad(e, drop, 2)
        return (x * drop) * (n / mad(n, drop, 2))
    half = mad(e, e * (drop / 2), e)
    divisor = mad(half, drop, 1)
    t = half / divisor
    if size == 8:  # float32 stays under 4 ULP without this, which is known by trying every input
        t = t + mad(-t, half * drop, half - t) / divisor
    return (x * drop) * t


def elu(x: Array, alpha: Array, size: int) -> Array:
    bounded = at_least(x, -_SATURATED)
    n, scale = nearest_power(bounded)
    r = mad(n, -LN2, bounded)  # the constant's error grows with n, but the scale shrinks faster
    slope = horner(r, (1, *fits.EXPM1[max(size, 2)]))
    # The last term is -0 where n is 0, which keeps the sign of zero.
    return select(x > 0, x, alpha * mad(scale * r, slope, -(1 - scale)))


def tanh_of_sum(a: Array, b: Array, size: int) -> Array:
    """tanh magnifies no relative error, so rounding the sum adds under 1 ULP."""
    return tanh(a + b)


def _plus_log1p(base: Array, e: Array, size: int) -> Array:
    """base + log(1 + e) for e in [0, 1]. With s = e / (2 + e), the leading term 2s is e - s e."""
    s = e / (e + 2)
    z = s * s
    if size < 4:
        return mad(s, horner(z, fits.ARTANH_LOW_PRECISION[size]), base)
    return base + mad(s, mad(z, horner(z, fits.ARTANH[size]), -e), e)


def softplus(x: Array, size: int) -> Array:
    significand, scale = exp_parts(at_most(abs(x), bias(x) * LN2), size, rate=-1)
    return _plus_log1p(positive_part(x), significand * scale, size)


def logaddexp(a: Array, b: Array, size: int) -> Array:
    larger, smaller = lax.max(a, b), select(a < b, a, b)
    gap = smaller - larger
    # The gap's rounding error matters only beside a small `larger`, and then this is exact.
    r, scale = reduced(gap, size)
    odds = horner(r + ((smaller - gap) - larger), exp_terms(size)) * scale
    return _plus_log1p(larger, select(gap > -bias(a) * LN2, odds, 0), size)


def gelu(x: Array, size: int) -> Array:
    """max(x, 0) - a Phi(-a) for a = |x|, where 2 Phi(-a) = exp(-a²/2) / (1 + a + a N / D).

    The rounding errors of D and of a D cancel between the two sides of the division.
    """
    if size < 4:
        a = at_most(abs(x), 13.0)  # there 2^n is the first power to be zero
        exponent = horner(a, (-1, *activation_fits.LOG2_NORMAL_TAIL[2]))
        significand, scale = exp_parts(exponent, size, rate=EXACT_LN2)
        return mad(-(a * significand), scale, positive_part(x))
    if size == 4:
        return _single_gelu(x)
    a = at_most(abs(x), math.sqrt(2 * (bias(x) - 1) * LN2))
    r, half_scale = reduced(a, size, rate=Fraction(-1, 2), shift=-1, times=a)
    fraction = r * horner(r, exp_terms(size, rate=Fraction(-1, 2))[1:])
    above, below = (horner(a, terms) for terms in fits.MILLS[size])
    lead = a * below
    tail = mad(lead, fraction, lead) / (below + mad(a, above, lead))
    return mad(-tail, half_scale, positive_part(x))


def _single_gelu(x: Array) -> Array:
    """Here the divisor is 1 + c a - a N / D. Trying every input shows an error under 4 ULP.

    The multipliers are the limit, so the cubic N and the quartic D are products of sums. The
    exponential comes last, to fill the wait for the division: sorting would spill registers.
    """
    a = at_most(abs(x), 13.2)  # there the scale is subnormal
    c, w1, w0, d1, d0, n2, n1, n0 = fits.FACTORED_MILLS[4]
    linear, square = a + n1, a * a
    w = mad(a + w1, a, w0)
    below, above = mad(w + (d1 - a), w, d0), mad(w + n2, linear, n0)
    cubic, lead = mad(-a, above, below), a * below
    quotient = lead / mad(lead, c, cubic)
    rate = Fraction(-1, 2)
    n, scale = nearest_eighth(square, rate)
    r = mad(n, LN2 / 4, square) + mad(a, a, -square)
    first, *rest = (term / 2 for term in eighth_terms(rate))
    half_gaussian = mad(scale, horner(r, (first - 1, *rest)), scale)
    return mad(-quotient, half_gaussian, positive_part(x))


def gelu_tanh(x: Array, size: int) -> Array:
    """x / (1 + exp(-z)), with z = GELU_CUBIC x w and w = x² + GELU_LINEAR / GELU_CUBIC."""
    x = at_least(x, by_width(x, -10.07, -21.16))  # there exp(-z) has just overflowed
    bounded = at_most(x, 8)
    if size != 4:
        return x / mad(*_gelu_decay(bounded, size), 1)
    w, w_low = _gelu_quadratic(bounded)
    n, scale = nearest_eighth(bounded * w, -GELU_CUBIC)
    high, low = split_constant(EXACT_LN2 / 8 / GELU_CUBIC, 13)
    r = mad(bounded, w_low, mad(n, low, mad(bounded, w, n * high)))
    return x / mad(horner(r, eighth_terms(-GELU_CUBIC)), scale, 1)


def _gelu_quadratic(x: Array) -> tuple[Array, Array]:
    """w, and its error."""
    high, low = split_constant(GELU_LINEAR / GELU_CUBIC, by_width(x, 20, 46))
    w = mad(x, x, high)
    return w, mad(x, x, high - w) + low


def _gelu_decay(x: Array, size: int, shift: int = 0) -> tuple[Array, Array]:
    """`2^shift exp(-z)` as a factor near 1 and a power of two."""
    w, w_low = _gelu_quadratic(x)
    if size < 4:
        return exp_parts(x * w, size, rate=-GELU_CUBIC, shift=shift)
    r, scale = reduced(x, size, rate=-GELU_CUBIC, shift=shift, times=w)
    return horner(mad(x, w_low, r), exp_terms(size, rate=-GELU_CUBIC)), scale


def single_gelu_tanh_slope(x: Array) -> Array:
    """At -a it is e (1 + e - a z'(a)) / (1 + e)², with e = exp(-z(a)). At a, one minus that."""
    shift = 8
    a = at_most(abs(x), 10.265)  # there the shifted 2^n is the first power to be zero
    significand, scale = _gelu_decay(a, 4, shift)
    e = significand * (scale * 2.0**-shift)
    # a z'(a) is a v / exact. Both sides of the division are multiplied by `exact`, as rounded.
    exact = 1 / (3 * GELU_CUBIC)
    unit, (high, low) = split_constant(exact, 24)[0], split_constant(GELU_LINEAR * exact, 20)
    v = mad(a, a, high)
    v_low = mad(a, a, high - v) + mad(v, float(Fraction(unit) / exact - 1), low)
    rest = mad(significand * e, unit, -a * v_low * significand)
    above = mad(significand, mad(-a, v, unit), rest)
    one = unit * 2.0**shift
    divisor = mad(mad(e, one, 2 * one), e, one)
    slope = above / divisor * scale
    return select(x > 0, 1 - slope, slope)
