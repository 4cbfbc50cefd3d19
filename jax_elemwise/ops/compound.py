"""Short chains of arithmetic that JAX has no name for, without rounding in between."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import fixed_point, products
from jax_elemwise.formulas.derivatives import Formula, with_derivatives, with_tangents
from jax_elemwise.ops.define import elementwise, floating, integers_only, op, promote


@op()
def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """`a * b + c`, rounded once.

    Examples:
      >>> je.fma(jnp.bfloat16(17), 17, -288)
      Array(1, dtype=bfloat16)
    """
    formula = with_tangents(_times(1), _times(0), _unchanged)(products.fused)
    return floating("fma", formula, a, b, c, like=_on_promoted(lambda a, b, c: a * b + c))


@op()
def mul_add(a: ArrayLike, b: ArrayLike, c: ArrayLike, d: ArrayLike) -> Array:
    """`a * b + c * d`, accurate even when the products cancel.

    Examples:
      >>> je.mul_add(jnp.array([1.0, 2.0]), 3, 4, 5)
      Array([23., 26.], dtype=float32)
    """
    formula = with_tangents(*map(_times, (1, 0, 3, 2)))(products.two_products)
    like = _on_promoted(lambda a, b, c, d: a * b + c * d)
    return floating("mul_add", formula, a, b, c, d, like=like)


@op()
def linear(x: ArrayLike, alpha: ArrayLike, beta: ArrayLike) -> Array:
    """`alpha * x + beta`, accurate even when the terms cancel.

    Examples:
      >>> je.linear(jnp.array([1.0, 2.0]), 3, 0.5)
      Array([3.5, 6.5], dtype=float32)
    """
    formula = with_tangents(_times(1), _times(0), _unchanged)(products.affine)
    like = _on_promoted(lambda x, alpha, beta: alpha * x + beta)
    return floating("linear", formula, x, alpha, beta, like=like)


@op()
def lerp(start: ArrayLike, end: ArrayLike, weight: ArrayLike) -> Array:
    """`start + weight * (end - start)`: exactly `start` at weight 0 and `end` at weight 1.

    Examples:
      >>> je.lerp(2.0, 10.0, jnp.array([0, 0.25, 1]))
      Array([ 2.,  4., 10.], dtype=float32)
    """
    formula = with_derivatives(
        lambda start, end, weight, dtype: 1 - weight,
        lambda start, end, weight, dtype: weight,
        lambda start, end, weight, dtype: end - start,
    )(products.interpolated)
    return floating("lerp", formula, start, end, weight, like=_on_promoted(_plain_lerp))


def _plain_lerp(start: Array, end: Array, weight: Array) -> Array:
    return jnp.where(weight == 1, end, start + weight * (end - start))


@op()
def squared_difference(a: ArrayLike, b: ArrayLike) -> Array:
    """`(a - b)**2`.

    Examples:
      >>> je.squared_difference(jnp.array([1, 5]), 3)
      Array([4, 4], dtype=int32)
    """

    def formula(a: Array, b: Array, dtype: np.dtype | None = None) -> Array:
        return jnp.square(jnp.subtract(a, b))

    return floating("squared_difference", formula, a, b, like=formula)


@op()
def rmulh(a: ArrayLike, b: ArrayLike) -> Array:
    """The product of two fixed-point fractions: the high half of `a * b`, rounded half up.

    The point lies below the sign bit, so int8 divides by 2**7 and uint8 by 2**8. The one product
    that does not fit, the most negative value squared, saturates.

    Examples:
      >>> je.rmulh(jnp.array([64, 3, -128], jnp.int8), jnp.array([64, 64, -128], jnp.int8))
      Array([ 32,   2, 127], dtype=int8)
    """
    like = integers_only(functools.partial(fixed_point.rounded_high_product, portable=True))
    return elementwise("rmulh", integers_only(fixed_point.rounded_high_product), a, b, like=like)


@op("dtype")
def round_shr_saturate(x: ArrayLike, shift: ArrayLike, dtype: DTypeLike) -> Array:
    """`x / 2**shift` for integers, with ties away from zero, clamped to the integer `dtype`.

    A negative shift, like one far past the width, gives zero.

    Examples:
      >>> je.round_shr_saturate(jnp.array([6, -6, 5000]), 2, jnp.int8)
      Array([  2,  -2, 127], dtype=int8)
    """
    target = compat.user_dtype(dtype, "round_shr_saturate")

    def formula(x: Array, shift: Array) -> Array:
        if not all(jnp.issubdtype(t, jnp.integer) for t in (x.dtype, shift.dtype, target)):
            raise TypeError(f"the operands and dtype must be integers; dtype is {target}")
        return fixed_point.rounded_shift(x, shift, target)

    return elementwise("round_shr_saturate", formula, x, shift)


def _on_promoted(expression: Formula) -> Formula:
    """Promotes all operands together, so that no partial result wraps in a narrower type."""
    return lambda *operands: expression(*promote(*operands))


def _times(position: int) -> Formula:
    return lambda tangent, *operands, dtype: tangent * operands[position]


def _unchanged(tangent: Array, *operands: Array, dtype: np.dtype) -> Array:
    return tangent
