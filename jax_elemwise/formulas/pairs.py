"""Arithmetic that carries its rounding errors, for results with no bits to spare.

Everything here stays accurate whether or not `mad` is fused, as the XLA route requires.
"""

import dataclasses
import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.precision import bits, digits
from jax_elemwise.formulas.significands import as_float, bits_of
from jax_elemwise.ir.dtypes import signed
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import approx_reciprocal, mad

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097")


def split_constant(value: Fraction, significant_bits: int) -> tuple[float, float]:
    """`value` as a number with so many bits, and the rest."""
    unit = Fraction(2) ** (math.frexp(value)[1] - significant_bits)
    high = round(value / unit) * unit
    return float(high), float(value - high)


def upper_half(x: Array) -> Array:
    """x cut to half its significand, so that the product of two such numbers is exact."""
    return as_float(bits_of(x) & signed(x.dtype).type(-1 << (digits(x) + 1) // 2))


def halves(x: Array) -> tuple[Array, Array]:
    """Two floats that add up to x, each so short that a product of two halves is exact."""
    # Rounding frees the bit that float64's odd width needs. Truncating float32 cannot overflow.
    high = upper_half(as_float(bits_of(x) + (1 << 26)) if bits(x) == 64 else x)
    return high, x - high


def product_minus(a: Array, b: Array, c: Array) -> Array:
    """`a b - c`, for a c close to the product, without the product's rounding error."""
    a_high, b_high = upper_half(a), upper_half(b)
    by_halves = (a_high * b_high - c) + mad(a_high, b - b_high, (a - a_high) * b)
    return if_feature(Feature.FMA, then=mad(a, b, -c), otherwise=by_halves)


def leading(x: Array) -> Array:
    """x where `mad` is fused, and otherwise its upper half, whose products are exact."""
    return if_feature(Feature.FMA, then=x, otherwise=upper_half(x))


def leading_product_minus(high: Array | float, b: Array, c: Array) -> Array:
    """As `product_minus`, for a first factor that is already `leading`."""
    b_high = upper_half(b)
    return if_feature(
        Feature.FMA, then=mad(high, b, -c), otherwise=mad(high, b - b_high, mad(high, b_high, -c))
    )


@dataclasses.dataclass(frozen=True)
class Pair:
    """A value as `high + low`, to about 1.4 times the precision, and as one `rounded` number."""

    rounded: Array
    high: Array
    low: Array


def constant_times(constant: Fraction, x: Array) -> Pair:
    high, low = split_constant(constant, digits(x) // 2)
    rounded = x * float(constant)
    rest = leading_product_minus(high, x, leading(rounded))
    return Pair(rounded, leading(rounded), mad(x, low, rest))


def square_plus(x: Array, constant: Fraction) -> Pair:
    high, low = split_constant(constant, digits(x) // 2)
    rounded = mad(x, x, float(constant))
    return Pair(rounded, leading(rounded), product_minus(x, x, leading(rounded) - high) + low)


def _sum_error(total: Array, larger: Array, smaller: Array) -> Array:
    return (larger - total) + smaller


def fast_two_sum(larger: Array, smaller: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Dekker). `larger` may also be zero."""
    total = larger + smaller
    return total, _sum_error(total, larger, smaller)


def sum_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b rounded, and the rounding error, which is zero where the sum is not finite."""
    total, ordered = a + b, abs(a) >= abs(b)
    error = _sum_error(total, jnp.where(ordered, a, b), jnp.where(ordered, b, a))
    return total, jnp.where(jnp.isfinite(total), error, 0)


def quotient(numerator: Array, whole: Array | float, part: Array) -> Array:
    """`numerator / (whole + part)` for a power of two `whole`, rounded about once.

    Newton's step sees both terms of the divisor, so it also removes the rounding of their sum.
    """
    divisor = part + whole
    inverse = approx_reciprocal(divisor) if bits(part) == 32 else reciprocal(divisor)
    estimate = numerator * inverse
    residual = mad(-estimate, part, mad(estimate, -whole, numerator))
    return mad(residual, inverse, estimate)


def _cubic_step(x: Array, rough: Array) -> Array:
    """Cubes the relative error of a reciprocal of x."""
    error = mad(-x, rough, 1)
    return mad(mad(error, error, error), rough, rough)


def quotient_by_products(a: Array, b: Array) -> Array:
    """`a / b` within 0.6 ULP by fused products, for a positive float64 b far from the range's ends.

    Negating the bits negates the logarithm to within 5%.
    """
    negated = np.int64(0x7FDE6238 << 32) - lax.bitcast_convert_type(b, np.int64)
    inverse = lax.bitcast_convert_type(negated, b.dtype)
    inverse = _cubic_step(b, _cubic_step(b, inverse))
    estimate = a * inverse
    return mad(mad(-estimate, b, a), inverse, estimate)


def reciprocal(x: Array) -> Array:
    """`1 / x` within 0.6 ULP, for an x far from the ends of the range. A GPU takes no branch."""
    rough = approx_reciprocal(x)
    refined = mad(mad(-x, rough, 1), rough, rough) if bits(x) == 32 else _cubic_step(x, rough)
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=refined, otherwise=1 / x)
