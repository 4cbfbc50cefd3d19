"""The activations that need no exponential: piecewise, rational, or with a square root."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import scaling_by, with_derivatives, with_tangents
from jax_elemwise.formulas.pairs import product_minus, quotient_by_products, sum_pair, upper_half
from jax_elemwise.formulas.precision import digits, is_low_precision
from jax_elemwise.ir.dtypes import signed
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import approx_reciprocal, approx_sqrt, mad, rare, saturated_mad


def _divide(a: Array | float, b: Array, dtype: np.dtype) -> Array:
    """a / b, for 2^-126 <= b <= 2^126."""
    return a * approx_reciprocal(b) if is_low_precision(dtype) else a / b


@with_tangents(lambda tangent, x, dtype: jnp.where(abs(x) < 3, tangent * (1 / 6), 0))
def hard_sigmoid(x: Array, dtype: np.dtype) -> Array:
    """The sum comes first, because it is exact near -3."""
    return (jnp.clip(x, -3, 3) + 3) * (1 / 6)


def _hard_swish_slope(x: Array, dtype: np.dtype) -> Array:
    return jnp.where(x >= 3, 1, jnp.where(x <= -3, 0, (x + 1.5) * (1 / 3)))


@with_derivatives(_hard_swish_slope)
def hard_swish(x: Array, dtype: np.dtype) -> Array:
    return jnp.maximum(x, -3) * hard_sigmoid(x, dtype=dtype)


def _hard_swish_slope_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    total, low = sum_pair(a, b)
    inside = ((total + 1.5) + low) * (1 / 3)
    return jnp.where(total - 3 >= -low, 1, jnp.where(total + 3 <= -low, 0, inside))


@with_derivatives(_hard_swish_slope_of_sum, _hard_swish_slope_of_sum)
def hard_swish_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    """Near -3 the result is as small as the sum's rounding error, which is therefore kept."""
    total, low = sum_pair(a, b)
    return jnp.maximum(total, -3) * (jnp.clip((total + 3) + low, 0, 6) * (1 / 6))


@with_derivatives(lambda x, dtype: jnp.where(abs(x) == 1, 0.25, (abs(x) < 1).astype(x.dtype) * 0.5))
def sparse_sigmoid(x: Array, dtype: np.dtype) -> Array:
    general = jnp.clip(mad(x, 0.5, 0.5), 0, 1)
    if x.dtype != np.float32:
        return general
    short = lax.max(saturated_mad(x, 0.5, 0.5), -abs(x))  # the maximum brings back a NaN
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)


def _sparse_plus_slope(x: Array, dtype: np.dtype) -> Array:
    return jnp.where(abs(x) >= 1, 1, (x + 1) * 0.5)


@with_tangents(scaling_by(_sparse_plus_slope, flat=lambda x: x <= -1))
def sparse_plus(x: Array, dtype: np.dtype) -> Array:
    general = jnp.where(x <= -1, 0, jnp.where(x >= 1, x, lax.square(mad(x, 0.5, 0.5))))
    if x.dtype == np.float32:
        return general
    # A GPU selects half a float64 at a time. This sum is max((x + 1) / 2, 0), with no selection.
    quarter = mad(x, 0.25, 0.25)
    curved = lax.square(quarter + abs(quarter))
    short = rare(x == -np.inf, cold=general, hot=jnp.where(x >= 1, x, curved))
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)


def _soft_sign_curvature(x: Array, dtype: np.dtype) -> Array:
    return jnp.where(x < 0, 2, -2) * _soft_sign_slope(x, dtype=dtype) / (1 + abs(x))


@with_derivatives(_soft_sign_curvature)
def _soft_sign_slope(x: Array, dtype: np.dtype) -> Array:
    return _divide(1, mad(abs(x), abs(x) + 2, 1), dtype)


@with_derivatives(_soft_sign_slope)
def soft_sign(x: Array, dtype: np.dtype) -> Array:
    x = jnp.clip(x, -(2.0**60), 2.0**60)
    return _divide(x, 1 + abs(x), dtype)


def _normalized(x: Array, b: Array) -> tuple[Array, Array, Array]:
    """A power of two near max(|x|, sqrt|b|), its reciprocal, and |x| in that unit.

    In this unit x^2 + b neither overflows nor underflows.
    """
    info, word = jnp.finfo(x.dtype), signed(x.dtype)
    size = jnp.clip(jnp.maximum(abs(x), lax.sqrt(abs(b))), info.tiny, 1 / info.tiny)
    exponent = lax.bitcast_convert_type(size, word) & word.type(-1 << info.nmant)
    opposite = word.type(2 * (info.maxexp - 1) << info.nmant) - exponent
    unit, inverse = (lax.bitcast_convert_type(n, x.dtype) for n in (exponent, opposite))
    return unit, inverse, jnp.where(x < 0, -x, x) * inverse


def _root(square: Array, dtype: np.dtype) -> Array:
    return approx_sqrt(square) if is_low_precision(dtype) else lax.sqrt(square)


