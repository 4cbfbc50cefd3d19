"""The activations built on expm1: elu, selu, celu and the tanh of a sum."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise.formulas import logistic
from jax_elemwise.formulas.derivatives import scaling_by, with_derivatives, with_tangents
from jax_elemwise.formulas.pairs import product_minus, quotient, sum_pair
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import bits, digits, is_low_precision
from jax_elemwise.formulas.scaled_exponentials import (
    DROP,
    HEADROOM,
    HEADROOM_BITS,
    LOG2E,
    cutoff,
    exponential,
    far_exponential,
    limited,
)
from jax_elemwise.formulas.vector import activations as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.ir.intrinsics import approx_exp2, approx_reciprocal, mad

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_FLOOR = 1.7580993408473768599402175208123  # the scale times alpha
# Below this size, z + z^2 / 2 is closer to expm1(z) than the approximate exponential less 1.
_SERIES_BELOW = 2.0**-7


def _times_exp(factor: Array, z: Array, low: Array | None, dtype: np.dtype) -> Array:
    """`factor exp(z + low)` for z of either sign. Only the last step can leave the range."""
    value, drop = far_exponential(z, low, dtype)
    return value * factor * drop


def _expm1_below_zero(x: Array, low: Array | None, dtype: np.dtype) -> Array:
    """expm1(x + low) for x <= 0."""
    if is_low_precision(dtype):
        return jnp.where(x > -_SERIES_BELOW, x * mad(x, 0.5, 1), approx_exp2(x * LOG2E) - 1)
    power = exponential(jnp.maximum(x, -40), low, shift=0)
    return jnp.where(x == 0, x, mad(power.scale, power.fraction, power.scale - 1))


def _elu_curvature(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, 0, _elu_slope(x, alpha, dtype=dtype))


@with_derivatives(
    _elu_curvature, lambda x, alpha, dtype: _elu_curvature(x, jnp.ones_like(x), dtype)
)
def _elu_slope(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, 1, _times_exp(alpha, jnp.minimum(x, 0), None, dtype))


def _elu_alpha_slope(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, 0, elu(x, jnp.ones_like(x), dtype=dtype))


@with_tangents(scaling_by(_elu_slope), scaling_by(_elu_alpha_slope, flat=lambda x, alpha: x > 0))
@on_vector_unit(vector.elu)
def elu(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, x, alpha * _expm1_below_zero(x, None, dtype))


def _selu_slope(x: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, _SELU_SCALE, _elu_slope(x, jnp.full_like(x, _SELU_FLOOR), dtype=dtype))


@with_derivatives(_selu_slope)
def selu(x: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, x * _SELU_SCALE, _expm1_below_zero(x, None, dtype) * _SELU_FLOOR)


def _ratio_pair(x: Array, alpha: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
    """x / alpha, and its rounding error unless the result is of low precision."""
    if is_low_precision(dtype):
        return x * (1 / alpha), None
    z = x * (1 / alpha)
    low = product_minus(z, alpha, x) * -(1 / alpha)
    return z, jnp.where((abs(z) < cutoff(z)) & jnp.isfinite(low), low, 0)


def _celu_curvature(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, 0, _celu_slope(x, alpha, dtype=dtype) / alpha)


def _celu_mixed_curvature(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return -limited(x / alpha) * _celu_curvature(x, alpha, dtype)


@with_derivatives(_celu_curvature, _celu_mixed_curvature)
def _celu_slope(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    return jnp.where(x > 0, 1, _times_exp(jnp.ones_like(x), *_ratio_pair(x, alpha, dtype), dtype))


@with_derivatives(
    _celu_mixed_curvature,
    lambda x, alpha, dtype: -limited(x / alpha) * _celu_mixed_curvature(x, alpha, dtype),
)
def _celu_alpha_slope(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    """(1 - z) exp(z) - 1 with z = x / alpha. That cancels for a small z, which takes its series."""
    z, low = _ratio_pair(x, alpha, dtype)
    terms = [-(k + 1) / math.factorial(k + 2) for k in range(15 if bits(x) == 32 else 24)]
    direct = _times_exp((1 - limited(z)) - (0 if low is None else low), z, low, dtype) - 1
    square = z * z if low is None else mad(z, z, 2 * z * low)
    return jnp.where(x > 0, 0, jnp.where(abs(z) < 1.35, square * horner(z, terms), direct))


@with_derivatives(_celu_slope, _celu_alpha_slope)
def celu(x: Array, alpha: Array, dtype: np.dtype) -> Array:
    """A negative alpha makes z = x / alpha positive, so both signs are covered."""
    z, low = _ratio_pair(x, alpha, dtype)
    if is_low_precision(dtype):
        # Halving the exponent lets a small alpha bring an overflowing exponential back in range.
        root = approx_exp2(z * (LOG2E / 2))
        curved = mad(root * alpha, root, -alpha)
        return jnp.where(x > 0, x, jnp.where(abs(z) < _SERIES_BELOW, x * mad(z, 0.5, 1), curved))
    unit = jnp.where(z > 40, DROP, 1).astype(x.dtype)
    shift = jnp.where(z > 40, -HEADROOM_BITS, 0).astype(x.dtype)
    power = exponential(jnp.clip(z, -40, cutoff(z)), low, shift=shift)
    grown = jnp.where(z > cutoff(z), jnp.inf, mad(power.scale, power.fraction, power.scale - unit))
    curved = alpha * grown * jnp.where(z > 40, HEADROOM, 1).astype(x.dtype)
    return jnp.where((x > 0) | (abs(z) < 2.0 ** -(digits(x) + 1)), x, curved)


def _tanh_slope_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    total, low = sum_pair(a, b)
    return 4 * logistic.sigmoid_slope_of_sum(2 * total, 2 * low, dtype=dtype)


@with_derivatives(_tanh_slope_of_sum, _tanh_slope_of_sum)
@on_vector_unit(vector.tanh_of_sum)
def tanh_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    """tanh|s| = -m / (2 + m) with m = expm1(-2 |s|)."""
    total, low = sum_pair(a, b)
    low = jnp.where(abs(total) < 20, jnp.where(total < 0, low, -low), 0)
    m = _expm1_below_zero(-2 * abs(total), 2 * low, dtype)
    size = m * approx_reciprocal(m + 2) if is_low_precision(dtype) else quotient(m, 2, m)
    return jnp.copysign(size, total)
