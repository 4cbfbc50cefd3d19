"""Rounding a float to a number of decimal places, as Python's `round` does for the stored value.

`rint(x * 10**d) / 10**d` rounds three times, and sends 2.675 (stored as 2.67499...) to 2.68. Here
each decision is taken on an exact residual.
"""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import significands
from jax_elemwise.formulas.pairs import halves, upper_half
from jax_elemwise.formulas.precision import bits, digits, is_low_precision
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.ir.features import Feature, if_feature, in_float64
from jax_elemwise.ir.intrinsics import mad


def rounded(x: Array, decimals: int, dtype: np.dtype) -> Array:
    """The float nearest to x rounded to `decimals` places, ties to even. `decimals` is not zero."""
    general = _by_partial_products(x, decimals)
    if abs(decimals) * math.log2(5) > jnp.finfo(x.dtype).nmant:
        return general
    if abs(decimals) * math.log2(5) < digits(x) // 2:
        short = _by_division(x, decimals)
        # Only XLA's float32 division on a GPU is not correctly rounded.
        general = (
            short
            if bits(x) == 64
            else if_feature(Feature.FAST_DIVISION, then=short, otherwise=general)
        )
    if decimals > 0:
        # The product is exact, and the last step is never close enough to a tie to cross it.
        power = 10.0**decimals
        general = in_float64(lambda v: _nearest(v * power) * (1 / power), x, otherwise=general)
    if is_low_precision(dtype) and abs(decimals) <= 3:
        # No step's rounding can reach a digit that 16 bits keep.
        power = 10.0 ** abs(decimals)
        plain = _nearest(x * power) / power if decimals > 0 else _nearest(x / power) * power
        plain = jnp.where(lax.abs(x) < 2.0**100, plain, x)
        general = if_feature(Feature.FAST_DIVISION, then=plain, otherwise=general)
    return if_feature(Feature.FMA, then=_by_fused_products(x, decimals), otherwise=general)


def _by_fused_products(x: Array, decimals: int) -> Array:
    """Rounds with fused multiply-adds, if the float type holds the power of ten exactly."""
    power, size = 10.0 ** abs(decimals), lax.abs(x)
    whole = 2.0 ** jnp.finfo(x.dtype).nmant  # floats from here on have no fraction

    def divided(n: Array) -> Array:
        # One step of Newton's method gives the correctly rounded quotient (Markstein).
        estimate = n * (1 / power)
        return mad(mad(estimate, -power, n), 1 / power, estimate)

    if decimals > 0:
        scaled = size * power
        result = divided(jnp.where(scaled < whole, mad(size, power, whole) - whole, scaled))
    else:
        scaled = divided(size)
        count = _nearest(scaled)
        # The division may have rounded onto a tie that the exact quotient misses.
        rest = mad(count, -power, size)
        step = copysign(jnp.ones_like(x), rest)
        result = jnp.where(lax.abs(rest) > power / 2, count + step, count) * power
    return jnp.where(scaled < 2 * whole, copysign(result, x), x)


def _by_division(x: Array, decimals: int) -> Array:
    """Rounds by dividing, if the power of ten times half a significand is exact."""
    power, size = 10.0 ** abs(decimals), lax.abs(x)
    # `abs` stops LLVM from fusing the product into the next sums.
    scaled = lax.abs(x * power) if decimals > 0 else size / power
    count = _nearest(scaled)
    # The count is wrong only if `scaled` has been rounded onto a tie. The exact excess tells.
    left, right = (size, scaled) if decimals > 0 else (scaled, size)
    high = upper_half(left)
    excess = mad(left - high, power, mad(high, power, -right))
    step = copysign(jnp.full_like(x, 0.5), excess if decimals > 0 else -excess)
    count = jnp.where((scaled - count == step) & (excess != 0), scaled + step, count)
    result = count / power if decimals > 0 else count * power
    return jnp.where(scaled < 2.0 ** digits(x), copysign(result, x), x)


def _by_partial_products(x: Array, decimals: int) -> Array:
    info = jnp.finfo(x.dtype)
    size = lax.abs(x)
    if -decimals > math.log10(info.max):
        return copysign(jnp.where(jnp.isfinite(x), 0, size), x)
    if decimals > -math.log10(info.smallest_subnormal) + 1:
        return x

    # 10^k = factor * 2^shift with the factor in [1, 2), so no partial product leaves the range.
    power = 10 ** abs(decimals)
    shift = power.bit_length() - 1
    factor = _Constant(Fraction(power, 1 << shift), x.dtype)
    exponent = jnp.int32(shift if decimals > 0 else -shift)
    scaled = significands.scale(size, exponent)

    if decimals > 0:
        count = _nearest(scaled * factor.value)
        above, below = (factor.excess(scaled, count, half) for half in (0.5, -0.5))
    else:
        count = _nearest(factor.divide(scaled))
        above, below = (-factor.excess(count, scaled, 0, half) for half in (0.5, -0.5))
    odd = count != 2 * lax.floor(count * 0.5)
    count = count + ((above > 0) | ((above == 0) & odd)) - ((below < 0) | ((below == 0) & odd))

    result = factor.divide(count) if decimals > 0 else factor.multiply(count)
    # From here on floats are further apart than the decimal places, and none moves.
    coarse = ~(count < 2.0 ** (info.nmant + 1))
    return jnp.where(coarse, x, copysign(significands.scale(result, -exponent), x))


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


class _Constant:
    """A number in [1, 2) as two short pieces, whose products are exact, and a small rest."""

    def __init__(self, exact: Fraction, dtype: np.dtype) -> None:
        step = Fraction(2) ** ((jnp.finfo(dtype).nmant + 1) // 2)
        high = round(exact * step / 2) * 2 / step
        low = round((exact - high) * step**2) / step**2
        self.value, self.high, self.low = float(exact), float(high), float(low)
        self.rest = float(exact - high - low)

    def excess(self, x: Array, target: Array, target_plus: float, x_plus: float = 0) -> Array:
        """`(x + x_plus) * self - (target + target_plus)`, with the right sign even near zero."""
        x_high, x_low = halves(x)
        # The selection keeps XLA from folding the constants into other sums.
        x_low = x_low + jnp.where(jnp.isnan(x), x, x_plus) if x_plus else x_low
        leading = x_high * self.high - target - jnp.where(jnp.isnan(x), x, target_plus)
        exact = leading + x_high * self.low + x_low * self.high + x_low * self.low
        return exact + (x_high + x_low) * self.rest

    def multiply(self, x: Array) -> Array:
        product = lax.abs(x * self.value)  # `abs` stops XLA from fusing it into the next sums
        return product + self.excess(x, product, 0)

    def divide(self, x: Array) -> Array:
        quotient = lax.abs(x * (1 / self.value))
        return quotient - self.excess(quotient, x, 0) * (1 / self.value)
