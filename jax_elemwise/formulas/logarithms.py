"""Logarithms, and the functions made of one: logit and xlogy."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import activation_fits
from jax_elemwise.formulas import transcendental_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner, odd_series
from jax_elemwise.formulas.precision import digits, is_low_precision
from jax_elemwise.formulas.scaled_exponentials import EXACT_LN2, EXACT_LN10, LN2, LOG2E
from jax_elemwise.formulas.significands import bits_of, power_of_two
from jax_elemwise.formulas.vector import logarithms as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.features import Feature, if_feature, variant
from jax_elemwise.ir.intrinsics import approx_log2, full_range_log2, mad

_LOG10E = math.log10(math.e)


def log2_near_one(d: Array, elsewhere: Array) -> Array:
    """log2(1 + d), within 2^-18, given the hardware's value.

    The hardware's error is 2^-22 in absolute terms near 1, so a series takes over there.
    """
    return jnp.where(abs(d) < 1 / 16, d * horner(d, fits.LOG2[2]), elsewhere)


def low_precision_log2(x: Array, dtype: np.dtype) -> Array:
    """log2(x) within 2^-17, which leaves room for `power` to magnify the error.

    For float8 the hardware's absolute error will do, so the result at 1 need not be 0.
    """
    if dtype.itemsize == 1:
        return approx_log2(x)
    d = x - 1
    return jnp.where(abs(d) < 1 / 32, d * horner(d, fits.LOG2_CLOSE[2]), _hardware_log2(x, dtype))


def _hardware_log2(x: Array, dtype: np.dtype) -> Array:
    """Keeps subnormals only for bfloat16, the one narrow type that reaches those of float32."""
    return full_range_log2(x) if dtype == jnp.bfloat16 else approx_log2(x)


def _low_precision_log(d: Array, log2: Array, dtype: np.dtype, unit: float = 1) -> Array:
    """`unit log(1 + d)`, given the hardware's log2, whose error near 1 is only absolute."""
    if dtype == jnp.bfloat16:  # within 2^-11, where 2^-9 would do
        return jnp.where(abs(d) < 2.0**-11, d * unit, log2 * (unit * LN2))
    return jnp.where(abs(d) < 2.0**-7, d * mad(d, -unit / 2, unit), log2 * (unit * LN2))


def _log(x: Array, dtype: np.dtype, unit: float) -> Array:
    """`unit log(x)`, for a low-precision result."""
    rough = _low_precision_log(x - 1, _hardware_log2(x, dtype), dtype, unit)
    return variant(Feature.VECTOR_MATH, lambda v: lax.log(v) * unit, x, otherwise=rough)


@with_derivatives(lambda x, dtype: 1 / x)
def one_plus_log(x: Array, dtype: np.dtype) -> Array:
    """The sum cancels near 1 / e, where a 16-bit result needs more than the hardware's digits."""
    general = 1 + log(x, dtype=x.dtype)
    if not is_low_precision(dtype):
        return general
    zero = float(np.float32(1 / math.e))
    d = mad(x - zero, math.e, zero * math.e - 1)
    short = _low_precision_log(d, _hardware_log2(x, dtype) + LOG2E, dtype)
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)


def log1p_below_one(scaled: Array, e: Array, dtype: np.dtype) -> Array:
    """log1p(e) on [0, 1], times the power of two `scaled / e`.

    It is a polynomial because the approximate logarithm's error near 1 is only absolute.
    """
    if is_low_precision(dtype):
        return scaled * horner(e, (1, *activation_fits.LOG1P[2]))
    return mad(scaled, e * horner(e, activation_fits.LOG1P[e.dtype.itemsize]), scaled)


@with_derivatives(lambda x: 1 / (1 + x))
def precise_log1p(x: Array) -> Array:
    """For a formula with no bits to spare. XLA's own is over 2 ULP off."""
    total = 1 + x
    lost = jnp.where(abs(x - 1) < 2.0**20, x - (total - 1), 0)
    portable = jnp.where(total == 1, x, lax.log(total) + lost / jnp.maximum(total, 0.25))
    return if_feature(Feature.STRICT, then=lax.log1p(x), otherwise=portable)


@with_derivatives(lambda x, dtype: 1 / x)
@on_vector_unit(vector.log)
def log(x: Array, dtype: np.dtype) -> Array:
    return _log(x, dtype, 1) if is_low_precision(dtype) else lax.log(x)


