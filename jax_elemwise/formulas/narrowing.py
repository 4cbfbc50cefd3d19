"""Conversions that saturate, kept off the GPU's slow conversion unit."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.precision import ROUNDER
from jax_elemwise.formulas.significands import as_float, bits_of
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.features import Feature, if_feature

# The bits of `ROUNDER`. Only kernels use it, as XLA would cancel the constant.
_ROUNDER_BITS = 0x4B400000


def biased(q: Array, origin: Array | int) -> Array:
    """`q - origin + ROUNDER` in float32, for integers of up to 16 bits and an int32 `origin`."""
    return as_float(q.astype(np.int32) + (_ROUNDER_BITS - origin))


def offset_from(q: Array, origin: Array | int = 0) -> Array:
    """`q - origin` in float32, for the same operands as `biased`."""
    plain = (q.astype(np.int32) - origin).astype(np.float32)
    return if_feature(
        Feature.SPECIAL_FUNCTION_UNIT, then=biased(q, origin) - ROUNDER, otherwise=plain
    )


def without_nan(x: Array) -> Array:
    return jnp.where(lax.ne(x, x), 0, x)


def lowered(shifted: Array, origin: Array, dtype: np.dtype) -> Array:
    """`n + origin` clamped to an integer type, given `shifted = n + ROUNDER`."""
    return (shifted - as_float(_ROUNDER_BITS - origin)).astype(dtype)


def saturated(x: Array, dtype: np.dtype) -> Array:
    """x rounded to nearest even and clamped to the finite range of `dtype`, with `lax` alone."""
    if x.dtype == bool or dtype == np.bool_:
        return x.astype(dtype)
    if jnp.issubdtype(x.dtype, jnp.integer):
        if jnp.issubdtype(dtype, jnp.integer):
            own, other = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
            wide = x if own.bits >= 8 else x.astype(np.int8)
            low, high = max(own.min, other.min), min(own.max, other.max)
            return _clamped(wide, low, high).astype(dtype)
        if jnp.iinfo(x.dtype).max <= float(jnp.finfo(dtype).max):
            return x.astype(dtype)
    # A type that an integer can overflow is so narrow that float32 holds its whole range exactly.
    wide = x.astype(np.float64 if np.float64 in (x.dtype, dtype) else np.float32)
    if jnp.issubdtype(dtype, jnp.floating):
        limits = jnp.finfo(dtype)
        return _clamped(wide, float(limits.min), float(limits.max)).astype(dtype)
    whole, info = jnp.rint(wide), jnp.iinfo(dtype)
    if info.bits < 8:
        whole = _clamped(whole, info.min, info.max).astype(np.int8)
    return whole.astype(dtype)  # which saturates, and gives 0 for NaN


def _clamped(x: Array, low: float, high: float) -> Array:
    bounds = [np.asarray(bound, x.dtype) for bound in (low, high)]
    # Unlike `clamp`, selecting leaves the derivative at 1 on the bounds themselves.
    return jnp.where(x < bounds[0], bounds[0], jnp.where(x > bounds[1], bounds[1], x))


def saturate(x: Array, dtype: np.dtype) -> Array:
    """`saturated` for a scalar program, with shorter forms for the kernel."""
    plain = saturated(x, dtype)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype == np.float64:
        return plain
    wide = x.astype(np.float32)
    if dtype in intrinsics.SATURATED_PAIR:
        pair = intrinsics.SATURATED_PAIR[dtype](wide, wide)
        fast = lax.bitcast_convert_type(pair.astype(np.uint8), dtype)
    elif dtype.kind in "iu" and dtype.itemsize == 2:
        info = jnp.iinfo(dtype)
        bounded = lax.clamp(np.float32(info.min), without_nan(wide), np.float32(info.max))
        fast = bits_of(bounded + ROUNDER).astype(dtype)
    elif jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4:
        largest = np.float32(jnp.finfo(dtype).max)
        fast = lax.clamp(-largest, wide, largest).astype(dtype)
    else:
        return plain
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=fast, otherwise=plain)
