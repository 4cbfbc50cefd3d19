"""logaddexp and logaddexp2, as `larger + log1p(base^(smaller - larger))`.

The two terms cancel where the powers add up to about 1. A float32 or float64 result is then
accurate only relative to the larger operand. A narrower one is recomputed with extra digits.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise.formulas import transcendental_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.exponentials import exp, exp2
from jax_elemwise.formulas.logarithms import log1p_below_one, log2_near_one
from jax_elemwise.formulas.pairs import sum_pair
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import LN2, LOG2E
from jax_elemwise.formulas.significands import power_of_two
from jax_elemwise.formulas.vector import activations as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.ir.intrinsics import approx_log2, full_range_exp2, mad, rare

# ln 2 in 9 bits, so that its product with an exponent or a 16-bit float is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = LN2 - _LN2_HIGH


def _ordered(a: Array, b: Array) -> tuple[Array, Array]:
    return jnp.maximum(a, b), jnp.minimum(a, b)


def _odds(a: Array, b: Array, dtype: np.dtype, base: float) -> Array:
    """The smaller power over the larger. Equal infinities count as any other equal pair."""
    if is_low_precision(dtype):
        return full_range_exp2(jnp.where(a == b, 0, abs(a - b)) * -math.log2(base))
    larger, smaller = _ordered(a, b)
    gap, lost = sum_pair(smaller, -larger)
    power = exp2(gap, dtype=dtype) if base == 2 else exp(gap, dtype=dtype)
    return jnp.where(a == b, 1, mad(power, jnp.clip(lost, -1, 1) * math.log(base), power))


def _spread(a: Array, b: Array, dtype: np.dtype, base: float) -> Array:
    return _share(a, b, dtype=dtype, base=base) * _share(b, a, dtype=dtype, base=base)


@with_derivatives(
    lambda a, b, dtype, base: _spread(a, b, dtype, base) * math.log(base),
    lambda a, b, dtype, base: _spread(a, b, dtype, base) * -math.log(base),
)
def _share(a: Array, b: Array, dtype: np.dtype, base: float) -> Array:
    """The first power's part of the sum."""
    odds = _odds(a, b, dtype, base)
    return jnp.where(a > b, 1, odds) / (1 + odds)


@with_derivatives(_share, lambda a, b, **static: _share(b, a, **static))
def log_sum(a: Array, b: Array, dtype: np.dtype, base: float) -> Array:
    if not is_low_precision(dtype):
        return _long_sum(a, b, dtype, base) if base == 2 else _natural_sum(a, b, dtype=dtype)
    larger, smaller = _ordered(a, b)
    odds = _odds(a, b, dtype, base)
    result = mad(log2_near_one(odds, approx_log2(1 + odds)), 1 / math.log2(base), larger)
    # The error so far is under 2^-21 in absolute terms, and under 2^-17 of `larger` where that
    # is the smaller bound. It has to stay under half an ULP of the result.
    ulp = 2.0 ** -(jnp.finfo(dtype).nmant + 1)
    cancelled = abs(result) < jnp.minimum(larger * -16, 1) * (0.8 * 2.0**-20 / ulp)
    return rare(cancelled, cold=_near_zero(larger, smaller, base), hot=result)


def _long_sum(a: Array, b: Array, dtype: np.dtype, base: float) -> Array:
    return _from_odds(jnp.maximum(a, b), _odds(a, b, dtype, base), dtype, base)


def of_exact_gap(a: Array, b: Array, dtype: np.dtype, base: float) -> Array:
    """`log_sum` in float32 or float64, for operands whose difference is finite and not rounded."""
    odds = (exp2 if base == 2 else exp)(-abs(a - b), dtype=dtype)
    return _from_odds(jnp.maximum(a, b), odds, dtype, base)


def _from_odds(larger: Array, odds: Array, dtype: np.dtype, base: float) -> Array:
    return mad(log1p_below_one(odds, odds, dtype), 1 / math.log(base), larger)


@on_vector_unit(vector.logaddexp)
def _natural_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    return _long_sum(a, b, dtype, math.e)


def _near_zero(larger: Array, smaller: Array, base: float) -> Array:
    """log1p(base^larger + base^smaller - 1), for a sum within 2^-9 of 1.

    The leading terms of the two powers have few bits, so that they cancel without error.
    """
    (p, r, q), (p2, r2, q2) = _power_terms(larger, base), _power_terms(smaller, base)
    excess = (mad(p, r, p - 1) + p2 + p2 * r2) + mad(p, q, p2 * q2)
    return excess * horner(excess, (1, -1 / 2, 1 / 3)) * (1 / math.log(base))


def _power_terms(x: Array, base: float) -> tuple[Array, Array, Array]:
    """A power of two p, an exact r and a small q, with base^x = p (1 + r + q)."""
    n = jnp.rint(x if base == 2 else x * LOG2E)
    if base == 2:
        r, low = (x - n) * _LN2_HIGH, (x - n) * _LN2_LOW
    else:
        r, low = mad(n, -_LN2_HIGH, x), n * -_LN2_LOW
    whole = r + low
    q = mad(whole * whole, horner(whole, fits.EXP_TAIL[4]), low)
    return power_of_two(jnp.clip(n, -127, 0), x.dtype), r, q
