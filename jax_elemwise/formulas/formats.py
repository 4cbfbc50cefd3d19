"""The operations of `lax` that work on a float's bits. No target has an instruction for them."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise._jax import compat
from jax_elemwise.formulas.precision import working
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.ir.features import Feature, if_feature


def nextafter(x: Array, y: Array) -> Array:
    """Where the arithmetic flushes subnormals, the operands are compared by their bits."""
    a, b = bits_of(x), bits_of(y)
    limits = jnp.iinfo(a.dtype)
    size, goal = a & limits.max, b & limits.max
    start, end = (compat.convert(v, working(x.dtype)) for v in (x, y))

    def test(by_value: Array, by_bits: Array) -> Array:
        return if_feature(Feature.SUBNORMALS, then=by_value, otherwise=by_bits)

    outward = test((start < end) != (a < 0), (size < goal) & ((a ^ b) >= 0))
    moved, smallest = jnp.where(outward, a + 1, a - 1), (b & limits.min) | 1
    moved = jnp.where(test(start == 0, size == 0), smallest, moved)
    arrived = test(start == end, (a == b) | (size | goal == 0))
    result = jnp.where(arrived, y, lax.bitcast_convert_type(moved, x.dtype))
    return jnp.where((start != start) | (end != end), np.nan, result)


@functools.cache
def reducing_precision(exponent_bits: int, mantissa_bits: int) -> Callable[[Array], Array]:
    """What rounds to nearest even in a narrower format. One with fewer exponents has no subnormals.

    As on XLA, a float8 is reduced as the float16 of its value.
    """

    def reduced(given: Array) -> Array:
        own = jnp.finfo(given.dtype)
        if exponent_bits >= max(own.nexp, 5) and mantissa_bits >= own.nmant:
            return given
        # Only in their own format do the subnormals of float16 keep their place in the bits.
        in_half = own.nexp <= 5 <= exponent_bits
        x = result = compat.convert(given, np.float16 if in_half else working(given.dtype))
        info = jnp.finfo(x.dtype)
        if (dropped := info.nmant - mantissa_bits) > 0:
            bias = ((bits_of(x) >> dropped) & 1) + ((1 << dropped - 1) - 1)
            result = lax.bitcast_convert_type((bits_of(x) + bias) & (-1 << dropped), x.dtype)
        if exponent_bits < info.nexp:
            top, size = 2 ** (exponent_bits - 1), abs(result)
            size = jnp.where(size < 2.0 ** (2 - top), 0, jnp.where(size >= 2.0**top, np.inf, size))
            result = copysign(size, x)
        return jnp.where(x != x, x, result)

    return reduced
