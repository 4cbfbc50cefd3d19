"""Between real numbers and the integers `q` that stand for `(q - zero_point) * scale`.

What depends only on a scale or a zero point is computed once for a thread's whole vector.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import narrowing
from jax_elemwise.formulas.pairs import halves
from jax_elemwise.formulas.precision import ROUNDER
from jax_elemwise.formulas.significands import as_float, bits_of, copysign
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.features import Feature, if_feature, in_float64

# A quotient beyond this saturates whatever the zero point is.
_BEYOND = 256.0
# Between this and its reciprocal, a scale leaves the low-precision formulas room in float32.
_HUGE = 2.0**100


def real(q: Array, scale: Array, zero_point: Array) -> Array:
    """The value in the scale's dtype, rounded once."""
    return narrowing.offset_from(q, zero_point).astype(scale.dtype) * scale


def nearly_real(q: Array, scale: Array, zero_point: Array) -> Array:
    """`real` in one instruction fewer, with the scale rounded to 22 bits.

    `ROUNDER * scale` is then exact, so `(q + ROUNDER) * scale - ROUNDER * scale` is one fused
    multiply-add. Zero is still zero, and equal scales still cancel.
    """
    short = as_float((bits_of(scale) + 2) & ~3)
    fast = intrinsics.mad(narrowing.biased(q, zero_point), short, -ROUNDER * short)
    plain = real(q, scale, zero_point)
    return if_feature(
        Feature.FMA, then=intrinsics.rare(scale > _HUGE, cold=plain, hot=fast), otherwise=plain
    )


def exactly(x: Array, scale: Array, zero_point: Array, dtype: np.dtype) -> Array:
    """`clamp(rint(x / scale) + zero_point)`, where the division is correctly rounded."""
    if x.dtype == np.float64:
        return _stored(jnp.rint(_float64_quotient(x, scale.astype(x.dtype))), zero_point, dtype)
    # With a correctly rounded reciprocal, one fused correction rounds the quotient correctly too
    # (Markstein), as long as the residual neither overflows nor underflows. One of Newton's steps
    # gives that reciprocal for all but a few dozen significands, and a test tries each of those.
    # Only the one that is all ones goes wrong.
    rough, limit = intrinsics.approx_reciprocal(scale), _BEYOND * scale
    reciprocal = intrinsics.mad(rough, intrinsics.mad(-scale, rough, 1.0), rough)
    bounded = lax.clamp(-limit, narrowing.without_nan(x), limit)
    estimate = bounded * reciprocal
    corrected = intrinsics.mad(intrinsics.mad(-estimate, scale, bounded), reciprocal, estimate)
    extreme = (scale < 1 / _HUGE) | (scale > _HUGE) | (~bits_of(scale) << 9 == 0)
    divided = narrowing.without_nan(x / scale)
    undivided = intrinsics.rare(extreme, cold=divided, hot=corrected)
    quotient = if_feature(Feature.FAST_DIVISION, then=divided, otherwise=undivided)
    whole = in_float64(_nearest_by_float64, x, scale, otherwise=_nearest_quotient(x, scale))
    return if_feature(
        Feature.STRICT,
        then=narrowing.lowered(quotient + ROUNDER, zero_point, dtype),
        otherwise=_stored(whole, zero_point, dtype),
    )


def _float64_quotient(x: Array, scale: Array) -> Array:
    # XLA turns a division by a constant into a product, so its divisor has to depend on x.
    return if_feature(
        Feature.STRICT, then=x / scale, otherwise=x / jnp.where(lax.ne(x, x), x, scale)
    )


def _nearest_quotient(x: Array, scale: Array) -> Array:
    """`rint` of the correctly rounded `x / scale`, for XLA, whose quotient may be a few ULP off.

    The estimate only picks the nearest tie: 2.5 for an estimate of 2.4999. The exact residual `x -
    2.5 scale` then says on which side of it the quotient lies, or that it is within half a ULP, and
    so rounds to the tie itself.
    """
    size, step = _within_range(lax.abs(x), scale)
    below = lax.floor(jnp.minimum(size / step, _BEYOND))
    tie = _shielded(below + 0.5)
    high, low = halves(step)
    residual = (size - tie * high) - tie * low
    half_ulp = as_float(bits_of(tie) & 0x7F800000) * 2.0**-24
    odd = below.astype(np.int32) & 1 == 1
    up = jnp.where(lax.abs(residual) <= half_ulp * step, odd, residual > 0)
    return copysign(jnp.where(up, below + 1, below), x)


def _nearest_by_float64(x: Array, scale: Array) -> Array:
    """A quotient of float32 values is never within 2^-49 of a tie of that type."""
    return jnp.rint((x * (1 / scale)).astype(np.float32))


def _within_range(x: Array, scale: Array) -> tuple[Array, Array]:
    """Scales x and `scale` by one power of two, so that no later step is subnormal."""
    factor = jnp.where(scale < 1, np.float32(2.0**62), np.float32(2.0**-62))
    return _shielded(x * factor), _shielded(scale * factor)


def _shielded(x: Array) -> Array:
    """The same normal float32, hidden from XLA's simplifier."""
    return lax.reduce_precision(x, 8, 23)


def _stored(whole: Array, zero_point: Array, dtype: np.dtype) -> Array:
    return (narrowing.without_nan(whole) + zero_point.astype(whole.dtype)).astype(dtype)


def nearly(y: Array, scale: Array, zero_point: Array, dtype: np.dtype, may_be_nan: bool) -> Array:
    """As `exactly`, but by a reciprocal. It differs only within a few ULP of a tie."""
    number = narrowing.without_nan(y) if may_be_nan else y
    tiny = _reciprocal(scale * (1 / _HUGE)) * (1 / _HUGE)
    reciprocal = intrinsics.rare(scale > _HUGE, cold=tiny, hot=_reciprocal(scale))
    # The reciprocal of a huge scale is subnormal.
    divided = intrinsics.rare(
        scale > _HUGE, cold=number / scale + ROUNDER, hot=intrinsics.mad(number, 1 / scale, ROUNDER)
    )
    shifted = if_feature(
        Feature.SUBNORMALS, then=intrinsics.mad(number, reciprocal, ROUNDER), otherwise=divided
    )
    return if_feature(
        Feature.STRICT,
        then=narrowing.lowered(shifted, zero_point, dtype),
        otherwise=_stored(jnp.rint(jnp.divide(*_within_range(y, scale))), zero_point, dtype),
    )


def _reciprocal(x: Array) -> Array:
    """Within 1 ULP up to 2^125, and exact for a power of two, without the special-function unit.

    Negating the bits nearly negates the logarithm, which is right to 5%. Each of Newton's steps
    squares that error.
    """
    r = as_float(0x7EF311C7 - bits_of(x))
    for _ in range(3):
        r = intrinsics.mad(r, intrinsics.mad(-x, r, 1.0), r)
    return r
