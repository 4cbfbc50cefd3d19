"""exp, exp2 and expm1, and the Gaussian that the error functions need."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import activation_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.pairs import upper_half
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import (
    DROP,
    HEADROOM_BITS,
    LN2,
    LOG2E,
    Exponential,
    cutoff,
    exponential,
)
from jax_elemwise.formulas.significands import power_of_two
from jax_elemwise.formulas.vector import exponentials as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.ir.features import Feature, if_feature, variant
from jax_elemwise.ir.intrinsics import approx_exp2, mad


def _single_exp(x: Array) -> Array:
    """exp(x) in float32. A GPU's own rests on an instruction that may be 4.5 ULP off."""
    negative, one = x < 0, jnp.ones_like(x)
    scaled = exponential(jnp.clip(x, -105, 89), shift=jnp.where(negative, 64, -one))
    return scaled.value * jnp.where(negative, 2.0**-64, 2 * one)


@with_derivatives(lambda x, dtype: exp(x, dtype=dtype))
@on_vector_unit(vector.exp)
def exp(x: Array, dtype: np.dtype) -> Array:
    if dtype == np.float64:
        return lax.exp(x)
    if is_low_precision(dtype):  # rounding the product costs up to 2^-17 of the result
        return if_feature(Feature.STRICT, then=approx_exp2(x * LOG2E), otherwise=lax.exp(x))
    return if_feature(Feature.VECTOR_MATH, then=lax.exp(x), otherwise=_single_exp(x))


def _next_exp2_derivative(x: Array, dtype: np.dtype, flush: bool = False, order: int = 0) -> Array:
    return _exp2_derivative(x, dtype=dtype, flush=flush, order=order + 1)


@with_derivatives(_next_exp2_derivative)
def _exp2_derivative(x: Array, dtype: np.dtype, flush: bool, order: int) -> Array:
    """ln(2)^order 2^x, which is finite a little beyond where 2^x overflows."""
    if is_low_precision(dtype):
        return approx_exp2(x + order * math.log2(LN2))
    large, factor = x > 64, jnp.full_like(x, LN2**order)
    power = exp2(jnp.where(large, x - order, x), dtype=dtype, flush=flush)
    return power * jnp.where(large, (2 * LN2) ** order, factor)


@with_derivatives(_next_exp2_derivative)
def exp2(x: Array, dtype: np.dtype, flush: bool = False) -> Array:
    if is_low_precision(
        dtype
    ):  # by way of `exp`, the smallest power could fall short and be flushed
        return variant(Feature.VECTOR_MATH, vector.approximate_exp2, x, otherwise=approx_exp2(x))
    # XLA computes exp(x ln 2), which magnifies the product's rounding error by x.
    info = jnp.finfo(x.dtype)
    bounded = jnp.clip(x, info.minexp - 60, info.maxexp)
    whole, negative = jnp.rint(bounded), x < 0
    r = bounded - whole
    size = mad(r, horner(r, fits.EXP2M1[x.dtype.itemsize]), 1)
    scaled = size * power_of_two(whole + jnp.where(negative, 64, -1), x.dtype)
    result = scaled * jnp.where(negative, 2.0**-64, jnp.full_like(x, 2))
    if not flush:
        return result
    # Past a power of two, the instruction's 2 ULP would be twice as large.
    ceiling = power_of_two(jnp.ceil(jnp.maximum(bounded, -127)), x.dtype)
    return if_feature(
        Feature.SPECIAL_FUNCTION_UNIT,
        then=jnp.minimum(approx_exp2(x), ceiling),
        otherwise=jnp.where(x < -126, 0, result),
    )


@with_derivatives(exp)
def expm1(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        # Subtracting 1 loses at most four bits. Closer to zero, the series is within 2^-16.
        series = x * horner(x, (1, 1 / 2, 1 / 6))
        return jnp.where(abs(x) < 1 / 16, series, approx_exp2(x * LOG2E) - 1)
    # Half of exp(x) has a finite power of two wherever the result is finite.
    half = exponential(jnp.clip(x, -40, math.log(jnp.finfo(x.dtype).max) + 0.1), shift=-1)
    return jnp.where(abs(x) < 2.0**-60, x, 2 * mad(half.scale, half.fraction, half.scale - 0.5))


def gaussian_times(factor: Array | float, x: Array, dtype: np.dtype, rate: float = 1) -> Array:
    """`factor exp(-rate x²)`, for a rate of 1 or 1/2."""
    if is_low_precision(dtype):
        return approx_exp2(x * x * (-rate * LOG2E)) * factor
    return scaled_gaussian_times(factor, x, rate) * DROP


def scaled_gaussian_times(factor: Array | float, x: Array, rate: float = 1) -> Array:
    """`HEADROOM` times the same, in full precision."""
    gaussian = exp_of_square(jnp.minimum(abs(x), (cutoff(x) / rate) ** 0.5), -rate)
    return gaussian.times(jnp.asarray(factor, x.dtype))


def exp_of_square(a: Array, rate: float, shift: int = HEADROOM_BITS) -> Exponential:
    """`2^shift exp(rate a²)`, without the rounding error of a², which `exp` would magnify."""
    high = upper_half(a)
    scaled = -high if rate == -1 else rate * high
    low = (high - a) * (high + a)
    return exponential(scaled * high, low if rate == -1 else -rate * low, shift=shift)
