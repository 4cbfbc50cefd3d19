"""Square roots with a chosen rounding, as one instruction or as the same bits without one."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import significands
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.features import Feature, if_feature


def root(x: Array, *, dtype: np.dtype, mode: str, flush: bool) -> Array:
    """The root of a float32 or float64, such that narrowing it to `dtype` rounds as `mode` says."""
    wide = _wide_root(x, mode, flush)
    if dtype == x.dtype:
        return wide
    # Rounding twice in one direction is rounding once. No root is subnormal in a narrow type, so
    # the second rounding clears a fixed number of bits.
    spare = (1 << (jnp.finfo(x.dtype).nmant - jnp.finfo(dtype).nmant)) - 1
    bits = (significands.bits_of(wide) + (spare if mode == "rp" else 0)) & ~spare
    return jnp.where(jnp.isnan(wide), wide, lax.bitcast_convert_type(bits, x.dtype))


def _wide_root(x: Array, mode: str, flush: bool) -> Array:
    if mode == "approx":
        return (intrinsics.flushing_sqrt if flush else intrinsics.full_range_sqrt)(x)
    kept = x
    if flush:
        zero = jnp.copysign(jnp.zeros_like(x), x)
        kept = jnp.where(lax.abs(x) < jnp.finfo(x.dtype).tiny, zero, x)
    direct = intrinsics.ROUNDED_SQRT[mode, flush](x)
    return if_feature(Feature.DIRECTED_ROUNDING, then=direct, otherwise=_integer_root(kept, mode))


def _integer_root(x: Array, mode: str) -> Array:
    """Corrects XLA's root, which may be 2 ULP off, by comparing integer squares."""
    info = jnp.finfo(x.dtype)
    significand, exponent = significands.split(x)
    exponent = exponent + info.nmant
    square = significand << (exponent & 1)

    # digits^2 + rest = square * 2^nmant. The rest is small, so wrapping arithmetic finds it.
    estimate = lax.sqrt(square.astype(x.dtype) * 2.0**info.nmant)
    digits = estimate.astype(square.dtype) - 4
    rest = (square << info.nmant) - digits * digits
    for step in (4, 2, 1):
        cost = step * (2 * digits + step)
        fits = rest >= cost
        digits, rest = jnp.where(fits, digits + step, digits), jnp.where(fits, rest - cost, rest)

    if mode in ("rp", "rn"):
        digits = digits + (rest > (0 if mode == "rp" else digits))
    bits = digits + (((exponent >> 1) - info.minexp) << info.nmant)
    positive = (significands.bits_of(x) > 0) & jnp.isfinite(x)
    special = jnp.where((significand == 0) | (x == np.inf), x, np.nan)
    return jnp.where(positive, lax.bitcast_convert_type(bits, x.dtype), special)