def _over_root(x: Array, b: Array) -> tuple[Array, Array, Array]:
    """1 / root, x / root and b / root^2, with root = sqrt(x^2 + b); their limits at infinity."""
    _, inverse, a = _normalized(x, b)
    inverse_or_zero = jnp.where(jnp.isinf(x) | (b == np.inf), 0, inverse)
    a, b = jnp.minimum(a, 4), jnp.minimum(b * inverse * inverse, 4)
    square = mad(a, a, b)
    root = lax.sqrt(square)
    return inverse_or_zero / root, jnp.where(x < 0, -a, a) / root, b / square


def _squareplus_curvature(x: Array, b: Array, dtype: np.dtype) -> Array:
    inverse, _, share = _over_root(x, b)
    return 0.5 * share * inverse


def _squareplus_mixed_curvature(x: Array, b: Array, dtype: np.dtype) -> Array:
    inverse, share, _ = _over_root(x, b)
    return -0.25 * share * inverse * inverse


def _squareplus_b_curvature(x: Array, b: Array, dtype: np.dtype) -> Array:
    return -((0.5 * _over_root(x, b)[0]) ** 3)


@with_derivatives(_squareplus_curvature, _squareplus_mixed_curvature)
def _squareplus_slope(x: Array, b: Array, dtype: np.dtype) -> Array:
    """At -a it is b / (2 root (root + a)), with root = sqrt(a^2 + b); at a, one minus that."""
    _, inverse, a = _normalized(x, b)
    a, b = jnp.minimum(a, 4), jnp.minimum(b * inverse * inverse, 4)
    square = mad(a, a, b)
    tail = 0.5 * _divide(b, mad(a, _root(square, dtype), square), dtype)
    return jnp.where(x < 0, tail, 1 - tail)


@with_derivatives(_squareplus_mixed_curvature, _squareplus_b_curvature)
def _squareplus_b_slope(x: Array, b: Array, dtype: np.dtype) -> Array:
    _, inverse, a = _normalized(x, b)
    return _divide(0.25, _root(mad(a, a, b * inverse * inverse), dtype), dtype) * inverse


@with_derivatives(_squareplus_slope, _squareplus_b_slope)
def squareplus(x: Array, b: Array, dtype: np.dtype) -> Array:
    """(root + a) / 2 at a. At -a the difference would cancel, and b / (2 (root + a)) does not."""
    unit, inverse, a = _normalized(x, b)
    total = a + _root(mad(a, a, b * inverse * inverse), dtype)
    scaled = jnp.where(x < 0, 0.5 * _divide(b * inverse, total, dtype), 0.5 * total * unit)
    # A vector unit skips the scaling while the square is far from both ends of the range.
    square = mad(x, x, b)
    total = abs(x) + lax.sqrt(square)
    ordinary = (square > 2.0**-100) & (square < 2.0**100)
    # Roots and quotients queue for one unit, which in float64 is slower than memory.
    tail = quotient_by_products(b, total) if x.dtype == np.float64 else b / total
    quick = rare(~ordinary, cold=scaled, hot=0.5 * jnp.where(x < 0, tail, total))
    fused = if_feature(Feature.FMA, then=quick, otherwise=scaled)
    return if_feature(Feature.FAST_DIVISION, then=fused, otherwise=scaled)


def _bounded(x: Array) -> Array:
    return jnp.clip(x, -(2.0**31), 2.0**31)


def _fast_tanh_curvature(x: Array, dtype: np.dtype) -> Array:
    """2 w w', with w' = -8 x / (3 + x^2)^2."""
    inverse = 1 / (3 + x * x)
    x = jnp.clip(x, -jnp.finfo(x.dtype).max, jnp.finfo(x.dtype).max)
    return -16 * (4 * inverse - 1 / 3) * (x * inverse) * inverse


@with_derivatives(_fast_tanh_curvature)
def _fast_tanh_slope(x: Array, dtype: np.dtype) -> Array:
    """w^2, with w = (9 - x^2) / (9 + 3 x^2)."""
    x = _bounded(x)
    divisor = mad(3 * x, x, 9)
    w = _divide((3 - x) * (3 + x), divisor, dtype)
    if is_low_precision(dtype):
        return w * w
    # Squaring would double five roundings. On a coarse grid, w has an exact residual and square.
    grid = 2.0 ** (digits(x) // 2 - 2)
    w = lax.round(w * grid, lax.RoundingMethod.TO_NEAREST_EVEN) * (1 / grid)
    high, weight = upper_half(x * x), mad(w, 3, 1)
    residual = mad(-high, weight, 9 * (1 - w)) - product_minus(x, x, high) * weight
    rest = residual / divisor
    return mad(w, w, rest * mad(w, 2, rest))


@with_derivatives(_fast_tanh_slope)
def fast_tanh(x: Array, dtype: np.dtype) -> Array:
    """x (1/9 + 8 / (9 + 3 x^2)), which does not overflow."""
    return x * (_divide(8, mad(3 * x, x, 9), dtype) + 1 / 9)
