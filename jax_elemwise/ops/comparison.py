"""Comparisons, and tests for the special values of floats."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import ordering
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.formulas.precision import is_float, working
from jax_elemwise.formulas.significands import bits_of
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import rare
from jax_elemwise.ops.define import as_array, elementwise, for_every_real, op, with_options


def _compare(relation: Formula, x: ArrayLike, y: ArrayLike) -> Array:
    formula = functools.partial(ordering.compared, relation)
    return elementwise(relation.__name__, formula, x, y, like=for_every_real(formula, relation))


@op()
def equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x == y`. False if either is NaN.

    Examples:
      >>> je.equal(jnp.array([1, 2, 3]), 2)
      Array([False,  True, False], dtype=bool)
    """
    return _compare(jnp.equal, x, y)


@op()
def not_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x != y`. A NaN differs from everything.

    Examples:
      >>> je.not_equal(jnp.array([1, 2, 3]), 2)
      Array([ True, False,  True], dtype=bool)
    """
    return _compare(jnp.not_equal, x, y)


@op()
def less(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x < y`. False if either is NaN.

    Examples:
      >>> je.less(jnp.array([1, 2, 3]), 2)
      Array([ True, False, False], dtype=bool)
    """
    return _compare(jnp.less, x, y)


@op()
def less_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x <= y`. False if either is NaN.

    Examples:
      >>> je.less_equal(jnp.array([1, 2, 3]), 2)
      Array([ True,  True, False], dtype=bool)
    """
    return _compare(jnp.less_equal, x, y)


@op()
def greater(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x > y`. False if either is NaN.

    Examples:
      >>> je.greater(jnp.array([1, 2, 3]), 2)
      Array([False, False,  True], dtype=bool)
    """
    return _compare(jnp.greater, x, y)


@op()
def greater_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x >= y`. False if either is NaN.

    Examples:
      >>> je.greater_equal(jnp.array([1, 2, 3]), 2)
      Array([False,  True,  True], dtype=bool)
    """
    return _compare(jnp.greater_equal, x, y)


@op("equal_nan")
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-05,
    atol: ArrayLike = 1e-08,
    equal_nan: bool = False,
) -> Array:
    """`abs(a - b) <= atol + rtol * abs(b)`, in float32 or wider, or `a == b`.

    Examples:
      >>> je.isclose(jnp.array([1.0, 1.001, np.nan]), 1.000001)
      Array([ True, False, False], dtype=bool)
    """

    def formula(a: Array, b: Array, rtol: Array, atol: Array) -> Array:
        common = jax.eval_shape(jnp.true_divide, a, b).dtype
        wide = working(common)
        # A Python float takes the dtype of the array, as in a comparison.
        x, y = (v.astype(common) if is_float(v) else v for v in (a, b))
        size, rtol, atol = (compat.convert(jnp.asarray(v), wide) for v in (y, rtol, atol))
        tolerance = atol + rtol * abs(size)
        near = ordering.distance(x, y, wide) <= tolerance
        if is_float(x) and is_float(y):  # scaled where their difference could be flushed
            x = compat.convert(x, wide)
            up = jnp.where(abs(x) + abs(size) < 2.0**-60, 2.0**60, jnp.ones_like(x))
            scaled = abs(x * up - size * up) <= atol * up + rtol * abs(size * up)
            checked = rare((abs(size) + abs(atol) < 2.0**-60) & (size != 0), cold=scaled, hot=near)
            flushing = if_feature(Feature.STRICT, then=checked, otherwise=scaled)
            near = if_feature(Feature.SUBNORMALS, then=near, otherwise=flushing)
        close = jnp.isfinite(size) & near | ordering.compared(jnp.equal, a, b)
        if wide == jnp.float64:  # equal numbers are near if the tolerance is finite and positive
            unusual = ((bits_of(rtol) | bits_of(atol)) < 0) | ~(tolerance < jnp.inf)
            short = rare(unusual, cold=close, hot=near)
            close = if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=close)
        return close | (jnp.isnan(a) & jnp.isnan(b)) if equal_nan else close

    like = functools.partial(jnp.isclose, equal_nan=equal_nan)
    b = as_array("isclose", b, 1)
    return with_options("isclose", formula, a, like, b=b, rtol=rtol, atol=atol)


@op()
def isnan(x: ArrayLike, /) -> Array:
    """Whether x is NaN.

    Examples:
      >>> je.isnan(jnp.array([1.0, np.nan, np.inf, -np.inf]))
      Array([False,  True, False, False], dtype=bool)
    """
    return elementwise("isnan", _isnan, x, like=jnp.isnan)


def _isnan(x: Array) -> Array:
    """For integers the answer is a constant, so their kernel reads nothing."""
    return jnp.isnan(x) if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.zeros_like(x, bool)


@op()
def isinf(x: ArrayLike, /) -> Array:
    """Whether x is an infinity of either sign.

    Examples:
      >>> je.isinf(jnp.array([1.0, np.nan, np.inf, -np.inf]))
      Array([False, False,  True,  True], dtype=bool)
    """
    return elementwise("isinf", jnp.isinf, x)


@op()
def isfinite(x: ArrayLike, /) -> Array:
    """Whether x is neither NaN nor infinite.

    Examples:
      >>> je.isfinite(jnp.array([1.0, np.nan, np.inf, -np.inf]))
      Array([ True, False, False, False], dtype=bool)
    """
    return elementwise("isfinite", jnp.isfinite, x)


def isposinf(x: ArrayLike, /, out: None = None) -> Array:
    """Whether x is +inf. `out` must be `None`, as in JAX.

    Examples:
      >>> je.isposinf(jnp.array([1.0, np.nan, np.inf, -np.inf]))
      Array([False, False,  True, False], dtype=bool)
    """
    if out is not None:
        raise NotImplementedError("The 'out' argument to isposinf is not supported.")
    return _is_infinity(as_array("isposinf", x), jnp.isposinf)


def isneginf(x: ArrayLike, /, out: None = None) -> Array:
    """Whether x is -inf. `out` must be `None`, as in JAX.

    Examples:
      >>> je.isneginf(jnp.array([1.0, np.nan, np.inf, -np.inf]))
      Array([False, False, False,  True], dtype=bool)
    """
    if out is not None:
        raise NotImplementedError("The 'out' argument to isneginf is not supported.")
    return _is_infinity(as_array("isneginf", x), jnp.isneginf)


@op("test")
def _is_infinity(x: Array, test: Formula) -> Array:
    return elementwise(test.__name__, test, x)


@op()
def signbit(x: ArrayLike, /) -> Array:
    """Whether the sign bit of x is set, as it is for -0.

    Examples:
      >>> je.signbit(jnp.array([1.0, -0.0, -2.0]))
      Array([False,  True,  True], dtype=bool)
    """
    return elementwise("signbit", jnp.signbit, x)
