"""The square root, and multiplication by powers of two and by constants."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_elemwise.formulas import significands, square_roots
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.precision import widen
from jax_elemwise.ir import dtypes, intrinsics
from jax_elemwise.ops.define import alias, elementwise, floating, op, promoted, result_dtype
from jax_elemwise.ops.rounding_modes import RoundingMode, checked_flush, checked_mode


@op("rounding_mode", "flush_to_zero")
def sqrt(
    x: ArrayLike,
    /,
    *,
    rounding_mode: RoundingMode | str = RoundingMode.RN,
    flush_to_zero: bool = False,
) -> Array:
    """The square root, rounded as asked.

    Args:
      x: The values. Integers are promoted to floats.
      rounding_mode: `RN`, `RZ`, `RM` or `RP` for any float, or `APPROX` for float32.
      flush_to_zero: Whether a subnormal input counts as zero. For float32 only.

    Raises:
      ValueError: For another rounding mode.
      TypeError: For a control that the dtype does not take.

    Examples:
      >>> je.sqrt(jnp.array([4.0, 9.0]))
      Array([2., 3.], dtype=float32)
      >>> [je.sqrt(jnp.float16(2), rounding_mode=mode).item() for mode in ("rz", "rp")]
      [1.4140625, 1.4150390625]
    """
    result = result_dtype("sqrt", jnp.sqrt, x)
    mode = checked_mode("sqrt", rounding_mode, _SQRT_MODES, result)
    flush = checked_flush("sqrt", flush_to_zero, result)
    if mode is not RoundingMode.RN and result not in dtypes.FLOATS:
        raise TypeError(f"sqrt: rounding_mode {mode.value!r} is not available for {result}")
    if mode is RoundingMode.RN and not flush:
        return promoted("sqrt", _nearest_root, x, like=jnp.sqrt)
    formula = functools.partial(_root, mode=mode.value, flush=flush)
    return floating("sqrt", formula, x, like=jnp.sqrt)


_SQRT_MODES = tuple(map(RoundingMode, ("rn", "rz", "rm", "rp", "approx")))


def _root_slope(x: Array, **_: Any) -> Array:
    # The slope is that of the true root, whichever way the value was rounded.
    return 0.5 / lax.sqrt(x)


_nearest_root = with_derivatives(_root_slope)(lambda x: lax.sqrt(x))
_root = with_derivatives(_root_slope)(square_roots.root)


@op()
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2**x2` for an integer x2, rounded once.

    Examples:
      >>> je.ldexp(3.0, jnp.array([-1, 4]))
      Array([ 1.5, 48. ], dtype=float32)
    """
    return elementwise("ldexp", _ldexp, x1, x2, like=jnp.ldexp)


def _ldexp(x: Array, exponent: Array) -> Array:
    x = x.astype(result_dtype("ldexp", jnp.ldexp, x, exponent))
    exponent = exponent.astype(np.int32) if exponent.dtype == bool else exponent
    return intrinsics.recast(significands.scale(widen(x), exponent), x.dtype)


@op()
def deg2rad(x: ArrayLike, /) -> Array:
    """Degrees as radians.

    Examples:
      >>> je.deg2rad(jnp.array([0, 180]))
      Array([0.       , 3.1415927], dtype=float32)
    """
    return floating("deg2rad", lambda x, dtype: x * (math.pi / 180), x, like=jnp.deg2rad)


@op()
def rad2deg(x: ArrayLike, /) -> Array:
    """Radians as degrees.

    Examples:
      >>> je.rad2deg(jnp.array([0, np.pi]))
      Array([  0., 180.], dtype=float32)
    """
    return floating("rad2deg", lambda x, dtype: x * (180 / math.pi), x, like=jnp.rad2deg)


radians = alias("radians", deg2rad)
degrees = alias("degrees", rad2deg)
