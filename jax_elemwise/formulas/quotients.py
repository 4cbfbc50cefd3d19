"""Quotients rounded to an integer, and their remainders, for integers and floats.

Floats come in their working precision, with the `dtype` that they were widened from.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import narrowing, significands
from jax_elemwise.formulas.precision import ROUNDER, is_low_precision, rounder
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.ir import dtypes, intrinsics
from jax_elemwise.ir.features import Feature, if_feature

# "euclid" rounds so that the remainder is never negative.
Direction = Literal["down", "up", "zero", "euclid"]


def integer_quotient(x: Array, y: Array, direction: Direction) -> Array:
    """`x / y` rounded in `direction`, wrapping on overflow. Unspecified for a zero divisor."""
    xla = _from_truncated(lax.div(x, y), x, y, direction)
    if x.dtype.itemsize == 8:
        huge = _is_huge(x) | _is_huge(y)
        quick = intrinsics.rare(huge, cold=xla, hot=_by_float64(x, y, direction))
        fused = if_feature(Feature.FMA, then=quick, otherwise=xla)
        xla = if_feature(Feature.FAST_DIVISION, then=fused, otherwise=xla)
    if x.dtype.itemsize > 2:
        kernel = _from_truncated(_by_multiplier(x, y), x, y, direction)
        return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=kernel, otherwise=xla)
    return if_feature(Feature.FMA, then=_by_reciprocal(x, y, direction)[0], otherwise=xla)


def integer_remainder(x: Array, y: Array, direction: Direction) -> Array:
    """What `integer_quotient` leaves, and zero for a zero divisor."""
    general = jnp.where(y == 0, 0, x - integer_quotient(x, y, direction) * y)
    kernel = general if x.dtype.itemsize > 2 else _by_reciprocal(x, y, direction)[1]
    xla = lax.rem(x, jnp.where(y == 0, 1, y)) if direction == "zero" else general
    return if_feature(Feature.FMA, then=kernel, otherwise=xla)


def _from_truncated(quotient: Array, x: Array, y: Array, direction: Direction) -> Array:
    # The GPU has no divider, so a second division for the remainder would double the work.
    rest = x - quotient * y
    if direction == "zero":
        return quotient
    if direction == "euclid":
        return quotient - jnp.where(rest < 0, lax.sign(y), 0)
    negative = (rest < 0) != (y < 0)
    if direction == "down":
        return quotient - ((rest != 0) & negative)
    return quotient + ((rest != 0) & ~negative)


def _is_huge(x: Array) -> Array:
    return (x + 2**50).astype(np.uint64) >> 51 != 0 if x.dtype.kind == "i" else x >> 50 != 0


def _by_float64(x: Array, y: Array, direction: Direction) -> Array:
    """For 64-bit integers under 2^50 in size, whose rounded quotient never crosses an integer.

    No processor divides vectors of integers. Adding the bits of 1.5 * 2^52 converts both ways.
    """
    offset = np.float64(1.5 * 2**52)
    word = offset.view(x.dtype)
    a, b = (lax.bitcast_convert_type(v + word, np.float64) - offset for v in (x, y))
    if direction == "euclid":
        whole = _times_sign(lax.floor(a / lax.abs(b)), b)
    elif direction == "zero":
        whole = intrinsics.truncate(a / b)
    else:
        whole = lax.floor(a / b) if direction == "down" else lax.ceil(a / b)
    return lax.bitcast_convert_type(whole + offset, x.dtype) - word


def _by_multiplier(x: Array, y: Array) -> Array:
    """The truncated quotient, by a division that only the divisor enters, so a scalar pays once.

    With m = floor((2^n - 1) / |y|), the high half of m |x| is the quotient or one less.
    """
    unsigned = dtypes.unsigned(x.dtype)
    numerator, divisor = (jnp.abs(v).astype(unsigned) for v in (x, y))
    multiplier = lax.div(~jnp.zeros_like(divisor), divisor)
    estimate = intrinsics.high_product(numerator, multiplier)
    size = (estimate + (numerator - estimate * divisor >= divisor)).astype(x.dtype)
    return jnp.where((x ^ y) < 0, -size, size)


def _by_reciprocal(x: Array, y: Array, direction: Direction) -> tuple[Array, Array]:
    """Quotient and remainder for up to 16 bits, in float32.

    x/y is a multiple of 1/|y|, so its floor is the integer nearest to x/y - (1 - 1/|y|) / 2, with a
    margin of 1/(2|y|). The arithmetic errs by under 2^-21 |x/y|, a sixteenth of that margin.
    """
    # Converting small integers shares the reciprocal's slow unit, which has room for only one.
    numerator = x.astype(np.float32)
    divisor = narrowing.biased(y, 0) - ROUNDER
    reciprocal = intrinsics.approx_reciprocal(divisor)
    toward_floor = intrinsics.mad(lax.abs(reciprocal), 0.5, -0.5)
    offset = {
        "down": toward_floor,
        "up": -toward_floor,
        "euclid": _times_sign(toward_floor, divisor),
        "zero": _times_sign(_times_sign(toward_floor, divisor), numerator),
    }[direction]
    shifted = intrinsics.mad(numerator, reciprocal, offset) + ROUNDER
    rest = intrinsics.mad(ROUNDER - shifted, divisor, numerator + ROUNDER)
    rest = jnp.where(divisor == 0, ROUNDER, rest)
    return bits_of(shifted).astype(x.dtype), bits_of(rest).astype(x.dtype)


def _times_sign(x: Array, source: Array) -> Array:
    return significands.flipped(x, significands.sign_bit(source))


def float_floor(x: Array, y: Array, dtype: np.dtype) -> Array:
    """The floor of the exact `x / y`, rounded once."""
    unusual, floor, _ = _small_quotient(x, y, dtype)
    general = _long_division(x, y)
    return if_feature(
        Feature.FMA, then=intrinsics.rare(unusual, cold=general, hot=floor), otherwise=general
    )


def float_remainder(x: Array, y: Array, dtype: np.dtype) -> Array:
    """`x - y * floor(x / y)`, rounded once, with the sign of y."""
    unusual, _, rest = _small_quotient(x, y, dtype)
    truncated = lax.rem(x, y)
    size = bits_of(truncated) & jnp.iinfo(dtypes.signed(x.dtype)).max
    wraps = (size != 0) & ((bits_of(x) ^ bits_of(y)) < 0)
    # A CPU would take a subnormal `truncated` for zero. Its bits, scaled up, say what it is.
    info = jnp.finfo(x.dtype)
    scaled = (lax.abs(y) * 2.0**info.nmant - size.astype(x.dtype) * info.tiny) * 2.0**-info.nmant
    faint = (size < 1 << info.nmant) & (lax.abs(y) < 1)
    general = jnp.where(wraps, jnp.where(faint, scaled, truncated + y), truncated)
    cold = if_feature(Feature.SUBNORMALS, then=general, otherwise=_scaled_remainder(x, y))
    kernel = intrinsics.rare(unusual, cold=cold, hot=rest)
    return copysign(if_feature(Feature.FMA, then=kernel, otherwise=general), y)


def _scaled_remainder(x: Array, y: Array) -> Array:
    """`float_remainder` up to its sign, through no subnormal number.

    A small divisor is scaled up. What that leaves of x is then small enough to be scaled too.
    """
    up = 2.0 ** (jnp.finfo(x.dtype).nmant + 2)
    scale = jnp.where(lax.abs(y) < 1, lax.full_like(y, up), lax.full_like(y, 1))
    rest = lax.rem(lax.rem(x, y * scale) * scale, y * scale)
    return jnp.where((rest != 0) & ((x < 0) != (y < 0)), rest + y * scale, rest) / scale


def float_fmod(x: Array, y: Array, dtype: np.dtype) -> Array:
    """`x - y * trunc(x / y)`, which is always exact."""
    unusual, _, rest = _small_quotient(lax.abs(x), lax.abs(y), dtype)
    general = lax.rem(x, y)
    kernel = intrinsics.rare(unusual, cold=general, hot=copysign(rest, x))
    return if_feature(Feature.FMA, then=kernel, otherwise=general)


def _small_quotient(x: Array, y: Array, dtype: np.dtype) -> tuple[Array, ...]:
    """Whether the operands are beyond the hot path, the floor of x/y, and the remainder up to sign.

    For kernels only: HLO cannot fuse.
    """
    corrected = _corrected_quotient(x, y)
    if not is_low_precision(dtype):
        return corrected
    forms = zip(_short_quotient(x, y), corrected, strict=True)
    return tuple(if_feature(Feature.FAST_DIVISION, then=a, otherwise=b) for a, b in forms)


def _short_quotient(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """The floor of the rounded quotient is right unless it leaves a negative remainder.

    That is rare for operands of few digits, whose quotient is an integer or far from one. The bits
    also tell a NaN, and a negative remainder that was flushed to zero.
    """
    quotient = x / y
    floor = lax.floor(quotient)
    rest = intrinsics.mad(-floor, lax.abs(y), _times_sign(x, y))
    positive = lax.bitcast_convert_type(rest, np.uint32) < np.float32(np.inf).view(np.uint32)
    return ~(positive & (lax.abs(quotient) < 2.0**24)), floor, rest


def _corrected_quotient(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """The estimate is within 1/4 of x/y, so the nearest integer is the floor or one more.

    The sign of a fused `x - nearest * y` is exact and tells which.
    """
    info = jnp.finfo(x.dtype)
    numerator, divisor = _times_sign(x, y), lax.abs(y)
    if x.dtype == np.float32:
        estimate = numerator * intrinsics.approx_reciprocal(divisor)
    else:
        estimate = numerator / divisor
    nearest = (estimate + rounder(x.dtype)) - rounder(x.dtype)
    floor = jnp.where(intrinsics.mad(-nearest, divisor, numerator) < 0, nearest - 1, nearest)
    # Above the second bound the reciprocal is flushed to zero. A NaN fails either test.
    usual = (lax.abs(estimate) < 2.0 ** (info.nmant - 3)) & (divisor < 2.0 ** (info.maxexp - 3))
    # Under this bound, a residual may be subnormal.
    normal = usual & (divisor > 2.0 ** (info.minexp + info.nmant + 1))
    usual = if_feature(Feature.SUBNORMALS, then=usual, otherwise=normal)
    return ~usual, copysign(floor, estimate), intrinsics.mad(-floor, divisor, numerator)


def _long_division(x: Array, y: Array) -> Array:
    """`float_floor` for all operands, from the significands' integer quotient and remainder."""
    width = jnp.finfo(x.dtype).nmant
    (a, a_exponent), (b, b_exponent) = significands.split(x), significands.split(y)
    doubled = (a < b).astype(a.dtype)
    a, exponent = a << doubled, a_exponent - b_exponent - doubled - width

    # |x/y| = (digits + rest/b) * 2^exponent. A float division gives the digits to within 3, so the
    # rest is small, and wrapping arithmetic finds it although both of its terms overflow.
    digits = (a.astype(x.dtype) / b.astype(x.dtype) * 2.0**width).astype(a.dtype) - 4
    rest = (a << width) - digits * b
    for step in (4, 2, 1):
        fits = rest >= step * b
        digits, rest = (
            jnp.where(fits, digits + step, digits),
            jnp.where(fits, rest - step * b, rest),
        )

    negative = (bits_of(x) ^ bits_of(y)) < 0
    dropped = jnp.clip(-exponent, 0, width + 1)
    whole = digits >> dropped
    small = whole + (negative & ((rest != 0) | (whole << dropped != digits)))

    # A large quotient rounds like x/y, unless dropping the fraction lands it on a tie.
    excess = 2 * rest - b
    reach = (b - 1) >> jnp.clip(exponent - 1, 0, width + 1)
    tie = ((excess < 0) == negative) & (lax.abs(excess) <= reach)
    large = digits + jnp.where(tie, digits & 1, excess > 0)

    integer = jnp.where(exponent > 0, large, small).astype(x.dtype)
    size = significands.scale(integer, jnp.maximum(exponent, 0))
    size = jnp.where(a == 0, 0, size)
    size = jnp.where(b == 0, jnp.where(a == 0, np.nan, np.inf), size)
    size = jnp.where(jnp.isnan(x) | jnp.isnan(y) | (jnp.isinf(x) & (b != 0)), np.nan, size)
    return jnp.where(negative, -size, size)
