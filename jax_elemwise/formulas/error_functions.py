"""erf, erfc and their inverses."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import transcendental_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.exponentials import gaussian_times, scaled_gaussian_times
from jax_elemwise.formulas.pairs import reciprocal
from jax_elemwise.formulas.polynomials import horner, ratio
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import DROP, LN2, cutoff, limited
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.formulas.vector import error_functions as vector
from jax_elemwise.ir.features import Feature, if_feature, variant
from jax_elemwise.ir.intrinsics import (
    approx_log2,
    approx_reciprocal,
    approx_rsqrt,
    approx_sqrt,
    mad,
    rare,
)

_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


@with_derivatives(lambda x, dtype: -2 * (limited(x) * _erf_slope(x, dtype=dtype)))
def _erf_slope(x: Array, dtype: np.dtype) -> Array:
    return gaussian_times(_SLOPE_AT_ZERO, x, dtype)


@with_derivatives(_erf_slope)
def erf(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        return jnp.where(abs(x) > 2.8, copysign(1.0, x), x * ratio(x * x, fits.ERF[2]))
    if dtype == np.float64:
        # libdevice's takes an approximate power of two to be exact, which PTX does not promise.
        own = vector.double_erf(x)
        on_xla = if_feature(Feature.VECTOR_MATH, then=lax.erf(x), otherwise=own)
        return if_feature(Feature.STRICT, then=own, otherwise=on_xla)
    near = mad(x, horner(x * x, fits.ERF_NEAR[4]), x)
    # From this bound on, erf rounds to 1.
    tail = jnp.where(abs(x) > 3.92, 0, horner(abs(x) - 1, fits.ERF_FAR[4]) ** 4)
    result = jnp.where(abs(x) < 1, near, copysign(1 - tail, x))
    # The vector formula underflows early, so it suits only targets that flush subnormals anyway.
    return variant(Feature.VECTOR_MATH, vector.single_erf, x, otherwise=result)


def _erfcx(x: Array, dtype: np.dtype, factor: float = 1) -> Array:
    """`factor erfc(a) exp(a²)` for a = |x|, until erfc(a) is 0. It nears factor / (1 + 2a)."""
    a = jnp.minimum(abs(x), cutoff(x) ** 0.5)
    if is_low_precision(dtype):
        return ratio(a, fits.ERFCX[2]) * factor
    t = a * (approx_reciprocal(a + 3) if dtype == np.float32 else 1 / (a + 3))
    correction = t * horner(mad(t, 2, -1), fits.ERFCX_CORRECTION[x.dtype.itemsize])
    # The divisor's rounding error is exact, and joins the correction.
    divisor = mad(a, 2, 1)
    inverse = reciprocal(divisor) if factor == 1 else factor / divisor
    lost = mad(a, 2, 1 - abs(divisor))  # `abs` is free, and keeps XLA from cancelling the 1
    return mad(inverse, mad(lost * (-1 / factor), inverse, correction), inverse)


@with_derivatives(lambda x, dtype: -_erf_slope(x, dtype=dtype))
def erfc(x: Array, dtype: np.dtype) -> Array:
    tail = gaussian_times(_erfcx(x, dtype), x, dtype)
    return jnp.where(x < 0, 2 - tail, tail)


def scaled_inverse(x: Array, below: Array, above: Array, dtype: np.dtype) -> Array:
    """erfinv(x), given `below` = 1 - x and `above` = 1 + x, which keep their digits in the tails.

    The result is x times a ratio that is smooth in w = -log(1 - x²), and tends to sqrt(w). So
    passing c x as the first operand gives c erfinv(x).
    """
    if is_low_precision(dtype):
        # The factor keeps a subnormal operand out of the logarithm.
        s = approx_sqrt(32 - approx_log2(below * (above * 2.0**24)))
        numerator, denominator = fits.ERFINV[2]  # only the first may become infinite
        inverse = approx_reciprocal(horner(jnp.minimum(s, 16), denominator))
        return x * (horner(s, numerator) * inverse)  # in this order, a tiny x does not underflow
    size = x.dtype.itemsize
    (far_centre, far_end), tail_centre = {4: ((3, 4), 7), 8: ((4, 6.1), 17)}[size]

    def by_range(w: Array, s: Array, offset: Array) -> Array:
        near = mad(w, 0.25, horner(w - 2, fits.ERFINV_NEAR[size]))
        return x * jnp.where(w < 4, near, s + offset)

    w = -lax.log(below * above)
    s = lax.sqrt(w)
    far = horner(s - far_centre, fits.ERFINV_FAR[size])
    tail = horner(jnp.minimum(s, 1.65 * tail_centre) - tail_centre, fits.ERFINV_TAIL[size])
    offset = rare(s >= far_end, cold=tail, hot=far)
    general = by_range(w, s, offset)
    if dtype == np.float64:
        return general
    w, s = _log_and_root(below * above)
    hot = by_range(w, s, horner(s - far_centre, fits.ERFINV_FAR[size]))
    usual = below * above > math.exp(-(far_end**2))
    return if_feature(
        Feature.SPECIAL_FUNCTION_UNIT, then=rare(~usual, cold=general, hot=hot), otherwise=general
    )


def _log_and_root(x: Array) -> tuple[Array, Array]:
    """w = -log(x) to an absolute 2^-22, and the root of a positive w, for a normal float32."""
    # Between 1/2 and 2 the instruction's error does not grow with the exponent.
    exponent = (bits_of(x) - np.float32(0.75).view(np.int32)) >> 23
    fraction = lax.bitcast_convert_type(bits_of(x) - (exponent << 23), x.dtype)
    w = mad(exponent.astype(x.dtype), -LN2, approx_log2(fraction) * -LN2)
    inverse = approx_rsqrt(w)
    s = w * inverse
    return w, mad(mad(-s, s, w), inverse * 0.5, s)


def _inverse_slope(y: Array, tail: Array, dtype: np.dtype) -> Array:
    """1 / erf'(y), given erfc(|y|). Computing exp(y²) alone would magnify the error of y."""
    scaled = _erfcx(y, dtype, 1 / _SLOPE_AT_ZERO)
    slope = scaled / tail
    if is_low_precision(dtype):
        return slope
    # That error moves the two forms in opposite directions, and cancels in their blend.
    gap = mad(slope * -DROP, scaled_gaussian_times(_SLOPE_AT_ZERO, y), 1)
    return jnp.where(slope < np.inf, mad(slope, gap * mad(abs(y), -2 * scaled, 1), slope), slope)


@with_derivatives(lambda x, dtype: 2 * erfinv(x, dtype=dtype) * _erfinv_slope(x, dtype=dtype) ** 2)
def _erfinv_slope(x: Array, dtype: np.dtype) -> Array:
    return _inverse_slope(erfinv(x, dtype=dtype), 1 - abs(x), dtype)


@with_derivatives(_erfinv_slope)
def erfinv(x: Array, dtype: np.dtype) -> Array:
    return scaled_inverse(x, 1 - x, 1 + x, dtype)


@with_derivatives(
    lambda x, dtype: 2 * erfcinv(x, dtype=dtype) * _erfcinv_slope(x, dtype=dtype) ** 2
)
def _erfcinv_slope(x: Array, dtype: np.dtype) -> Array:
    return -_inverse_slope(erfcinv(x, dtype=dtype), jnp.minimum(x, 2 - x), dtype)


@with_derivatives(_erfcinv_slope)
def erfcinv(x: Array, dtype: np.dtype) -> Array:
    return scaled_inverse(1 - x, x, 2 - x, dtype)
