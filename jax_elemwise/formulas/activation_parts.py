"""The arithmetic that the activations share.

Formulas come in two lengths. A result of 16 bits or fewer leaves 13 bits of float32 to spare, so
the GPU's approximate instructions serve as they are. A float32 or float64 result leaves none, and
its formula carries the rounding errors that would otherwise add up or be magnified.

Everything here stays accurate whether or not `mad` is fused, as the XLA route requires.
"""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import activation_fits as fits
from jax_elemwise.hardware import approx_exp2, approx_reciprocal, mad, routed

LOG2E = math.log2(math.e)
_LN2 = Fraction("0.693147180559945309417232121458176568")

# Exponentials are returned times HEADROOM, which the last step of a formula divides out. Without
# it, x exp(x) would lose exp(x) to underflow while the product is still a normal number.
_HEADROOM_BITS = 80
HEADROOM = 2.0**_HEADROOM_BITS
# The short formulas divide x by theirs, which must not take a small x out of the normal range.
_SHORT_HEADROOM_BITS = 6
SHORT_HEADROOM = 2.0**_SHORT_HEADROOM_BITS


def is_short(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4


def bits(x: Array) -> int:
    return 8 * x.dtype.itemsize


def horizon(x: Array) -> float:
    """The largest a for which `exponential(-a)` holds. Even 1000 exp(-a) rounds to zero there."""
    return 115.0 if bits(x) == 32 else 760.0


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """The polynomial with two or more `coefficients`, the constant first."""
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = mad(x, result, coefficient)
    return result


def positive_part(x: Array) -> Array:
    """max(x, -0), to which adding a negative term gives a zero the sign of x."""
    return jnp.maximum(x, -0.0)


def split_constant(value: Fraction, significant_bits: int) -> tuple[float, float]:
    """`value` as a number with so many bits, and the rest."""
    unit = Fraction(2) ** (math.frexp(value)[1] - significant_bits)
    high = round(value / unit) * unit
    return float(high), float(value - high)


def precision(x: Array) -> int:
    return int(jnp.finfo(x.dtype).nmant) + 1


def upper_half(x: Array) -> Array:
    """x cut to half its significand, so that the product of two such numbers is exact."""
    word = np.dtype(f"i{x.dtype.itemsize}")
    mask = word.type(-1 << (precision(x) + 1) // 2)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, word) & mask, x.dtype)


def product_minus(a: Array, b: Array, c: Array) -> Array:
    """`a b - c`, for a c close to the product, without the product's rounding error."""
    a_high, b_high = upper_half(a), upper_half(b)
    by_halves = (a_high * b_high - c) + mad(a_high, b - b_high, (a - a_high) * b)
    return routed(kernel=mad(a, b, -c), xla=by_halves)


def square_pair(a: Array) -> tuple[Array, Array]:
    """a^2 as the sum of a large and a small part."""
    rounded, high = a * a, upper_half(a)
    return (
        routed(kernel=rounded, xla=high * high),
        routed(kernel=mad(a, a, -rounded), xla=(a - high) * (a + high)),
    )


def sum_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b rounded, and the rounding error, which is zero where the sum is not finite."""
    total, ordered = a + b, abs(a) >= abs(b)
    error = (jnp.where(ordered, a, b) - total) + jnp.where(ordered, b, a)
    return total, jnp.where(jnp.isfinite(total), error, 0)


def quotient(numerator: Array, whole: float, part: Array) -> Array:
    """`numerator / (whole + part)` for a power of two `whole`, rounded about once.

    Newton's step sees both terms of the divisor, so it also removes the rounding of their sum.
    """
    divisor = part + whole
    inverse = approx_reciprocal(divisor) if bits(part) == 32 else 1 / divisor
    estimate = numerator * inverse
    residual = mad(-estimate, part, mad(estimate, -whole, numerator))
    return mad(residual, inverse, estimate)


@dataclasses.dataclass(frozen=True)
class Exponential:
    """`scale (1 + fraction)`, for a power of two `scale`."""

    scale: Array
    fraction: Array

    def times(self, factor: Array) -> Array:
        """The product, which never rounds the exponential itself."""
        return mad(factor, self.fraction, factor) * self.scale

    @property
    def value(self) -> Array:
        return mad(self.scale, self.fraction, self.scale)


def exponential(x: Array, low: Array | None = None, *, lift: Any = _HEADROOM_BITS) -> Exponential:
    """`2^lift exp(x + low)`, where that is a normal number and |low| < 1.

    With x + low = n ln(2) + r, it is 2^(n + lift) (1 + expm1(r)). Adding 1.5 * 2^mantissa rounds
    to the integer n and leaves the biased exponent in the low bits, ready to be shifted into place.
    """
    info, word = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    shift = 1.5 * 2.0**info.nmant + (info.maxexp - 1) + lift
    shifted = mad(x if low is None else x + low, LOG2E, shift)
    n = abs(shifted) - shift  # `abs` is free, and keeps XLA from cancelling the shift
    ln2_high, ln2_low = split_constant(_LN2, info.nmant - info.nexp)
    r = mad(n, -ln2_high, x)
    r = mad(n, -ln2_low, r) if low is None else r + mad(n, -ln2_low, low)
    exponent = lax.bitcast_convert_type(shifted, word) << word.type(info.nmant)
    return Exponential(
        lax.bitcast_convert_type(exponent, x.dtype), mad(r * r, horner(r, fits.EXPM1[bits(x)]), r)
    )


def short_exponential(x: Array, factor: Any = LOG2E) -> Array:
    """`SHORT_HEADROOM 2^(factor x)`, which by default is an `exp`."""
    return approx_exp2(mad(x, factor, _SHORT_HEADROOM_BITS))


def decay(x: Array, low: Array | None = None) -> tuple[Array, Exponential]:
    """a = |x|, limited to the horizon, and `HEADROOM exp(-|x + low|)`."""
    a = jnp.minimum(abs(x), horizon(x))
    if low is not None:
        low = jnp.where(a < horizon(x), jnp.where(x < 0, low, -low), 0)
    return a, exponential(-a, low)
