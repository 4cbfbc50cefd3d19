"""sin(πx) / (πx). With x = n + r for the nearest integer n, sin(πx) is ±sin(πr), and r is exact."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.pairs import PI, split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import digits
from jax_elemwise.ir.intrinsics import mad

# The Taylor series in r². At r = 1/2, so many terms leave less than the result's last digit.
_TERMS = {1: 5, 2: 5, 4: 7, 8: 11}
_SERIES = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(13)]


def _near_zero(r: Array, dtype: np.dtype) -> Array:
    return horner(r * r, _SERIES[: _TERMS[dtype.itemsize]])


def _reduced(x: Array) -> tuple[Array, Array, Array]:
    """r, whether n is zero, and (-1)^n x where it is not."""
    bounded = jnp.clip(x, -(2.0 ** digits(x)), 2.0 ** digits(x))  # beyond which floats are even
    n = lax.round(bounded, lax.RoundingMethod.TO_NEAREST_EVEN)
    signed = jnp.where(lax.floor(n * 0.5) * 2 == n, x, -x)
    return bounded - n, n == 0, jnp.where(n == 0, 1, signed)


def _slope(x: Array, dtype: np.dtype) -> Array:
    """(cos(πx) - sinc(x)) / x, which would cancel near zero."""
    r, central, signed = _reduced(x)
    series = [2 * k * c for k, c in enumerate(_SERIES)][1 : _TERMS[dtype.itemsize] + 2]
    rest = 0.5 - abs(r)
    high, low = split_constant(PI, digits(x))
    tail = (low, *(math.pi * c for c in _SERIES[1 : _TERMS[dtype.itemsize]]))
    cosine = mad(rest, high, rest * horner(rest * rest, tail))
    outer = mad(-_near_zero(r, dtype), r / jnp.where(central, 1, x), cosine) / signed
    return jnp.where(central, r * horner(r * r, series), outer)


@with_derivatives(_slope)
def sinc(x: Array, dtype: np.dtype) -> Array:
    r, central, signed = _reduced(x)
    return _near_zero(r, dtype) * jnp.where(central, 1, jnp.where(r == 0, 0, r / signed))
