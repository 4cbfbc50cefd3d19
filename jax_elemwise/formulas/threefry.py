"""JAX's default random bits: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011).

An element's bits are the cipher of its position under the key, so a kernel needs no state.
"""

import numpy as np
from jax import Array

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def bits(key_high: Array, key_low: Array, position: Array, dtype: np.dtype) -> Array:
    """What `jax.random.bits` gives at a row-major position. All three are uint32."""
    schedule = (key_high, key_low, key_high ^ key_low ^ _PARITY)
    a, b = key_high, position + key_low
    for round_ in range(20):
        turn = _ROTATIONS[round_ % 8]
        a = a + b
        b = ((b << turn) | (b >> 32 - turn)) ^ a
        if round_ % 4 == 3:
            n = round_ // 4 + 1
            a, b = a + schedule[n % 3], b + (schedule[(n + 1) % 3] + n)
    if dtype.itemsize == 8:
        return (a.astype(dtype) << 32) | b.astype(dtype)
    return (a ^ b).astype(dtype)
