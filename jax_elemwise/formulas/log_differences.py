"""log(1 - exp(-x)), by the two forms that do not cancel (Mächler, 2012)."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.exponentials import exp, expm1
from jax_elemwise.formulas.logarithms import log, log1p
from jax_elemwise.formulas.pairs import reciprocal
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import LN2, exponential
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import approx_log2, mad, rare


def _is_extreme(x: Array) -> Array:
    return ~((x > 2.0**-60) & (x < 700))


def _curvature(x: Array, dtype: np.dtype) -> Array:
    slope = _slope(x, dtype=dtype)
    return -slope * (1 + slope)


@with_derivatives(_curvature)
def _slope(x: Array, dtype: np.dtype) -> Array:
    general = 1 / expm1(x, dtype=dtype)
    if dtype != np.float64:
        return general
    power = exponential(x, shift=0)
    usual = reciprocal(mad(power.scale, power.fraction, power.scale - 1))
    short = rare(_is_extreme(x), cold=general, hot=usual)
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)


def _low_precision_log1mexp(x: Array, e: Array) -> Array:
    """log(1 - e) for e = exp(-x). Where that cancels, it is log(x) - x / 2, or -e - e² / 2."""
    near = x < 2.0**-7
    # The factor keeps a subnormal operand out of the logarithm.
    log2 = approx_log2(jnp.where(near, x * 2.0**24, 1 - e))
    value = mad(log2, LN2, jnp.where(near, mad(x, -0.5, -24 * LN2), 0))
    return jnp.where(e < 2.0**-7, e * mad(e, -0.5, -1), value)


@with_derivatives(_slope)
def log1mexp(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        return _low_precision_log1mexp(x, exp(-x, dtype=dtype))
    is_near, small, e = x < math.log(2), -expm1(-x, dtype=dtype), exp(-x, dtype=dtype)
    general = jnp.where(is_near, log(small, dtype=dtype), log1p(-e, dtype=dtype))
    if dtype == np.float64:  # one exponential serves both forms, while it is a normal number
        power = exponential(-x, shift=0)
        usual = power.value, mad(-power.scale, power.fraction, 1 - power.scale)
        outside = _is_extreme(x)
        e, small = (rare(outside, cold=a, hot=b) for a, b in zip((e, small), usual, strict=True))
    # One logarithm serves both forms. With u = 1 - e as rounded, and d what the rounding lost,
    # log(u + d) = log(u) + d / u, and 1 + e is close enough to 1 / u.
    u = 1 - e
    lost = (1 - u) - e
    shared = log(jnp.where(is_near, small, u), dtype=dtype)
    shared = jnp.where(is_near, shared, copysign(mad(lost, 1 + e, shared), -e))
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=shared, otherwise=general)
