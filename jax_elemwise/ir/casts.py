"""Casts to narrow floats that round once on XLA, as they do in a kernel.

XLA converts through float32, and rounds at each step. So the source is first rounded to odd: its
low bits are dropped, and the last one kept is set if any of them was. With two bits more than the
target, that value passes through float32 unchanged and rounds as the original would. For bfloat16,
1 + 2^-8 + 2^-40 becomes 1 + 2^-8 + 2^-9, which is still above the tie.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core


def convert(x: Array, **params: Any) -> Array:
    """The primitive `convert_element_type`, correctly rounded. It has no derivative."""
    return core.primitives.convert_element_type_p.bind(odd_for(x, params["new_dtype"]), **params)


def odd_for(x: Array, dtype: np.dtype) -> Array:
    """A stand-in for x that compares with every value and tie of `dtype` as x does.

    It is x itself where XLA's cast to `dtype` rounds once anyway.
    """
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize > 2:
        return x
    if x.dtype == np.float64:
        bits = lax.bitcast_convert_type(x, np.int64)
        return lax.bitcast_convert_type(
            round_to_odd(bits, 52 - jnp.finfo(dtype).nmant - 2), x.dtype
        )
    # Float32 holds every integer that any type but bfloat16 does not overflow on.
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 4 or float(jnp.finfo(dtype).max) < 2**24:
        return x
    wide = np.dtype(f"f{x.dtype.itemsize}")
    digits = jnp.finfo(wide).nmant + 1
    limit = x.dtype.type(1 << digits)
    large = (x > limit) | (x < -limit) if x.dtype.kind == "i" else x > limit
    return odd_for(
        jnp.where(large, round_to_odd(x, 8 * wide.itemsize - digits), x).astype(wide), dtype
    )


def round_to_odd(bits: Any, dropped: int) -> Any:
    """Of an array, or of a code generator's value."""
    low = bits.dtype.type((1 << dropped) - 1)
    return (bits | ((bits & low) + low)) & ~low
