"""Float32 and float64 values taken apart into integers, and put together again.

Only bits are read, so subnormals come out right even where the arithmetic flushes them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_elemwise.ir.dtypes import signed
from jax_elemwise.ir.intrinsics import with_sign_of


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, signed(x.dtype))


def as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.dtype(f"f{bits.dtype.itemsize}"))


def sign_bit(x: Array) -> Array:
    return bits_of(x) & jnp.iinfo(signed(x.dtype)).min


def flipped(x: Array, sign: Array) -> Array:
    """x, negated if the word `sign` is the sign bit and unchanged if it is 0."""
    return as_float(bits_of(x) ^ sign)


def copysign(x: Array | float, source: Array) -> Array:
    """One logic instruction. It has no derivative."""
    return with_sign_of(source, x)


def split(x: Array) -> tuple[Array, Array]:
    """Integers with `|x| = significand * 2**exponent`, the significand's top bit set if x != 0."""
    info = jnp.finfo(x.dtype)
    magnitude = bits_of(x) & jnp.iinfo(signed(x.dtype)).max
    field = jnp.maximum(magnitude >> info.nmant, 1)
    significand = magnitude - ((field - 1) << info.nmant)
    shift = lax.clz(significand) - info.nexp
    return significand << shift, field - shift + (info.minexp - 1 - info.nmant)


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """`2**exponent`, for an exponent of a normal number."""
    info = jnp.finfo(dtype)
    field = exponent.astype(signed(np.dtype(dtype))) + (1 - info.minexp)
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
