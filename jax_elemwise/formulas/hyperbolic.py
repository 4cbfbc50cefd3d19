"""The hyperbolic functions and their inverses."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import transcendental_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.exponentials import exp
from jax_elemwise.formulas.logarithms import log2_near_one
from jax_elemwise.formulas.polynomials import horner, odd_series, ratio
from jax_elemwise.formulas.powers import one_minus_square
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import LN2, LOG2E
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.formulas.vector import exponentials as vector
from jax_elemwise.ir.features import Feature, if_feature, variant
from jax_elemwise.ir.intrinsics import (
    approx_exp2,
    approx_log2,
    approx_reciprocal,
    approx_sqrt,
    approx_tanh,
    mad,
)


def _halves(x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """exp(|x|) / 2 and exp(-|x|) / 2. The first is finite a little beyond where exp overflows."""
    if is_low_precision(dtype):
        growing = approx_exp2(mad(abs(x), LOG2E, -1))
        return growing, approx_reciprocal(growing) * 0.25
    large = abs(x) > 64
    power = exp(jnp.where(large, abs(x) - 1, abs(x)), dtype=dtype)
    inverse = approx_reciprocal(power) if dtype == np.float32 else 1 / power
    return power * jnp.where(large, jnp.full_like(x, math.e / 2), 0.5), 0.5 * inverse


@with_derivatives(lambda x, dtype: cosh(x, dtype=dtype))
def sinh(x: Array, dtype: np.dtype) -> Array:
    growing, decaying = _halves(x, dtype)
    if is_low_precision(dtype):
        series = x * mad(x * x, 1 / 6, 1)
        return jnp.where(abs(x) < 1 / 8, series, copysign(growing - decaying, x))
    size = jnp.where(abs(x) < 1, odd_series(x, fits.SINH_TAIL), growing - decaying)
    return copysign(size, x)


@with_derivatives(sinh)
def cosh(x: Array, dtype: np.dtype) -> Array:
    growing, decaying = _halves(x, dtype)
    return jnp.maximum(growing + decaying, 1)


@with_derivatives(lambda x, dtype: -2 * tanh(x, dtype=dtype) * _sech_squared(x, dtype=dtype))
def _sech_squared(x: Array, dtype: np.dtype) -> Array:
    """4e / (1 + e)² with e = exp(-2|x|). Unlike 1 - tanh², it is accurate in the tails."""
    e = exp(-2 * abs(x), dtype=dtype)
    quarter = horner(e, (1 / 4, 1 / 2, 1 / 4))
    return e * approx_reciprocal(quarter) if is_low_precision(dtype) else e / quarter


@with_derivatives(_sech_squared)
def tanh(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        # The hardware's tanh is promised only to 2^-11, which is too loose for float16.
        return jnp.where(abs(x) > 5, copysign(1.0, x), x * ratio(x * x, fits.TANH[2]))
    # The quotient is under 1/2, which damps the errors of the approximate instructions.
    single = dtype == np.float32
    total = (approx_exp2(abs(x) * (2 * LOG2E)) if single else lax.exp(2 * abs(x))) + 1
    far = mad(approx_reciprocal(total) if single else 1 / total, -2, 1)
    size = jnp.where(abs(x) < 0.625, odd_series(x, fits.TANH_TAIL), far)
    result = copysign(size, x)
    return variant(Feature.FAST_DIVISION, vector.tanh, x, otherwise=result)


@with_derivatives(_sech_squared)
def approximate_tanh(x: Array, dtype: np.dtype) -> Array:
    return approx_tanh(x)


def _inverse_root_slope(x: Array, offset: int) -> Array:
    """-x / (x² + offset)^(3/2), with no infinite factor where x is."""
    finite = jnp.clip(x, -(2.0**30), 2.0**30)
    inverse = _inverse_root(x, offset=offset)
    return -finite * _inverse_root(finite, offset=offset) * inverse * inverse


@with_derivatives(_inverse_root_slope)
def _inverse_root(x: Array, offset: int) -> Array:
    """1 / sqrt(x² + offset) for an offset of ±1, even where the square overflows."""
    huge, square = abs(x) > 2.0**30, mad(x, x, 1) if offset > 0 else (x - 1) * (x + 1)
    return 1 / jnp.where(huge, abs(x), lax.sqrt(jnp.where(huge, 1, square)))


def _log2_of_sum(a: Array, b: Array) -> Array:
    """log2(a + b), even if the sum would overflow."""
    # XLA would factor out two equal halves.
    return approx_log2(mad(a, 0.5, -(b * -0.5))) + 1


@with_derivatives(lambda x, dtype: _inverse_root(x, offset=1))
def arcsinh(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.asinh(x)
    root = jnp.minimum(approx_sqrt(mad(x, x, 1)), abs(x) + 1)  # the bound replaces an overflow
    far = copysign(_log2_of_sum(abs(x), root) * LN2, x)
    return jnp.where(abs(x) < 1 / 8, x * mad(x * x, -1 / 6, 1), far)


def _long_arccosh(x: Array) -> Array:
    """Near 1, XLA's own loses over 4 ULP in a logarithm."""
    d = x - 1
    root = lax.sqrt(jnp.where(d < 1, d + d, mad(x, x, -1)))
    near = mad(root, d * horner(d, fits.ARCCOSH_TAIL[x.dtype.itemsize]), root)
    huge = x > 2.0**30
    log = lax.log(jnp.where(huge, x, x + root))
    return jnp.where(d < 1, near, jnp.where(huge, log + LN2, log))


@with_derivatives(lambda x, dtype: _inverse_root(x, offset=-1))
def arccosh(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return if_feature(Feature.STRICT, then=lax.acosh(x), otherwise=_long_arccosh(x))
    # The bound replaces an overflow, and makes the sum negative where x <= -1.
    root = jnp.minimum(approx_sqrt((x - 1) * (x + 1)), x)
    return log2_near_one((x - 1) + root, _log2_of_sum(x, root)) * LN2


@with_derivatives(lambda x, dtype: 1 / one_minus_square(x))
def arctanh(x: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.atanh(x)
    far = (approx_log2(1 + x) - approx_log2(1 - x)) * (LN2 / 2)
    return jnp.where(abs(x) < 1 / 8, x * horner(x * x, (1, 1 / 3, 1 / 5)), far)
