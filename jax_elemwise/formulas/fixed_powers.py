"""Powers whose exponent is a Python integer, by repeated squaring.

Plain products lose up to 3.6 ULP for n = 6. Beyond that, they are taken in a wider type, or carry
their rounding errors.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import powers
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.pairs import product_minus, upper_half
from jax_elemwise.formulas.precision import bits, is_low_precision
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.ir.features import Feature, if_feature, in_float64
from jax_elemwise.ir.intrinsics import mad

# The error of a 16-bit result's float32 products, 2 n 2^-24, reaches 2^-13 here.
LARGEST = 1024
_LARGEST_FOR_FLOAT32_PAIRS = 64

Pair = tuple[Array, Array]


def _slope(x: Array, n: int, dtype: np.dtype) -> Array:
    return n * power(x, n=n - 1, dtype=dtype) if n else jnp.zeros_like(x)


@with_derivatives(_slope)
def power(x: Array, n: int, dtype: np.dtype) -> Array:
    if -1 <= n <= 6 or (is_low_precision(dtype) and 0 < n <= LARGEST):
        return lax.integer_pow(x, n)
    if is_low_precision(dtype) and -LARGEST <= n < 0:
        return lax.integer_pow(1 / x, -n)
    if n in (-2, -3):  # doubled, so that the divisor is normal wherever the result is finite
        return 2.0**-n / lax.integer_pow(2 * x, -n)
    if 7 <= n <= 9:
        short = _from_half(x, n)
        wide = in_float64(lambda v: lax.integer_pow(v, n), x, otherwise=short)
        return if_feature(Feature.FMA, then=short, otherwise=wide)
    if abs(n) <= (LARGEST if bits(x) == 64 else _LARGEST_FOR_FLOAT32_PAIRS):
        size = _by_pairs(abs(x), n)
    else:
        size = powers.power(abs(x), jnp.full_like(x, float(n)), dtype=dtype)
    general = copysign(size, x) if n % 2 else size
    if abs(n) > LARGEST:
        return general

    def widened(v: Array) -> Array:
        product = lax.integer_pow(v, abs(n))
        return product if n > 0 else 4 / (4 * product).astype(np.float32)

    return in_float64(widened, x, otherwise=general)


def _from_half(x: Array, n: int) -> Array:
    """x^7 to x^9, from a cube or fourth power, corrected for the square's rounding: 3.5 ULP."""
    bound = 2.0 ** (jnp.finfo(x.dtype).maxexp // 5)  # the half is finite there, and the result not
    x = lax.clamp(x.dtype.type(-bound), x, x.dtype.type(bound))
    square = x * x
    error, factor = product_minus(x, x, square), x if n == 7 else square
    half = square * factor
    corrected = mad(error * factor, n // 4 * 2, half)
    return (half * x if n % 2 else half) * corrected


def _by_pairs(x: Array, n: int) -> Array:
    """x^n for x >= 0, on pairs: half a significand, whose products are exact, and the rest."""
    count = abs(n)
    # Then only the last product can overflow, and no infinities cancel.
    x = jnp.minimum(x, 2.0 ** ((jnp.finfo(x.dtype).maxexp + 1) / count))
    base = half = (upper_half(x), x - upper_half(x))
    for digit in f"{count // 2:b}"[1:]:
        half = _renormalized(_product(half, half))
        if digit == "1":
            half = _renormalized(_product(half, base))
    other = _renormalized(_product(half, base)) if count % 2 else half
    # The last product is scaled, or its smaller part would be flushed near the bottom of the range.
    prescale = 2.0 ** bits(x)
    up, down = (jnp.where(x < 1, factor, jnp.ones_like(x)) for factor in (prescale, 1 / prescale))
    high, low = _product((half[0] * up, half[1] * up), other)
    return (high + low) * down if n > 0 else up / (high + low)


def _product(a: Pair, b: Pair) -> Pair:
    low = a[1] * mad(a[0], 2, a[1]) if a is b else mad(a[1], b[0] + b[1], a[0] * b[1])
    return a[0] * b[0], low


def _renormalized(a: Pair) -> Pair:
    high = upper_half(a[0])
    return high, (a[0] - high) + a[1]
