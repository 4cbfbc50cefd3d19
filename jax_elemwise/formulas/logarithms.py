"""Logarithms, and the functions made of one: logit and xlogy."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import transcendental_fits as fits
from jax_elemwise.formulas.activation_parts import horner, is_short
from jax_elemwise.formulas.transcendental_parts import LN2, LOG2E, copysign, full_range_log2
from jax_elemwise.hardware import Native, approx_log2, mad, routed
from jax_elemwise.ops.define import with_derivatives

_LOG10E = math.log10(math.e)
_LIBDEVICE_LOG2 = {4: Native("__nv_log2f", jnp.log2), 8: Native("__nv_log2", jnp.log2)}


def log2_near_one(d: Array, elsewhere: Array) -> Array:
    """log2(1 + d), within 2^-18, given the hardware's value.

    The hardware's error is 2^-22 in absolute terms near 1, so a series takes over there.
    """
    return jnp.where(abs(d) < 1 / 16, d * horner(d, fits.LOG2), elsewhere)


def short_log2(x: Array) -> Array:
    return log2_near_one(x - 1, full_range_log2(x))


@with_derivatives(lambda x, dtype: 1 / x)
def log(x: Array, dtype: np.dtype) -> Array:
    return routed(kernel=short_log2(x) * LN2, xla=lax.log(x)) if is_short(dtype) else lax.log(x)


@with_derivatives(lambda x, dtype: LOG2E / x)
def log2(x: Array, dtype: np.dtype) -> Array:
    kernel = short_log2 if is_short(dtype) else _LIBDEVICE_LOG2[x.dtype.itemsize]
    return routed(kernel=kernel(x), xla=jnp.log2(x))


@with_derivatives(lambda x, dtype: _LOG10E / x)
def log10(x: Array, dtype: np.dtype) -> Array:
    plain = lax.log(x) * _LOG10E
    return routed(kernel=short_log2(x) * math.log10(2), xla=plain) if is_short(dtype) else plain


@with_derivatives(lambda x, dtype: 1 / (1 + x))
def log1p(x: Array, dtype: np.dtype) -> Array:
    return log2_near_one(x, approx_log2(1 + x)) * LN2 if is_short(dtype) else lax.log1p(x)


@with_derivatives(lambda x, dtype: 1 / (x * (1 - x)))
def logit(x: Array, dtype: np.dtype) -> Array:
    centred = mad(x, 2, -1)
    if is_short(dtype):
        # Near 1/2 the logarithms cancel, and logit(x) = 2 arctanh(2x - 1).
        series = centred * horner(centred * centred, (2, 2 / 3, 2 / 5))
        difference = (full_range_log2(x) - approx_log2(1 - x)) * LN2
        return jnp.where(abs(centred) < 1 / 8, series, difference)
    # With m the distance to the nearer end, which is exact, |logit(x)| = log1p((1 - 2m) / m).
    m = jnp.minimum(x, 1 - x)
    tiny = abs(m) < 2.0**-120  # where the quotient might overflow, and 1 is lost in it
    size = lax.log1p(mad(m, -2, 1) / jnp.where(tiny, m * 2.0**64, m))
    size = jnp.where(tiny, mad(jnp.full_like(x, 64), LN2, size), size)
    size = jnp.where(m < 0, np.nan, jnp.where(m == 0, np.inf, size))
    return copysign(size, centred)


@with_derivatives(lambda x, y, dtype: log(y, dtype=dtype), lambda x, y, dtype: x / y)
def xlogy(x: Array, y: Array, dtype: np.dtype) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * log(y, dtype=dtype))
