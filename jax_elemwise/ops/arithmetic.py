"""Sums, products, signs and extremes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.precision import is_float
from jax_elemwise.ops.define import Ufunc, alias, by_order, elementwise, op


@Ufunc
def add(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x + y`. For booleans it is `or`.

    Examples:
      >>> je.add(jnp.array([1.0, 2.0]), 10)
      Array([11., 12.], dtype=float32)
      >>> je.add.reduce(jnp.array([1, 2, 3]))
      Array(6, dtype=int32)
    """
    return elementwise("add", jnp.add, x, y)


@Ufunc
def subtract(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x - y`.

    Examples:
      >>> je.subtract(jnp.array([1.0, 2.0]), 10)
      Array([-9., -8.], dtype=float32)
    """
    return elementwise("subtract", jnp.subtract, x, y)


@Ufunc
def multiply(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * y`. For booleans it is `and`.

    Examples:
      >>> je.multiply(jnp.array([1.0, 2.0]), 10)
      Array([10., 20.], dtype=float32)
    """
    return elementwise("multiply", jnp.multiply, x, y)


@Ufunc
def negative(x: ArrayLike, /) -> Array:
    """`-x`. Booleans are refused.

    Examples:
      >>> je.negative(jnp.array([1.0, 0.0]))
      Array([-1., -0.], dtype=float32)
    """
    return elementwise("negative", jnp.negative, x)


@op()
def positive(x: ArrayLike, /) -> Array:
    """`+x`: the same values.

    Examples:
      >>> je.positive(jnp.array([1, -2]))
      Array([ 1, -2], dtype=int32)
    """
    return elementwise("positive", jnp.positive, x)


@op()
def abs(x: ArrayLike, /) -> Array:
    """The magnitude of x, in its own dtype if that is real.

    Examples:
      >>> je.abs(jnp.array([1, -2]))
      Array([1, 2], dtype=int32)
    """
    return elementwise("abs", jnp.abs, x)


@op()
def fabs(x: ArrayLike, /) -> Array:
    """The magnitude of a real x, as a float.

    Examples:
      >>> je.fabs(jnp.array([1, -2]))
      Array([1., 2.], dtype=float32)
    """
    return elementwise("fabs", jnp.fabs, x)


@op()
def sign(x: ArrayLike, /) -> Array:
    """-1, 0 or 1 as x is negative, zero or positive. A NaN stays one.

    Examples:
      >>> je.sign(jnp.array([-3.0, -0.0, 2.0]))
      Array([-1.,  0.,  1.], dtype=float32)
    """
    return elementwise("sign", _sign, x, like=jnp.sign)


@with_derivatives(None)
def _sign(x: Array) -> Array:
    if not is_float(x):
        return lax.sign(x)
    # XLA's own sign of -0 is -0, and NumPy's is +0.
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -np.ones((), x.dtype), jnp.where(x == 0, 0, x)))


@op()
def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The magnitude of x1 with the sign of x2.

    Examples:
      >>> je.copysign(3.0, jnp.array([-0.0, 1.0]))
      Array([-3.,  3.], dtype=float32)
    """
    return elementwise("copysign", jnp.copysign, x1, x2)


@op()
def square(x: ArrayLike, /) -> Array:
    """`x * x`.

    Examples:
      >>> je.square(jnp.array([-3, 4]))
      Array([ 9, 16], dtype=int32)
    """
    return elementwise("square", jnp.square, x)


@Ufunc
def maximum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The greater of x and y, or NaN if either is. At a tie each gets half the gradient.

    Examples:
      >>> je.maximum(jnp.array([1.0, 5.0, np.nan]), 2)
      Array([ 2.,  5., nan], dtype=float32)
    """
    return by_order("maximum", jnp.maximum, x, y)


@Ufunc
def minimum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The lesser of x and y, or NaN if either is. At a tie each gets half the gradient.

    Examples:
      >>> je.minimum(jnp.array([1.0, 5.0, np.nan]), 2)
      Array([ 1.,  2., nan], dtype=float32)
    """
    return by_order("minimum", jnp.minimum, x, y)


@op()
def fmax(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The greater of x1 and x2, ignoring a NaN in one of them.

    Examples:
      >>> je.fmax(jnp.array([1.0, 5.0, np.nan]), 2)
      Array([2., 5., 2.], dtype=float32)
    """
    return by_order("fmax", jnp.fmax, x1, x2)


@op()
def fmin(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The lesser of x1 and x2, ignoring a NaN in one of them.

    Examples:
      >>> je.fmin(jnp.array([1.0, 5.0, np.nan]), 2)
      Array([1., 2., 2.], dtype=float32)
    """
    return by_order("fmin", jnp.fmin, x1, x2)


@op()
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The step function: 0 where x1 is negative, 1 where it is positive, and x2 at zero.

    Examples:
      >>> je.heaviside(jnp.array([-2.0, 0.0, 3.0]), 0.5)
      Array([0. , 0.5, 1. ], dtype=float32)
    """
    return elementwise("heaviside", jnp.heaviside, x1, x2)


absolute = alias("absolute", abs)
