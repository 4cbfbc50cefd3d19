"""The circular functions and their inverses."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import transcendental_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.polynomials import horner, odd_series
from jax_elemwise.formulas.powers import one_minus_square, scaled_squares
from jax_elemwise.formulas.precision import ROUNDER, is_low_precision
from jax_elemwise.formulas.significands import bits_of, copysign, flipped
from jax_elemwise.ir.features import Feature, if_feature, in_float64
from jax_elemwise.ir.intrinsics import approx_reciprocal, approx_sqrt, mad, rare

# Three float32 values that add up to π within 2^-70. All are positive, which keeps the sign of -0.
_PI_PARTS = tuple(map(float.fromhex, ("0x1.921fb4p+1", "0x1.4442d0p-23", "0x1.846988p-47")))
# Up to here the rounded quotient by π is close enough for the fits. It covers all of float16.
_REDUCIBLE = 2.0**18


def _minus_multiple_of_pi(x: Array, count: Array, unit: float = 1) -> Array:
    for part in _PI_PARTS:
        x = mad(count, -part * unit, x)
    return x


def _low_precision_sine(r: Array, shifted: Array) -> Array:
    """sin(r + nπ) for |r| < 1.6, given n + `ROUNDER`. The fit may not overshoot 1."""
    sine = jnp.clip(r * horner(r * r, fits.SIN[2]), -1, 1)
    return flipped(sine, bits_of(shifted) << 31)


def _within_reach(x: Array, rough: Array, general: Callable[[Array], Array]) -> Array:
    """`rough` in a kernel. XLA would compute both, and may not fuse the range reduction."""
    return if_feature(
        Feature.FMA,
        then=rare(abs(x) > _REDUCIBLE, cold=general(x), hot=rough),
        otherwise=general(x),
    )


@with_derivatives(lambda x, dtype: cos(x, dtype=dtype))
def sin(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.sin(x)
    shifted = mad(x, 1 / math.pi, ROUNDER)
    r = _minus_multiple_of_pi(x, shifted - ROUNDER)
    return _within_reach(x, _low_precision_sine(r, shifted), lax.sin)


@with_derivatives(lambda x, dtype: -sin(x, dtype=dtype))
def cos(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.cos(x)
    # cos(r + (n - 1/2)π) = sin(r + nπ)
    shifted = mad(x, 1 / math.pi, 0.5) + ROUNDER
    r = _minus_multiple_of_pi(x, (shifted - ROUNDER) - 0.5)
    return _within_reach(x, _low_precision_sine(r, shifted), lax.cos)


def _secant_squared(x: Array) -> Array:
    cosine = lax.cos(x)
    return 1 / (cosine * cosine)


@with_derivatives(lambda x, dtype: 2 * tan(x, dtype=dtype) * _tan_slope(x, dtype=dtype))
def _tan_slope(x: Array, dtype: np.dtype) -> Array:
    tangent, cosine = tan(x, dtype=dtype), cos(x, dtype=dtype)
    plain = mad(tangent, tangent, 1)
    if is_low_precision(dtype):
        return plain
    # Squaring doubles an error, which takes libdevice's float32 functions past 4 ULP.
    if dtype == np.float32:
        needed = {Feature.SLOW_FLOAT64, Feature.STRICT}
        return in_float64(_secant_squared, x, otherwise=plain, where=needed)
    # Its cosine has the smaller error where the tangent is large.
    square = cosine * cosine
    secant = 1 / square
    secant = mad(mad(cosine, -cosine, square) * secant, secant, secant)
    return if_feature(
        Feature.FMA, then=jnp.where(abs(tangent) < 1.25, plain, secant), otherwise=plain
    )


@with_derivatives(_tan_slope)
def tan(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.tan(x)
    # tan(r + nπ/2) is tan(r) for an even n, and -1 / tan(r) for an odd one.
    shifted = mad(x, 2 / math.pi, ROUNDER)
    r = _minus_multiple_of_pi(x, shifted - ROUNDER, unit=0.5)
    tangent = r * horner(r * r, fits.TAN[2])
    rough = jnp.where(bits_of(shifted) & 1 == 0, tangent, approx_reciprocal(-tangent))
    return _within_reach(x, rough, lax.tan)


def _arcsin_slope(x: Array, dtype: np.dtype) -> Array:
    return 1 / lax.sqrt(one_minus_square(x))


def _low_precision_arccos_of_size(x: Array) -> Array:
    return approx_sqrt(1 - abs(x)) * horner(abs(x), fits.ARCCOS[2])


@with_derivatives(_arcsin_slope)
def arcsin(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.asin(x)
    far = copysign(math.pi / 2 - _low_precision_arccos_of_size(x), x)
    return jnp.where(abs(x) < 1 / 8, x * mad(x * x, 1 / 6, 1), far)


@with_derivatives(lambda x, dtype: -_arcsin_slope(x, dtype))
def arccos(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.acos(x)
    angle = _low_precision_arccos_of_size(x)
    return jnp.where(x < 0, math.pi - angle, angle)


def _arctan_curvature(x: Array, dtype: np.dtype) -> Array:
    slope = _arctan_slope(x, dtype=dtype)
    return -2 * (jnp.where(slope == 0, 0, x) * slope * slope)


@with_derivatives(_arctan_curvature)
def _arctan_slope(x: Array, dtype: np.dtype) -> Array:
    return 1 / mad(x, x, 1)


@with_derivatives(_arctan_slope)
def arctan(x: Array, dtype: np.dtype) -> Array:
    # arctan(a) = π/2 - arctan(1 / a)
    a = abs(x)
    if is_low_precision(dtype):
        t = jnp.minimum(a, approx_reciprocal(a))
        angle = t * horner(t * t, fits.ARCTAN[2])
        return copysign(jnp.where(a > 1, math.pi / 2 - angle, angle), x)
    angle = odd_series(jnp.minimum(a, 1 / a), fits.ARCTAN_TAIL)
    portable = copysign(jnp.where(a > 1, math.pi / 2 - angle, angle), x)
    return if_feature(Feature.STRICT, then=lax.atan(x), otherwise=portable)


def _over_squares(x: Array, y: Array) -> Array:
    """x / (x² + y²)"""
    squares, scale, _ = scaled_squares(x, y)
    return jnp.where(jnp.isinf(x) & (abs(y) < np.inf), 0, x * scale / squares * scale)


@with_derivatives(lambda y, x, dtype: _over_squares(x, y), lambda y, x, dtype: -_over_squares(y, x))
def arctan2(y: Array, x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.atan2(y, x)
    larger = jnp.maximum(abs(x), abs(y))
    t = jnp.minimum(abs(x), abs(y)) * approx_reciprocal(larger)
    angle = t * horner(t * t, fits.ARCTAN[2])
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = copysign(jnp.where(x < 0, math.pi - angle, angle), y)
    extreme = (larger < 2.0**-126) | (larger > 2.0**126)  # the reciprocal would be flushed
    return if_feature(
        Feature.FMA, then=rare(extreme, cold=lax.atan2(y, x), hot=angle), otherwise=lax.atan2(y, x)
    )
