"""Division: true, rounded to an integer, and the remainders."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import division, quotients
from jax_elemwise.formulas.derivatives import with_derivatives, with_tangents
from jax_elemwise.formulas.precision import is_float, widen, working
from jax_elemwise.ir import intrinsics
from jax_elemwise.ops.define import alias, integers_only, op, promote, promoted


@op()
def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 / x2` as a float.

    Examples:
      >>> je.divide(jnp.array([1, 3]), 2)
      Array([0.5, 1.5], dtype=float32)
    """
    return promoted("divide", division.divide, x1, x2, like=jnp.divide)


@op()
def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x` as a float.

    Examples:
      >>> je.reciprocal(jnp.array([2, -4]))
      Array([ 0.5 , -0.25], dtype=float32)
    """
    return promoted("reciprocal", _reciprocal, x, like=jnp.reciprocal)


@with_tangents(lambda tangent, x: division.along_divisor(tangent, jnp.ones_like(x), x))
def _reciprocal(x: Array) -> Array:
    return 1 / x


@op()
def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The floor of the exact quotient `x1 / x2`.

    An integer divided by zero gives what it does in JAX: -1 for 0, otherwise -2 if signed.

    Examples:
      >>> je.floor_divide(jnp.array([7, -7]), 2)
      Array([ 3, -4], dtype=int32)
      >>> je.floor_divide(jnp.bfloat16(268), 3)
      Array(89, dtype=bfloat16)
    """
    return promoted("floor_divide", _floor_divide, x1, x2, like=jnp.floor_divide)


@op()
def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 - x2 * floor(x1 / x2)`, which has the sign of x2. Zero for an integer x2 of zero.

    Examples:
      >>> je.remainder(jnp.array([7, -7]), 3)
      Array([1, 2], dtype=int32)
    """
    return promoted("remainder", _remainder, x1, x2, like=jnp.remainder)


@op()
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`floor_divide` and `remainder` from one pass over the operands.

    Examples:
      >>> je.divmod(jnp.array([7, -7]), 3)
      (Array([ 2, -3], dtype=int32), Array([1, 2], dtype=int32))
    """

    def both(x: Array, y: Array) -> tuple[Array, Array]:
        return _floor_divide(x, y), _remainder(x, y)

    return promoted("divmod", both, x1, x2, like=jnp.divmod)


@op()
def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 - x2 * trunc(x1 / x2)`, which has the sign of x1. Zero for an integer x2 of zero.

    Examples:
      >>> je.fmod(jnp.array([7, -7]), 3)
      Array([ 1, -1], dtype=int32)
    """
    return promoted("fmod", _fmod, x1, x2, like=jnp.fmod)


@op()
def ceil_divide(a: ArrayLike, b: ArrayLike) -> Array:
    """The exact quotient `a / b`, rounded up. An integer b of zero acts as in `floor_divide`.

    Examples:
      >>> je.ceil_divide(jnp.array([7, -7]), 2)
      Array([ 4, -3], dtype=int32)
    """
    return promoted("ceil_divide", _ceil_divide, a, b, like=_plain_ceil_divide)


def _plain_ceil_divide(a: Array, b: Array) -> Array:
    floor = jnp.floor_divide(a, b)
    if is_float(floor):  # widened, as XLA takes minutes to compile this for some 8-bit floats
        x, y = (compat.convert(promote(v, floor)[0], working(floor.dtype)) for v in (a, b))
        return compat.convert(-jnp.floor_divide(-x, y), floor.dtype, jax.typeof(floor).weak_type)
    return jnp.where(jnp.remainder(a, b) == 0, floor, floor + 1)


@op()
def euclidean_divide(a: ArrayLike, b: ArrayLike) -> Array:
    """The integer quotient that leaves a remainder in `[0, |b|)`. Zero where b is zero.

    Examples:
      >>> je.euclidean_divide(-7, jnp.array([2, -2, 0]))
      Array([-4,  4,  0], dtype=int32)
    """

    def formula(x: Array, y: Array) -> Array:
        return jnp.where(y == 0, 0, quotients.integer_quotient(x, y, "euclid"))

    return promoted("euclidean_divide", formula, a, b, like=integers_only(_euclidean_divide))


@op()
def euclidean_mod(a: ArrayLike, b: ArrayLike) -> Array:
    """The integer remainder in `[0, |b|)`. Zero where b is zero.

    Examples:
      >>> je.euclidean_mod(-7, jnp.array([2, -3, 0]))
      Array([1, 2, 0], dtype=int32)
    """
    formula = functools.partial(quotients.integer_remainder, direction="euclid")
    return promoted("euclidean_mod", formula, a, b, like=integers_only(_euclidean_mod))


def _euclidean_divide(x: Array, y: Array) -> Array:
    adjustment = jnp.where(lax.rem(x, y) < 0, lax.sign(y), 0)
    return jnp.where(y == 0, 0, lax.div(x, y) - adjustment)


def _euclidean_mod(x: Array, y: Array) -> Array:
    return jnp.where(y == 0, 0, x - _euclidean_divide(x, y) * y)


def _floor_divide(x: Array, y: Array) -> Array:
    return _floor(x, y) if is_float(x) else _integer_quotient(x, y, "down")


def _ceil_divide(x: Array, y: Array) -> Array:
    return _ceil(x, y) if is_float(x) else _integer_quotient(x, y, "up")


def _remainder(x: Array, y: Array) -> Array:
    return _float_remainder(x, y) if is_float(x) else quotients.integer_remainder(x, y, "down")


def _fmod(x: Array, y: Array) -> Array:
    return _float_fmod(x, y) if is_float(x) else quotients.integer_remainder(x, y, "zero")


def _integer_quotient(x: Array, y: Array, direction: quotients.Direction) -> Array:
    all_ones = ~jnp.zeros_like(x)
    by_zero = jnp.where(x == 0, all_ones, all_ones - 1) if x.dtype.kind == "i" else all_ones
    return jnp.where(y == 0, by_zero, quotients.integer_quotient(x, y, direction))


@with_derivatives(None, None)
def _floor(x: Array, y: Array) -> Array:
    return intrinsics.recast(quotients.float_floor(widen(x), widen(y), x.dtype), x.dtype)


@with_derivatives(None, None)
def _ceil(x: Array, y: Array) -> Array:
    return intrinsics.recast(-quotients.float_floor(-widen(x), widen(y), x.dtype), x.dtype)


@with_tangents(lambda t, x, y: t, lambda t, x, y: t * -_floor(x, y))
def _float_remainder(x: Array, y: Array) -> Array:
    return intrinsics.recast(quotients.float_remainder(widen(x), widen(y), x.dtype), x.dtype)


def _truncated(x: Array, y: Array) -> Array:
    size = _floor(lax.abs(x), lax.abs(y))
    return jnp.where((x < 0) == (y < 0), size, -size)


@with_tangents(lambda t, x, y: t, lambda t, x, y: t * -_truncated(x, y))
def _float_fmod(x: Array, y: Array) -> Array:
    return intrinsics.recast(quotients.float_fmod(widen(x), widen(y), x.dtype), x.dtype)


true_divide = alias("true_divide", divide)
mod = alias("mod", remainder)