def _nearest_exponent(a: Array) -> Array:
    """The k for which a / 2^k lies between √½ and √2."""
    exponent = (bits_of(a) - bits_of(jnp.full_like(a, math.sqrt(0.5)))) >> jnp.finfo(a.dtype).nmant
    return exponent.astype(np.int32)


def _long_log10(x: Array) -> Array:
    """From x = 2^k m. The error in log(m) is too small to move a power of ten off its integer.

    m is what the logarithm must see of a zero, an infinity, or a negative or subnormal number.
    """
    lowest = jnp.finfo(x.dtype).minexp
    k = jnp.clip(_nearest_exponent(abs(x)), lowest, -lowest)
    return _log10_of_parts(k, x * power_of_two(-k, x.dtype))


def _log10_of_parts(k: Array, m: Array) -> Array:
    rest, whole = lax.log(m), k.astype(m.dtype)
    high, low = split_constant(EXACT_LN2 / EXACT_LN10, digits(m) // 2)
    return mad(whole, high, mad(rest, _LOG10E, whole * low))


@with_derivatives(lambda x, dtype: LOG2E / x)
@on_vector_unit(vector.log2)
def log2(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        return _log(x, dtype, LOG2E)
    near = if_feature(Feature.STRICT, then=intrinsics.log2(x), otherwise=lax.log(x) * LOG2E)
    # A power of two has no fraction bits, or only one if it is subnormal.
    word, fraction = bits_of(x), (1 << digits(x) - 1) - 1
    power = word & jnp.where(word > fraction, fraction, word - 1) == 0
    exact = jnp.where(power, lax.round(near, lax.RoundingMethod.TO_NEAREST_EVEN), near)
    # libdevice's float32 function is exact there as it is.
    return exact if dtype == np.float64 else if_feature(Feature.STRICT, then=near, otherwise=exact)


@with_derivatives(lambda x, dtype: _LOG10E / x)
@on_vector_unit(vector.log10)
def log10(x: Array, dtype: np.dtype) -> Array:
    return _log(x, dtype, _LOG10E) if is_low_precision(dtype) else _long_log10(x)


@on_vector_unit(vector.log10)
def log10_of_integer(x: Array, dtype: np.dtype) -> Array:
    """An integer's exponent needs no limit. The k of a zero or a negative one does not matter."""
    k = _nearest_exponent(jnp.maximum(x, 1))
    return _log10_of_parts(k, x * power_of_two(-k, x.dtype))


@with_derivatives(lambda x, dtype: 1 / (1 + x))
@on_vector_unit(vector.log1p)
def log1p(x: Array, dtype: np.dtype) -> Array:
    return (
        _low_precision_log(x, approx_log2(1 + x), dtype)
        if is_low_precision(dtype)
        else lax.log1p(x)
    )


@with_derivatives(lambda x, dtype: mad(x, 2, -1) * _logit_slope(x, dtype=dtype) ** 2)
def _logit_slope(x: Array, dtype: np.dtype) -> Array:
    return 1 / (x * (1 - x))


@with_derivatives(_logit_slope)
def logit(x: Array, dtype: np.dtype) -> Array:
    """Near 1/2 the logarithm would magnify its operand's error. There it is 2 arctanh(2x - 1)."""
    centred = mad(x, 2, -1)
    if not is_low_precision(dtype):
        series = 2 * odd_series(centred, fits.ARCTANH_TAIL)
        return jnp.where(abs(centred) < 0.5, series, lax.log(x / (1 - x)))
    difference = (_hardware_log2(x, dtype) - approx_log2(1 - x)) * LN2
    far = variant(Feature.VECTOR_MATH, lambda v: lax.log(v / (1 - v)), x, otherwise=difference)
    return jnp.where(abs(centred) < 2.0**-7, 2 * centred, far)


def logit_of_integer(x: Array, dtype: np.dtype) -> Array:
    """Only the two ends of its domain are integers."""
    return jnp.where((x == 0) | (x == 1), (x - 0.5) * np.inf, np.nan)


@with_derivatives(lambda x, y, dtype: log(y, dtype=dtype), lambda x, y, dtype: x / y)
def xlogy(x: Array, y: Array, dtype: np.dtype) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * log(y, dtype=dtype))
