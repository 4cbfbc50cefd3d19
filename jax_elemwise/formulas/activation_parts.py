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
LN2 = Fraction("0.693147180559945309417232121458176568")

# Exponentials are returned times HEADROOM, which a formula's last step takes out by DROP. Without
# it, x exp(x) would lose exp(x) to underflow while the product is still a normal number.
HEADROOM_BITS = 80
HEADROOM, DROP = 2.0**HEADROOM_BITS, 2.0**-HEADROOM_BITS
# The short formulas divide x by theirs, which must not take a small x out of the normal range.
_SHORT_HEADROOM_BITS = 6
SHORT_HEADROOM, SHORT_DROP = 2.0**_SHORT_HEADROOM_BITS, 2.0**-_SHORT_HEADROOM_BITS


def is_short(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4


def bits(x: Array) -> int:
    return 8 * x.dtype.itemsize


def horizon(x: Array) -> float:
    """The largest a for which `exponential(-a)` holds. Even 1000 exp(-a) rounds to zero there."""
    return 115.0 if bits(x) == 32 else 760.0


def limited(x: Array) -> Array:
    """x, kept finite for a product with a factor that decays like exp(-|x|)."""
    return jnp.clip(x, -horizon(x), horizon(x))


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """The polynomial with two or more `coefficients`, the constant first."""
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = mad(x, result, coefficient)
    return result


def positive_part(x: Array) -> Array:
    """max(x, -0), to which adding a negative term gives a zero the sign of x."""
    return lax.max(x, np.float32(-0.0)) if bits(x) == 32 else jnp.where(x < 0, -0.0, x)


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


def leading(x: Array) -> Array:
    """As much of x as `mad` multiplies exactly on each route."""
    return routed(kernel=x, xla=upper_half(x))


def _leading_product_minus(high: Array | float, b: Array, c: Array) -> Array:
    """As `product_minus`, for a first factor that is already `leading`."""
    b_high = upper_half(b)
    return routed(kernel=mad(high, b, -c), xla=mad(high, b - b_high, mad(high, b_high, -c)))


@dataclasses.dataclass(frozen=True)
class Pair:
    """A value as `high + low`, to about 1.4 times the precision, and as one `rounded` number."""

    rounded: Array
    high: Array
    low: Array


def constant_times(constant: Fraction, x: Array) -> Pair:
    high, low = split_constant(constant, precision(x) // 2)
    rounded = x * float(constant)
    rest = _leading_product_minus(high, x, leading(rounded))
    return Pair(rounded, leading(rounded), mad(x, low, rest))


def square_plus(x: Array, constant: Fraction) -> Pair:
    high, low = split_constant(constant, precision(x) // 2)
    rounded = mad(x, x, float(constant))
    return Pair(rounded, leading(rounded), product_minus(x, x, leading(rounded) - high) + low)


def sum_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b rounded, and the rounding error, which is zero where the sum is not finite."""
    total, ordered = a + b, abs(a) >= abs(b)
    error = (jnp.where(ordered, a, b) - total) + jnp.where(ordered, b, a)
    return total, jnp.where(jnp.isfinite(total), error, 0)


def quotient(numerator: Array, whole: Array | float, part: Array) -> Array:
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


def _nearest_power(a: Array, b: Any, lift: Any) -> tuple[Array, Array]:
    """The integer n nearest to a b, and 2^(n + lift), which must be a normal number.

    Adding 1.5 * 2^mantissa rounds to an integer and leaves it in the low bits, from where a shift
    makes it an exponent.
    """
    info, word = jnp.finfo(a.dtype), np.dtype(f"i{a.dtype.itemsize}")
    offset = 1.5 * 2.0**info.nmant + (info.maxexp - 1) + lift
    total = mad(a, b, offset)
    exponent = lax.bitcast_convert_type(total, word) << word.type(info.nmant)
    # `abs` is free, and keeps XLA from cancelling the offset.
    return abs(total) - offset, lax.bitcast_convert_type(exponent, a.dtype)


def exponential(x: Array, low: Array | None = None, *, lift: Any = HEADROOM_BITS) -> Exponential:
    """`2^lift exp(x + low)` for |low| < 1, from x + low = n ln(2) + r."""
    n, scale = _nearest_power(x if low is None else x + low, LOG2E, lift)
    ln2_high, ln2_low = split_constant(LN2, precision(x) - 1 - int(jnp.finfo(x.dtype).nexp))
    r = mad(n, -ln2_high, x)
    r = mad(n, -ln2_low, r) if low is None else r + mad(n, -ln2_low, low)
    return Exponential(scale, mad(r * r, horner(r, fits.EXPM1[bits(x)]), r))


def power_of_two(u: Pair, w: Pair | Array) -> Exponential:
    """`HEADROOM 2^(u w)`. The product is never rounded, as the power would magnify that error."""
    rounded = w.rounded if isinstance(w, Pair) else w
    n, scale = _nearest_power(u.rounded, rounded, HEADROOM_BITS)
    if isinstance(w, Pair):
        r = mad(u.high, w.low, mad(u.high, w.high, -n))
    else:
        r = _leading_product_minus(u.high, w, n)
    r = mad(u.low, rounded, r)
    return Exponential(scale, r * horner(r, fits.EXP2M1[bits(r)]))


def short_exponential(x: Array, factor: Any = LOG2E) -> Array:
    """`SHORT_HEADROOM 2^(factor x)`, which by default is an `exp`."""
    return approx_exp2(mad(x, factor, _SHORT_HEADROOM_BITS))


def far_exponential(x: Array, low: Array | None, dtype: np.dtype) -> tuple[Array, Array]:
    """`exp(x + low)` as a number near the middle of the range, and a power of two to scale it by.

    The caller's parameter multiplies the first, so it can make up for an overflow or underflow.
    Past the horizon the second is zero or infinity.
    """
    far, positive = abs(x) > 56, x > 0
    lift = jnp.where(far, jnp.where(positive, -HEADROOM_BITS, HEADROOM_BITS), 0).astype(x.dtype)
    drop = jnp.where(far, jnp.where(positive, HEADROOM, DROP), 1).astype(x.dtype)
    drop = jnp.where(abs(x) < horizon(x), drop, jnp.where(positive, jnp.inf, 0).astype(x.dtype))
    if is_short(dtype):
        return approx_exp2(mad(limited(x), LOG2E, lift)), drop
    return exponential(limited(x), low, lift=lift).value, drop


def decay(x: Array, low: Array | None = None) -> tuple[Array, Exponential]:
    """a = |x|, limited to the horizon, and `HEADROOM exp(-|x + low|)`."""
    a = jnp.minimum(abs(x), horizon(x))
    if low is not None:
        low = jnp.where(a < horizon(x), jnp.where(x < 0, low, -low), 0)
    return a, exponential(-a, low)
