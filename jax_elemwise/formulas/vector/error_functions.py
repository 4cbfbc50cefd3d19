"""erf, from a root of erfc. That falls slowly enough for one polynomial, with no exponential."""

from jax import Array

from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.formulas.vector import fits
from jax_elemwise.formulas.vector.words import at_most, select
from jax_elemwise.ir.intrinsics import mad

_ERF_OF_ONE = 0.8427007929497149


def _squared(v: Array, times: int) -> Array:
    """1 - (1 - v)^(2^times). Each step keeps the relative accuracy of a small v."""
    for _ in range(times):
        v = mad(-v, v, v + v)
    return v


def single_erf(x: Array) -> Array:
    # This underflows before `rest` does, so a tiny result is zero or right.
    quarter = at_most(abs(x) * 2.0**-5, 0.125)
    b = quarter * 4
    # The first two steps of `_squared` keep a multiple of b apart, as that has no rounding error.
    rest = quarter * horner(b, tuple(8 * c for c in fits.ERF_ROOT[4]))
    root = mad(rest, 0.5, b)
    rest = mad(-root, root, rest)
    root = mad(b, 2, rest)
    root = mad(b, 4, mad(-root, root, rest + rest))
    return copysign(_squared(root, 1), x)


def double_erf(x: Array) -> Array:
    """erf in float64. To stay within 1 ULP, the root is used only for erf(x) - erf(1)."""
    d = at_most(abs(x), 6) - 1
    far = mad(_squared(horner(d, fits.ERF_FAR[8]), 4), 1 - _ERF_OF_ONE, _ERF_OF_ONE)
    return select(bits_of(d) < 0, mad(x, horner(x * x, fits.ERF_NEAR[8]), x), copysign(far, x))
