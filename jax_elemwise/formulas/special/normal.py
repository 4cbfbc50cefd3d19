"""The normal distribution function, its logarithm and its inverse, and the scaled erfc."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import decaying, scaling_by, with_derivatives, with_tangents
from jax_elemwise.formulas.error_functions import scaled_inverse
from jax_elemwise.formulas.exponentials import exp_of_square, gaussian_times, scaled_gaussian_times
from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner, ratio, rough_quotient
from jax_elemwise.formulas.precision import digits, is_low_precision
from jax_elemwise.formulas.scaled_exponentials import HEADROOM, limited
from jax_elemwise.formulas.special import fits
from jax_elemwise.ir.intrinsics import mad

_ROOT_PI = Fraction("1.77245385090551602729816748334114518")
_ROOT_TWO = Fraction("1.41421356237309504880168872420969808")
_DENSITY_AT_ZERO = float(1 / (_ROOT_TWO * _ROOT_PI))


def _capped(a: Array) -> Array:
    """Limits a to where 1 / a is lost in rounding, so that the polynomials cannot overflow."""
    return jnp.minimum(a, 2.0 ** (digits(a) + 1))


def _inverse_erfcx(a: Array, rate: Fraction | int = 1, times: Fraction | int = 1) -> Array:
    """`times / erfcx(rate a)`, for a >= 0."""
    above, below = fits.ERFCX[a.dtype.itemsize]
    high, low = split_constant(times * rate * _ROOT_PI, digits(a))
    b = _capped(a)
    q = ratio(b if rate == 1 else b * float(rate), (above, below))
    return mad(a, high, mad(b, mad(q, -float(times * rate), low), float(times)))


def _growth(a: Array, factor: Array | float) -> Array:
    """`4 factor exp(a²)`."""
    end = math.sqrt(math.log(jnp.finfo(a.dtype).max) + 0.1)
    power = exp_of_square(jnp.minimum(a, end), 1, shift=-1)
    return power.times(jnp.asarray(factor, a.dtype)) * 8


@decaying(2)
def _right_erfcx_slope(a: Array) -> Array:
    """It has its own fit, as 2a erfcx(a) - 2 / √π cancels."""
    q = ratio(_capped(a), fits.ERFCX_SLOPE[a.dtype.itemsize])
    return float(-2 / _ROOT_PI) / mad(a, mad(a, 2, q), 1)


def _erfcx_curvature(x: Array, dtype: np.dtype) -> Array:
    """2 (x slope + erfcx). That cancels too for a large x, where the fit is differentiated."""
    low, high = jnp.where(x > 1, 1, x), jnp.where(x > 1, x, 1)
    _, right = jax.jvp(_right_erfcx_slope, (high,), (jnp.ones_like(x),))
    left = 2 * mad(low, _erfcx_slope(low, dtype=dtype), erfcx(low, dtype=dtype))
    return jnp.where(x > 1, right, left)


@with_derivatives(_erfcx_curvature)
def _erfcx_slope(x: Array, dtype: np.dtype) -> Array:
    a = abs(x)
    slope = _right_erfcx_slope(a)
    return jnp.where(x < 0, slope - _growth(a, jnp.minimum(a, 64)), slope)


@with_derivatives(_erfcx_slope)
def erfcx(x: Array, dtype: np.dtype) -> Array:
    value = 1 / _inverse_erfcx(abs(x))
    return jnp.where(x < 0, _growth(abs(x), 0.5) - value, value)


def _tail_divisor(x: Array) -> Array:
    """exp(-x²/2) / ndtr(-|x|)."""
    return _inverse_erfcx(abs(x), 1 / _ROOT_TWO, times=2)


def _tail(x: Array, dtype: np.dtype) -> Array:
    """ndtr(-|x|)."""
    return gaussian_times(1, x, dtype, rate=0.5) / _tail_divisor(x)


@with_derivatives(lambda x, dtype: -limited(x) * _density(x, dtype=dtype))
def _density(x: Array, dtype: np.dtype) -> Array:
    return gaussian_times(_DENSITY_AT_ZERO, x, dtype, rate=0.5)


@with_derivatives(_density)
def ndtr(x: Array, dtype: np.dtype) -> Array:
    tail = _tail(x, dtype)
    return jnp.where(x < 0, tail, 1 - tail)


def _log_ndtr_curvature(x: Array, dtype: np.dtype) -> Array:
    """-h (x + h) for the slope h. Below zero that cancels, and h is √(2/π) / erfcx(-x / √2)."""
    x = jnp.clip(x, -(2.0**30), 2.0**30)
    h = _log_ndtr_slope(x, dtype=dtype)
    left = _erfcx_slope(jnp.maximum(x * -math.sqrt(0.5), 0), dtype=dtype) * h * h
    return jnp.where(x < 0, left * float(_ROOT_PI / 2), -h * (x + h))


@with_derivatives(_log_ndtr_curvature)
def _log_ndtr_slope(x: Array, dtype: np.dtype) -> Array:
    left = _inverse_erfcx(abs(x), 1 / _ROOT_TWO, times=_ROOT_TWO / _ROOT_PI)
    gaussian = gaussian_times(1, x, dtype, rate=0.5)
    # The density over 1 - ndtr(-x), which is itself the density over `left`.
    divisor = float(_ROOT_TWO * _ROOT_PI) - gaussian / left
    return jnp.where(x < 0, left, gaussian / divisor)


@with_derivatives(_log_ndtr_slope)
def log_ndtr(x: Array, dtype: np.dtype) -> Array:
    """One logarithm serves both sides. On the right, what rounding ndtr(x) lost is added back."""
    # Near zero the logarithm would magnify the tail's error, so a series takes over.
    near = x < 1.15
    series = mad(x, 0.375, x * horner(x * x, fits.NDTR_NEAR[x.dtype.itemsize]))
    base, part = jnp.where(near, 0.5, jnp.ones_like(x)), jnp.where(near, series, -_tail(x, dtype))
    total = base + part
    log, lost = lax.log(jnp.where(x < 0, _tail_divisor(x), total)), (total - base) - part
    return jnp.where(x < 0, mad(x, x * -0.5, -log), -abs(mad(lost, total - 2, log)))


def _ndtri_curvature(p: Array, dtype: np.dtype) -> Array:
    inside = jnp.where((p == 0) | (p == 1), 0.5, p)
    return ndtri(inside, dtype=dtype) * _ndtri_slope(p, dtype=dtype) ** 2


@with_derivatives(_ndtri_curvature)
def _ndtri_slope(p: Array, dtype: np.dtype) -> Array:
    """1 / density(y). The density is also the tail times its hazard rate.

    The error of y moves these two forms in opposite directions, and cancels in their blend.
    At 0 and 1 the slope is JAX's 0, so that clipping the infinite value leaves no NaN gradient.
    """
    a, tail = abs(ndtri(p, dtype=dtype)), jnp.minimum(p, 1 - p)
    hazard = _inverse_erfcx(a, 1 / _ROOT_TWO, times=_ROOT_TWO / _ROOT_PI)
    if is_low_precision(dtype):
        scale, direct = 1.0, _density(a, dtype=dtype)
    else:  # unscaled, the gap between the forms would underflow in the far tail
        scale, direct = HEADROOM, scaled_gaussian_times(_DENSITY_AT_ZERO, a, 0.5)
        tail = tail * scale
    density = mad(hazard, tail, mad(-hazard, tail, direct) * (1 - rough_quotient(a, hazard)))
    return scale / jnp.where(tail == 0, np.inf, density)


@with_tangents(scaling_by(_ndtri_slope, flat=lambda p: (p == 0) | (p == 1)))
def ndtri(p: Array, dtype: np.dtype) -> Array:
    high, low = split_constant(2 * _ROOT_TWO, digits(p))
    centred = p - 0.5
    return scaled_inverse(mad(centred, high, centred * low), 2 * p, mad(p, -2, 2), dtype)
