"""Float32 and float64 values taken apart into integers, and put together again.

Only bits are read, so subnormals come out right even where the arithmetic flushes them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_elemwise.ir.intrinsics import with_sign_of


def integer_type(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"i{np.dtype(dtype).itemsize}")


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, integer_type(x.dtype))


def copysign(x: Array | float, source: Array) -> Array:
    """One logic instruction. It has no derivative."""
    return with_sign_of(source, x)


def split(x: Array) -> tuple[Array, Array]:
    """Integers with `|x| = significand * 2**exponent`, the significand's top bit set if x != 0."""
    info = jnp.finfo(x.dtype)
    magnitude = bits_of(x) & jnp.iinfo(integer_type(x.dtype)).max
    field = jnp.maximum(magnitude >> info.nmant, 1)
    significand = magnitude - ((field - 1) << info.nmant)
    shift = lax.clz(significand) - info.nexp
    return significand << shift, field - shift + (info.minexp - 1 - info.nmant)


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """`2**exponent`, for an exponent of a normal number."""
    info = jnp.finfo(dtype)
    field = exponent.astype(integer_type(dtype)) + (1 - info.minexp)
    return lax.bitcast_convert_type(field << info.nmant, dtype)


def scale(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, rounded once.

    Three normal factors span the whole range. The most extreme comes last, so an earlier product
    is inexact only if the result is zero or infinite anyway.
    """
    info, own = jnp.finfo(x.dtype), jnp.iinfo(exponent.dtype)
    low, high = info.minexp, info.maxexp - 1
    left = jnp.clip(exponent, max(3 * low, own.min), min(3 * high, own.max)).astype(np.int32)
    last = jnp.clip(left, low, high)
    middle = jnp.clip(left - last, low, high)
    for part in (left - last - middle, middle, last):
        x = x * power_of_two(part, x.dtype)
    return x


def halves(x: Array) -> tuple[Array, Array]:
    """Two floats that add up to x, each so short that a product of two halves is exact."""
    dropped = (jnp.finfo(x.dtype).nmant + 2) // 2
    # Rounding frees the bit that float64's odd width needs. Truncating float32 cannot overflow.
    nudge = 1 << (dropped - 1) if x.dtype == np.float64 else 0
    high = lax.bitcast_convert_type((bits_of(x) + nudge) & -(1 << dropped), x.dtype)
    return high, x - high
