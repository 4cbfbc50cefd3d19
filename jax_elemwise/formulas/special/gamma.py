"""The logarithm of the gamma function, and its first two derivatives.

A negative operand is reflected on a cold path, by gamma(x) gamma(1 - x) = π / sin(πx).
"""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import decaying, with_derivatives
from jax_elemwise.formulas.pairs import split_constant
from jax_elemwise.formulas.polynomials import horner, ratio
from jax_elemwise.formulas.precision import digits
from jax_elemwise.formulas.special import fits
from jax_elemwise.ir.features import Feature, if_feature, in_float64
from jax_elemwise.ir.intrinsics import mad, rare

LOG_ROOT_TWO_PI = 0.91893853320467274178
_STIRLING_OFFSET = 0.41893853320467274178  # the same, less 1/2
_DIGAMMA_ROOT = Fraction("1.46163214496836234126265954232572132846819620400645")
_SLOPE_AT_ROOT = 0.9676722454476212


def from_integer(x: Array) -> Array:
    """x less the nearest integer, which is exact."""
    return x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def sine_size(r: Array) -> Array:
    """|sin(πr)| / π, for |r| up to 1/2."""
    return mad(abs(r), r * r * horner(r * r, fits.SINE[r.dtype.itemsize]), abs(r))


def _if_negative(x: Array, reflected: Array, usual: Array) -> Array:
    return rare(x < 0, cold=jnp.where(x < 0, reflected, usual), hot=usual)


@with_derivatives(lambda x, dtype: digamma(x, dtype=dtype))
def gammaln(x: Array, dtype: np.dtype) -> Array:
    value = _gammaln(x)
    if dtype != np.float16:
        return value
    # As for digamma, but only a GPU's logarithm is far enough off.
    precise = in_float64(_gammaln, x, otherwise=value, where={Feature.SLOW_FLOAT64})
    return if_feature(Feature.SLOW_FLOAT64, then=_if_negative(x, precise, value), otherwise=value)


def _gammaln(x: Array) -> Array:
    """Below 8 it has the factor u (u - 1) with u = x - 1, and from there Stirling's series holds.

    Below 0.7 it is that of x + 1, less log(x).
    """
    a, size = abs(x), x.dtype.itemsize
    small, near, log = a < 0.7, a < 8, lax.log(a)
    u = jnp.where(small, a, a - 1)
    divisor = mad(u, 0.5, ratio(u, fits.GAMMALN_NEAR[size])) + 1.75
    fused = mad(u, u, -u)  # which cancels near 1 if it is rounded twice
    zeros = if_feature(Feature.FMA, then=fused, otherwise=jnp.where(u > 0.5, u * (u - 1), fused))
    t = jnp.where(near, zeros, 1) / jnp.where(near, divisor, a)  # one division serves both
    series = mad(t, horner(t * t, fits.GAMMALN_FAR[size]), _STIRLING_OFFSET)
    shifted = jnp.where(near, t, mad(a - 0.5, log - 1, series))

    sine = sine_size(from_integer(a))
    reflected = -lax.log(jnp.where(small, sine, sine * a)) - shifted
    return _if_negative(
        x, jnp.where(sine > 0, reflected, np.inf), jnp.where(small, t - log, shifted)
    )


def _positive_digamma(x: Array) -> Array:
    """Below 4 it has the factor (x - root) / x, and from there the asymptotic series holds."""
    near, size = x < 4, x.dtype.itemsize
    root, root_low = split_constant(_DIGAMMA_ROOT, digits(x))
    factor = mad(x, 5 / 16, ratio(x, fits.DIGAMMA_NEAR[size])) + 0.75
    # The root's low part matters only close to it, where the factor is known.
    t = jnp.where(near, mad(x - root, factor, -root_low * _SLOPE_AT_ROOT * root), 1) / x
    series = mad(t, horner(t * t, fits.DIGAMMA_FAR[size]), 0.5)
    return jnp.where(near, t, mad(-t, series, lax.log(x)))


def _digamma(x: Array) -> Array:
    return digamma_with_fraction(x, from_integer(x))


def digamma_with_fraction(x: Array, r: Array) -> Array:
    """digamma(x), where r is x less the nearest integer, perhaps to more digits than x has."""
    value = _positive_digamma(_if_negative(x, 1 - x, x))
    # π cot(πr) = 1 / r + r rest, of which the pole comes last and so is rounded only once.
    rest = mad(mad(-r, r, 0.25), horner(r * r, fits.COTANGENT[x.dtype.itemsize]), -4)
    return _if_negative(x, jnp.where(r == 0, np.nan, mad(-r, rest, value) - 1 / r), value)


@with_derivatives(lambda x, dtype: trigamma(x))
def digamma(x: Array, dtype: np.dtype) -> Array:
    value = _digamma(x)
    if dtype != np.float16:
        return value
    # Some float16 operands lie so close to a negative zero of it that float32 cancels.
    precise = in_float64(_digamma, x, otherwise=value, where={Feature.SLOW_FLOAT64, Feature.STRICT})
    return _if_negative(x, precise, value)


@decaying(1)
def trigamma(x: Array) -> Array:
    """1 / x² and the value at x + 1, which is a series in t = 1 / (x + 1/2)."""
    size = x.dtype.itemsize
    t = 1 / (abs(x) + 0.5)
    rest = mad(t, t * t * ratio(t * t, fits.TRIGAMMA_REST[size]), t)
    r = from_integer(x)
    pole = _if_negative(x, r, x)
    rest = _if_negative(x, horner(r * r, fits.COSECANT[size]) - rest, rest)
    return _inverse_square(pole) + rest


@with_derivatives(lambda x: -2 * _inverse_square(x) / x)  # the quotient rule would take x⁴
def _inverse_square(x: Array) -> Array:
    return 4 / jnp.square(x + x)  # x² itself could be flushed
