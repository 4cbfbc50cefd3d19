"""Rounding to integers and decimal places, and moving between neighbouring floats."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import decimals as decimal_places
from jax_elemwise.formulas.derivatives import with_derivatives, with_tangents
from jax_elemwise.ir import dtypes, intrinsics
from jax_elemwise.ops.define import alias, as_array, elementwise, floating, op, positional, promoted


@op()
def floor(x: ArrayLike, /) -> Array:
    """The greatest integer that is at most x. Integers keep their dtype.

    Examples:
      >>> je.floor(jnp.array([1.5, -1.5]))
      Array([ 1., -2.], dtype=float32)
    """
    return elementwise("floor", jnp.floor, x)


@op()
def ceil(x: ArrayLike, /) -> Array:
    """The least integer that is at least x. Integers keep their dtype.

    Examples:
      >>> je.ceil(jnp.array([1.5, -1.5]))
      Array([ 2., -1.], dtype=float32)
    """
    return elementwise("ceil", jnp.ceil, x)


@op()
def trunc(x: ArrayLike) -> Array:
    """x without its fraction. Integers keep their dtype.

    Examples:
      >>> je.trunc(jnp.array([1.5, -1.5]))
      Array([ 1., -1.], dtype=float32)
    """
    return floating("trunc", _trunc, x, like=jnp.trunc)


@with_derivatives(None)
def _trunc(x: Array, dtype: np.dtype) -> Array:
    return intrinsics.truncate(x)


@op()
def rint(x: ArrayLike, /) -> Array:
    """The nearest integer, ties to even, as a float.

    Examples:
      >>> je.rint(jnp.array([0.5, 1.5, -2.6]))
      Array([ 0.,  2., -3.], dtype=float32)
    """
    return elementwise("rint", jnp.rint, x)


@op("decimals")
def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """The stored value rounded to `decimals` places, ties to even.

    Args:
      a: The values. Integers keep their dtype, and wrap around as in NumPy.
      decimals: A static number of places. If negative, it counts places before the point.
      out: Must be `None`, as in JAX.

    Examples:
      >>> je.round(jnp.array([0.5, 1.5, -2.6]))
      Array([ 0.,  2., -3.], dtype=float32)
      >>> je.round(jnp.array([0.125, 3.14159]), 2)
      Array([0.12, 3.14], dtype=float32)
    """
    if out is not None:
        raise NotImplementedError("The 'out' argument to round is not supported.")
    decimals = operator.index(decimals)
    if decimals < 0 and jnp.issubdtype(as_array("round", a).dtype, jnp.integer):
        return elementwise(
            "round", functools.partial(_rounded_integer, unit=10 ** min(-decimals, 21)), a
        )
    like = functools.partial(jnp.round, decimals=decimals)
    if decimals == 0:
        return elementwise("round", like, a)
    formula = with_derivatives(None)(lambda x, dtype: decimal_places.rounded(x, decimals, dtype))
    return floating("round", formula, a, like=like)


def _rounded_integer(x: Array, unit: int) -> Array:
    """The multiple of the even `unit` that is nearest to x, ties to an even multiple."""
    held = x if jnp.iinfo(x.dtype).bits >= 8 else x.astype(np.int8)
    unsigned = dtypes.unsigned(held.dtype).type
    size, largest = jnp.abs(held).astype(unsigned), int(np.iinfo(unsigned).max)
    half, step = unsigned(min(unit // 2, largest)), unsigned(unit & largest)
    if unit > largest:
        count = (size > half).astype(unsigned)
    else:
        count = size // step
        count += (size - count * step + (count & 1) > half).astype(unsigned)
    nearest = (count * step).astype(held.dtype)
    return compat.convert(jnp.where(held < 0, -nearest, nearest), x.dtype, jax.typeof(x).weak_type)


@op()
def nextafter(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The float next to x in the direction of y. Its derivative is that of x.

    Examples:
      >>> je.nextafter(jnp.float16(1), jnp.array([0, 2], jnp.float16))
      Array([0.9995, 1.001 ], dtype=float16)
    """
    formula = with_tangents(lambda t, x, y: t, None)(lax.nextafter)
    return promoted("nextafter", formula, x, y, like=jnp.nextafter)


@op()
def nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    """Replaces NaN and the infinities by finite values.

    Args:
      x: The values.
      copy: Ignored, as in JAX.
      nan: The replacement for NaN.
      posinf: The replacement for +inf, by default the largest finite value.
      neginf: The replacement for -inf, by default the most negative one.

    Examples:
      >>> je.nan_to_num(jnp.array([np.nan, np.inf, 2.0]), posinf=9)
      Array([0., 9., 2.], dtype=float32)
    """
    given = {"nan": nan, "posinf": posinf, "neginf": neginf}
    given = {name: value for name, value in given.items() if value is not None}
    # JAX ignores the replacements, and so their shapes, for an array that can hold no NaN.
    if not jnp.issubdtype(as_array("nan_to_num", x).dtype, jnp.inexact):
        return elementwise("nan_to_num", jnp.nan_to_num, x)
    return elementwise("nan_to_num", positional(jnp.nan_to_num, given), x, *given.values())


around = alias("around", round)
