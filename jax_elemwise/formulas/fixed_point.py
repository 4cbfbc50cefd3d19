"""Integer products and shifts that round instead of truncating."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.ir import intrinsics


def rounded_high_product(a: Array, b: Array, *, portable: bool = False) -> Array:
    """`(a * b + 2**(n - 1)) >> n` for a type of n value bits, saturated."""
    info = jnp.iinfo(a.dtype)
    signed = info.min < 0
    digits = info.bits - signed
    if info.bits <= 16:
        wide = np.int32 if signed else np.uint32
        product = (a.astype(wide) * b.astype(wide) + (1 << (digits - 1))) >> digits
        return jnp.minimum(product, info.max).astype(a.dtype)
    high = (intrinsics.portable_high_product if portable else intrinsics.high_product)(a, b)
    low = a * b
    top = lax.shift_right_logical(low, jnp.asarray(digits - 1, a.dtype))
    if not signed:
        return high + top
    least, most = a.dtype.type(info.min), a.dtype.type(info.max)
    return jnp.where((a == least) & (b == least), most, 2 * high + ((top + 1) >> 1))


def rounded_shift(x: Array, shift: Array, dtype: np.dtype) -> Array:
    """`x / 2**shift`, ties away from zero, clamped to `dtype`. A negative shift counts as huge."""
    own, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    size = max(x.dtype.itemsize, 4)
    wide, unsigned = x.astype(f"i{size}" if own.min else f"u{size}"), np.dtype(f"u{size}")
    count = shift.astype(f"u{max(shift.dtype.itemsize, 4)}")
    count = jnp.minimum(count, own.bits + 1).astype(unsigned)
    if own.bits <= 16:
        # There is room to double x, which makes a half exact even for a count of zero.
        wide, count = x.astype(np.int32), count.astype(np.int32)
        result = (2 * wide + (1 << count) + (wide >> 31)) >> (count + 1)
    else:
        magnitude = jnp.abs(wide).astype(unsigned)
        # The last bit shifted out rounds. A count of zero wraps to a shift that leaves nothing.
        magnitude = (magnitude >> count) + ((magnitude >> (count - 1)) & 1)
        result = jnp.where(wide < 0, -magnitude, magnitude).astype(wide.dtype)
    if target.min > own.min:
        result = jnp.maximum(result, np.asarray(target.min, result.dtype))
    if target.max < own.max:
        result = jnp.minimum(result, np.asarray(target.max, result.dtype))
    return result.astype(dtype)
