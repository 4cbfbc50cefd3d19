"""Trigonometric and hyperbolic functions. Angles are in radians."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise.formulas import hyperbolic, trigonometric
from jax_elemwise.formulas.sinc import sinc as cardinal_sine
from jax_elemwise.ops.define import alias, floating, op, result_dtype
from jax_elemwise.ops.rounding_modes import RoundingMode, checked_mode


@op()
def sin(x: ArrayLike, /) -> Array:
    """The sine, accurate for arguments of any size.

    Examples:
      >>> je.sin(jnp.bfloat16(1))
      Array(0.839844, dtype=bfloat16)
    """
    return floating("sin", trigonometric.sin, x, like=jnp.sin)


@op()
def cos(x: ArrayLike, /) -> Array:
    """The cosine, accurate for arguments of any size.

    Examples:
      >>> je.cos(jnp.bfloat16(1))
      Array(0.539062, dtype=bfloat16)
    """
    return floating("cos", trigonometric.cos, x, like=jnp.cos)


@op()
def tan(x: ArrayLike, /) -> Array:
    """The tangent, accurate for arguments of any size.

    Examples:
      >>> je.tan(jnp.bfloat16(1))
      Array(1.55469, dtype=bfloat16)
    """
    return floating("tan", trigonometric.tan, x, like=jnp.tan)


@op()
def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`: 1 at 0, and exactly 0 at every other integer.

    Examples:
      >>> je.sinc(jnp.array([0, 0.5, 3], jnp.float16))
      Array([1.    , 0.6367, 0.    ], dtype=float16)
    """
    return floating("sinc", cardinal_sine, x, like=jnp.sinc)


@op()
def arcsin(x: ArrayLike, /) -> Array:
    """The inverse sine, in [-π/2, π/2].

    Examples:
      >>> je.arcsin(jnp.bfloat16(1))
      Array(1.57031, dtype=bfloat16)
    """
    return floating("arcsin", trigonometric.arcsin, x, like=jnp.arcsin)


@op()
def arccos(x: ArrayLike, /) -> Array:
    """The inverse cosine, in [0, π].

    Examples:
      >>> je.arccos(jnp.bfloat16(-1))
      Array(3.14062, dtype=bfloat16)
    """
    return floating("arccos", trigonometric.arccos, x, like=jnp.arccos)


@op()
def arctan(x: ArrayLike, /) -> Array:
    """The inverse tangent, in [-π/2, π/2].

    Examples:
      >>> je.arctan(jnp.bfloat16(1))
      Array(0.785156, dtype=bfloat16)
    """
    return floating("arctan", trigonometric.arctan, x, like=jnp.arctan)


@op()
def arctan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The angle of the point with ordinate `x1` and abscissa `x2`, in [-π, π].

    Examples:
      >>> je.arctan2(jnp.bfloat16(1), -1)
      Array(2.35938, dtype=bfloat16)
    """
    return floating("arctan2", trigonometric.arctan2, x1, x2, like=jnp.arctan2)


@op()
def sinh(x: ArrayLike, /) -> Array:
    """The hyperbolic sine.

    Examples:
      >>> je.sinh(jnp.bfloat16(1))
      Array(1.17188, dtype=bfloat16)
    """
    return floating("sinh", hyperbolic.sinh, x, like=jnp.sinh)


@op()
def cosh(x: ArrayLike, /) -> Array:
    """The hyperbolic cosine.

    Examples:
      >>> je.cosh(jnp.bfloat16(1))
      Array(1.54688, dtype=bfloat16)
    """
    return floating("cosh", hyperbolic.cosh, x, like=jnp.cosh)


@op("rounding_mode")
def tanh(x: ArrayLike, /, *, rounding_mode: RoundingMode | str = RoundingMode.FULL) -> Array:
    """The hyperbolic tangent.

    Args:
      x: the operand.
      rounding_mode: `"full"`, or for float32 `"approx"`: one GPU instruction, whose relative
        error is at most 2^-11.

    Examples:
      >>> je.tanh(jnp.bfloat16(1))
      Array(0.761719, dtype=bfloat16)
    """
    accepted = (RoundingMode.FULL, RoundingMode.APPROX)
    mode = checked_mode("tanh", rounding_mode, accepted, result_dtype("tanh", jnp.tanh, x))
    formula = hyperbolic.tanh if mode is RoundingMode.FULL else hyperbolic.approximate_tanh
    return floating("tanh", formula, x, like=jnp.tanh)


@op()
def arcsinh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic sine.

    Examples:
      >>> je.arcsinh(jnp.bfloat16(1))
      Array(0.882812, dtype=bfloat16)
    """
    return floating("arcsinh", hyperbolic.arcsinh, x, like=jnp.arcsinh)


@op()
def arccosh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic cosine, for x ≥ 1.

    Examples:
      >>> je.arccosh(jnp.bfloat16(2))
      Array(1.32031, dtype=bfloat16)
    """
    return floating("arccosh", hyperbolic.arccosh, x, like=jnp.arccosh)


@op()
def arctanh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic tangent, for `|x| ≤ 1`.

    Examples:
      >>> je.arctanh(jnp.bfloat16(0.5))
      Array(0.550781, dtype=bfloat16)
    """
    return floating("arctanh", hyperbolic.arctanh, x, like=jnp.arctanh)


asin = alias("asin", arcsin)
acos = alias("acos", arccos)
atan = alias("atan", arctan)
atan2 = alias("atan2", arctan2)
asinh = alias("asinh", arcsinh)
acosh = alias("acosh", arccosh)
atanh = alias("atanh", arctanh)
