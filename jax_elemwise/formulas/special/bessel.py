"""The modified Bessel functions of orders 0 and 1, scaled by exp(-|x|).

Their slopes have fits of their own, as the identities that give them cancel for a large x.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import decaying, with_derivatives
from jax_elemwise.formulas.polynomials import horner, ratio, rough_quotient
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.formulas.special import fits
from jax_elemwise.ir.intrinsics import mad

_SPLIT = {4: 8, 8: 12}
_I1E_PEAK_OFFSET = 0.0451272579925426862  # i1e is largest this far past 3/2


def _in_two_ranges(
    a: Array,
    near: dict[int, tuple[fits.Polynomial, fits.Polynomial]],
    far: dict[int, fits.Polynomial],
    divisor: fits.Polynomial,
    *,
    factor: Array | None = None,
    offset: float = 0,
    steep: bool = False,
) -> Array:
    """For a small a, `(factor + offset) (1 + near(a)) / divisor(a)`, with an exact `factor`.

    For a large one, `far(1 / a) / √a`, and that over a if `steep`.
    """
    size = a.dtype.itemsize
    # Each range sees only its own operands, so that the derivative of the other is not NaN.
    close = a < _SPLIT[size]
    low, high = jnp.where(close, a, 0), jnp.where(close, _SPLIT[size], a)
    q, root = ratio(low, near[size]), lax.sqrt(high)
    if factor is None:
        above = 1 + q
    else:
        above = factor + mad(factor + offset, q, offset) if offset else mad(factor, q, factor)
    series = horner(rough_quotient(1, high), far[size])
    below = jnp.where(close, horner(low, divisor), root * high if steep else root)
    return jnp.where(close, above, series) / below


@decaying(1.5)
def _i0e_fall(a: Array) -> Array:
    return _in_two_ranges(a, fits.I0E_SLOPE_NEAR, fits.I0E_SLOPE_FAR, (1, 1.5, 1.5), steep=True)


def _i0e_slope(x: Array, dtype: np.dtype) -> Array:
    slope = -lax.sign(x) * _i0e_fall(abs(x))
    # At 0 this follows JAX, so that i0 = exp|x| i0e has its true second derivative, 1/2.
    return jnp.where(x == 0, 0.5 * x, slope)


@with_derivatives(_i0e_slope)
def i0e(x: Array, dtype: np.dtype) -> Array:
    return _in_two_ranges(abs(x), fits.I0E_NEAR, fits.I0E_FAR, (1, 1))


@decaying(1.5)
def _i1e_rise(a: Array) -> Array:
    fit = fits.I1E_SLOPE_NEAR, fits.I1E_SLOPE_FAR
    factor, offset = 1.5 - jnp.minimum(a, 16), _I1E_PEAK_OFFSET
    return _in_two_ranges(a, *fit, (3, 3.5, 3, 1.25), factor=factor, offset=offset, steep=True)


def _i1e_slope(x: Array, dtype: np.dtype) -> Array:
    # The slope has a kink at zero, where JAX's second derivative is 0.
    return _i1e_rise(jnp.where(x == 0, 0, abs(x)))


@with_derivatives(_i1e_slope)
def i1e(x: Array, dtype: np.dtype) -> Array:
    a = abs(x)
    return copysign(_in_two_ranges(a, fits.I1E_NEAR, fits.I1E_FAR, (2, 2, 0.75), factor=a), x)
