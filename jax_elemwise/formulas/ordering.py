"""Comparisons and bounds of the numbers given, where promotion would change one of them.

JAX first casts both operands to one dtype. That wraps 300 to 44 beside a uint8, turns the uint32
2^31 negative beside an int32, and rounds the int32 2^24 + 1 beside a float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import narrowing
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.formulas.precision import is_float, working


def compared(relation: Formula, x: Array, y: Array) -> Array:
    """`relation(x, y)` for a comparison of `jnp`, such as `jnp.less`."""
    common = jax.dtypes.result_type(x, y)
    if _holds(common, x.dtype) and _holds(common, y.dtype):
        return relation(x, y)
    # The work falls on the operand that promotion changes. Often that is a scalar.
    if not _holds(common, x.dtype):
        return _with_other(lambda a, b: relation(b, a), y, x)
    return _with_other(relation, x, y)


def _with_other(relation: Formula, x: Array, y: Array) -> Array:
    if is_float(y):
        return _with_python_float(relation, x, y)
    if is_float(x):
        x = compat.convert(x, working(x.dtype))
        if _holds(x.dtype, y.dtype):
            return relation(x, y.astype(x.dtype))
    # No value of x's dtype lies between y and `near`, so only where x is `near` can they disagree.
    near = narrowing.saturated(y, x.dtype)
    tie = relation(near.astype(y.dtype), y)
    if is_float(x):  # y may have been rounded up to just past its own range
        tie = jnp.where(near < float(jnp.iinfo(y.dtype).max + 1), tie, relation(1, 0))
    return jnp.where(x == near, tie, relation(x, near))


def _with_python_float(relation: Formula, x: Array, y: Array) -> Array:
    """As in JAX and NumPy, y takes the dtype of x, unless it is outside that dtype's range."""
    own, other = jnp.finfo(x.dtype), jnp.finfo(y.dtype)
    if own.maxexp == other.maxexp:
        return relation(x, y)
    beyond = (abs(y) > float(own.max)) | (abs(y) < float(own.smallest_subnormal))
    rounded, wide = (compat.convert(v.astype(x.dtype), y.dtype) for v in (y, x))
    return relation(wide, jnp.where(beyond, y, rounded))


def distance(x: Array, y: Array, dtype: np.dtype) -> Array:
    """`|x - y|` in a float type, even of integers that it cannot tell apart."""

    def parts(v: Array) -> tuple[Array, Array | int]:
        if is_float(v) or _holds(dtype, v.dtype):
            return compat.convert(v, dtype), 0
        low = v & v.dtype.type((1 << 4 * v.dtype.itemsize) - 1)
        return compat.convert(v - low, dtype), compat.convert(low, dtype)

    if is_float(x) and is_float(y):
        return abs(compat.convert(x, dtype) - compat.convert(y, dtype))
    (x_high, x_low), (y_high, y_low) = parts(x), parts(y)
    return abs((x_high - y_high) + (x_low - y_low))


def bounded(function: Formula, *operands: ArrayLike) -> Array:
    """`function`, which selects by order, of operands that saturate instead of wrapping around.

    Saturation keeps the order, so the result is the exact one, saturated.
    """
    common = jax.eval_shape(function, *operands).dtype
    # A float that overflows to an infinity keeps its order too, but not one that becomes NaN.
    keeps_order = jnp.issubdtype(common, jnp.floating) and np.isinf(np.array(np.inf).astype(common))

    def fitted(x: ArrayLike) -> ArrayLike:
        if keeps_order or _holds(common, jax.typeof(x).dtype):
            return x
        if type(x) is int:  # a default, which is small
            return max(x, 0) if jnp.issubdtype(common, jnp.unsignedinteger) else x
        return narrowing.saturated(jnp.asarray(x), common)

    return function(*map(fitted, operands))


def _holds(dtype: np.dtype, other: np.dtype) -> bool:
    """Whether every value of `other` is one of `dtype`, to which JAX promotes it."""
    if other in (dtype, np.bool_):
        return True
    if jnp.issubdtype(other, jnp.floating):
        return dtype.itemsize > other.itemsize
    limits = jnp.iinfo(other)
    if jnp.issubdtype(dtype, jnp.floating):
        return limits.bits <= jnp.finfo(dtype).nmant + 1
    return jnp.iinfo(dtype).min <= limits.min and limits.max <= jnp.iinfo(dtype).max
