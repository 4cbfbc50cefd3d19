"""The modified Bessel functions of orders 0 and 1, scaled by exp(-|x|).

Their slopes have fits of their own, as the identities that give them cancel for a large x.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.polynomials import horner, ratio, rough_quotient
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.formulas.special import fits
from jax_elemwise.ir.intrinsics import mad

_SPLIT = {4: 8, 8: 12}
_I1E_PEAK = 1.5451272579925426862


def _in_two_ranges(
    a: Array,
    near: dict[int, tuple[fits.Polynomial, fits.Polynomial]],
    far: dict[int, fits.Polynomial],
    divisor: fits.Polynomial,
    *,
    factor: Array | None = None,
    steep: bool = False,
) -> Array:
    """`factor (1 + near(a)) / divisor(a)`, or else `far(1 / a) / √a`, over a again if `steep`."""
    size = a.dtype.itemsize
    # Each range sees only its own operands, so that the derivative of the other is not NaN.
    close = a < _SPLIT[size]
    low, high = jnp.where(close, a, 0), jnp.where(close, _SPLIT[size], a)
    q, root = ratio(low, near[size]), lax.sqrt(high)
    above = 1 + q if factor is None else mad(factor, q, factor)
    series = horner(rough_quotient(1, high), far[size])
    below = jnp.where(close, horner(low, divisor), root * high if steep else root)
    return jnp.where(close, above, series) / below


def _i0e_slope(x: Array, dtype: np.dtype) -> Array:
    fit = fits.I0E_SLOPE_NEAR, fits.I0E_SLOPE_FAR
    return -lax.sign(x) * _in_two_ranges(abs(x), *fit, (1, 1.5, 1.5), steep=True)


@with_derivatives(_i0e_slope)
def i0e(x: Array, dtype: np.dtype) -> Array:
    return _in_two_ranges(abs(x), fits.I0E_NEAR, fits.I0E_FAR, (1, 1))


def _i1e_slope(x: Array, dtype: np.dtype) -> Array:
    a, fit = abs(x), (fits.I1E_SLOPE_NEAR, fits.I1E_SLOPE_FAR)
    factor = _I1E_PEAK - jnp.minimum(a, 16)
    return _in_two_ranges(a, *fit, (3, 3.5, 3, 1.25), factor=factor, steep=True)


@with_derivatives(_i1e_slope)
def i1e(x: Array, dtype: np.dtype) -> Array:
    a = abs(x)
    return copysign(_in_two_ranges(a, fits.I1E_NEAR, fits.I1E_FAR, (2, 2, 0.75), factor=a), x)
