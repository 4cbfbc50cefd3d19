"""The exponentials, and the functions made of one.

Each writes x as n ln(2) + r with an integer n, and 2^n comes from shifting n into the exponent
field. Clamping x makes that field 0 or all ones at the ends, which gives zero and infinity.
"""

from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import rounder
from jax_elemwise.formulas.scaled_exponentials import (
    EXACT_LN2,
    LN2,
    LOG2E,
    nearest_power,
    power_from,
)
from jax_elemwise.formulas.significands import as_float, bits_of, copysign
from jax_elemwise.formulas.vector import fits
from jax_elemwise.formulas.vector.words import (
    at_least,
    at_most,
    bias,
    by_width,
    odd_polynomial,
    select,
    shift_left,
    word,
)
from jax_elemwise.ir.intrinsics import mad, one_of_eight

Rate = Fraction | int


def ln2_parts(x: Array, rate: Rate = 1) -> tuple[float, float]:
    """ln(2) / rate as a sum. The product of the first term and any exponent is exact."""
    return split_constant(EXACT_LN2 / rate, by_width(x, 15, 41))


def reduced(
    x: Array, size: int, rate: Rate = 1, shift: int = 0, times: Array | None = None
) -> tuple[Array, Array]:
    """r and 2^(n + shift), with exp(rate x) = 2^n exp(rate r).

    With `times`, x stands for its product with that, which is never rounded.
    """
    n, scale = nearest_power(x if times is None else x * times, float(rate / EXACT_LN2), shift)
    if size < 4:
        return mad(n, -float(EXACT_LN2 / rate), x), scale
    high, low = ln2_parts(x, rate)
    return mad(n, -low, mad(n, -high, x) if times is None else mad(x, times, n * -high)), scale


def exp_terms(size: int, rate: Rate = 1) -> list[float]:
    """The coefficients of exp(rate r)."""
    terms = (1, *fits.EXP_LOW_PRECISION[size]) if size < 4 else (1, 1, *fits.EXP[size])
    return [float(Fraction(c) * rate**k) for k, c in enumerate(terms)]


def exp_parts(x: Array, size: int, rate: Rate = 1, shift: int = 0) -> tuple[Array, Array]:
    """`2^shift exp(rate x)` as a factor near 1 and a power of two."""
    r, scale = reduced(x, size, rate, shift)
    return horner(r, exp_terms(size, rate)), scale


def nearest_eighth(x: Array, rate: Rate) -> tuple[Array, Array]:
    """In float32, the integer n nearest to `8 rate x / ln(2)`, and 2^(n/8) / K.

    A table of eight fits in a register, and saves half of the polynomial. K, about 1.9, is the
    factor of `eighth_terms`. The result is finite up to n = 1031, and subnormal from -1001 down to
    -1008, which is the least that n may be.
    """
    total = mad(x, float(8 * rate / EXACT_LN2), rounder(x.dtype))
    # The shift puts n's last three bits in the fraction, so each entry takes those out.
    entries = (word(power, x) - (j << 20) for j, power in enumerate(fits.EIGHTH_POWERS))
    scale = shift_left(bits_of(total), 20) + one_of_eight(bits_of(total), *entries)
    return total - rounder(x.dtype), as_float(scale)


def eighth_terms(rate: Rate) -> list[float]:
    """The coefficients of K exp(rate r), for `rate r` up to ln(2) / 16."""
    return [float(np.float32(c)) * float(rate**k) for k, c in enumerate(fits.EXP_EIGHTH)]


def exp(x: Array, size: int) -> Array:
    """2^(n - 1) is finite wherever the result is. Results under 1.42 times the smallest are 0."""
    x = at_most(at_least(x, (1 - bias(x)) * LN2), (bias(x) + 2) * LN2)
    r, half_scale = reduced(x, size, shift=-1)
    return horner(r, [2 * c for c in exp_terms(size)]) * half_scale


def _exp2(x: Array, fit: fits.Polynomial) -> Array:
    """Rounding down keeps the polynomial in [1, 2], so 2^n leaves the range with the result."""
    x = at_most(at_least(x, -bias(x)), bias(x) + 1)
    n = lax.floor(x)
    return horner(x - n, (1, *fit)) * power_from(n + (rounder(x.dtype) + bias(x)))


def exp2(x: Array) -> Array:
    return _exp2(x, fits.EXP2[x.dtype.itemsize])


def approximate_exp2(x: Array) -> Array:
    return _exp2(x, fits.EXP2_APPROXIMATE[4]) if x.dtype.itemsize == 4 else exp2(x)


def expm1_of_rest(x: Array, n: Array, x_low: Array | None = None) -> tuple[Array, Array]:
    """`expm1(x + x_low - n ln(2))` as an exact leading term and a small tail."""
    high, low = ln2_parts(x)
    lead = mad(n, -high, x)
    rest = n * -low if x_low is None else mad(n, -low, x_low)
    r = lead + rest
    return lead, mad(r * r, horner(r, fits.EXPM1[x.dtype.itemsize]), rest)


def expm1(x: Array) -> Array:
    bounded = at_most(at_least(x, -64), (bias(x) + 1.25) * LN2)
    n, half_scale = nearest_power(bounded, shift=-1)
    lead, tail = expm1_of_rest(bounded, n)
    # Where n is 0, halving would flush the smallest numbers.
    half = mad(half_scale, tail, mad(half_scale, lead, half_scale - 0.5))
    return select(abs(x) < 2.0**-60, x, half + half)


def _hyperbolic(x: Array, sign: float) -> Array:
    """(exp(a) + sign exp(-a)) / 2 for a = |x|, as `even cosh(r) + odd sinh(r)`."""
    a = at_most(abs(x), (bias(x) + 2.25) * LN2)
    large = a > 64  # there exp(-a) is negligible, and the scale is lowered to stay finite
    n, rising = nearest_power(a, shift=select(large, -3, -1, like=x))
    falling = (0.25 * sign) / rising
    even, odd = rising + falling, rising - falling
    high, low = ln2_parts(x)
    lead, rest = mad(n, -high, a), n * -low
    r = lead + rest
    z, size = r * r, x.dtype.itemsize
    tail = mad(even * z, horner(z, fits.COSH[size]), (rising - even) + falling)
    tail = mad(odd, mad(r * z, horner(z, fits.SINH[size]), rest), tail)
    head = mad(odd, lead, even)
    return (head + (mad(odd, lead, even - head) + tail)) * select(large, 4, 1, like=x)


def sinh(x: Array) -> Array:
    return copysign(_hyperbolic(x, -1), x)


def cosh(x: Array) -> Array:
    return _hyperbolic(x, 1)


def tanh(x: Array) -> Array:
    """The addition formula for x = n ln(2) / 2 + r, where tanh(n ln(2) / 2) = (s - 1) / (s + 1)."""
    end = by_width(x, 10, 20)
    bounded = at_most(at_least(x, -end), end)
    n, s = nearest_power(bounded, 2 * LOG2E)
    above, below = s + 1, -(1 - s)  # the second is -0 where n is 0, which keeps the sign of zero
    r = mad(n, -LN2 / 2, bounded)  # the constant's error grows with n, but the slope falls faster
    single = x.dtype.itemsize == 4
    t = r * horner(r * r, (1, *fits.TANH[4])) if single else odd_polynomial(r, fits.TANH[8])
    return mad(above, t, below) / mad(below, t, above)
