"""Roots, powers and the hypotenuse."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.division import divide
from jax_elemwise.formulas.logarithms import log, low_precision_log2
from jax_elemwise.formulas.precision import bits, digits, is_low_precision
from jax_elemwise.formulas.significands import (
    bits_of,
    copysign,
    flipped,
    power_of_two,
)
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.formulas.vector import powers as vector
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.dtypes import signed
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import (
    approx_exp2,
    approx_log2,
    approx_sqrt,
    full_range_exp2,
    full_range_log2,
    full_range_rsqrt,
    mad,
    rare,
)


@with_derivatives(lambda x, **static: -0.5 * rsqrt(x, **static) / x)
def rsqrt(x: Array, dtype: np.dtype, flush: bool = False) -> Array:
    return intrinsics.flushing_rsqrt(x) if flush else _rsqrt(x, dtype=dtype)


@on_vector_unit(vector.rsqrt_by_products)
def _rsqrt(x: Array, dtype: np.dtype) -> Array:
    return full_range_rsqrt(x) if x.dtype == np.float32 else lax.rsqrt(x)


def _cbrt_slope(x: Array, dtype: np.dtype) -> Array:
    # Dividing by x, and not by the root's square, counts the root's error only once.
    ends = (x == 0) | jnp.isinf(x)
    third = jnp.where(ends, 1 / 3, cbrt(x, dtype=dtype) * (1 / 3))
    return divide(third, jnp.where(ends, abs(x), x))


@with_derivatives(_cbrt_slope)
def cbrt(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        return copysign(approx_exp2(full_range_log2(abs(x)) * (1 / 3)), x)
    # Where a subnormal number is flushed, the C library takes it for neither zero nor itself.
    flushing = jnp.where(x == 0, x * 0, lax.cbrt(x))
    return if_feature(Feature.STRICT, then=lax.cbrt(x), otherwise=flushing)


@with_derivatives(lambda x: -2 * x)
def one_minus_square(x: Array) -> Array:
    """Factored, it does not cancel near ±1. The factors' derivatives would cancel near 0."""
    return (1 - x) * (1 + x)


def scaled_squares(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """(sx)² + (sy)², the power of two s that keeps it in range, and 1 / s."""
    top, larger = jnp.finfo(x.dtype).maxexp, jnp.maximum(abs(x), abs(y))
    limit, factor = 2.0 ** int(0.4 * top), 2.0 ** int(0.7 * top)

    def by_size(large: float, small: float) -> Array:
        one = jnp.ones_like(x)
        return jnp.where(larger > limit, large, jnp.where(larger < 1 / limit, small, one))

    scale = by_size(1 / factor, factor)
    x, y = x * scale, y * scale
    return mad(x, x, y * y), scale, by_size(factor, 1 / factor)


def _cosine_slope(x: Array, y: Array, dtype: np.dtype, *, across: bool = False) -> Array:
    """y² / hypot³ along x, and -x y / hypot³ along y. At the origin both are 0, as in JAX."""
    sine, length = _cosine(y, x, dtype=dtype), hypot(x, y, dtype=dtype)
    factor = -_cosine(x, y, dtype=dtype) if across else sine
    return factor * (sine / jnp.where(length == 0, np.inf, length))


@with_derivatives(_cosine_slope, functools.partial(_cosine_slope, across=True))
def _cosine(x: Array, y: Array, dtype: np.dtype) -> Array:
    """x / hypot(x, y). At the origin it is 1/2 for both operands, as in JAX."""
    squares, scale, _ = scaled_squares(x, y)
    # Scaling x down could underflow, so in that case the quotient is scaled.
    cosine = x * jnp.maximum(scale, 1) / lax.sqrt(squares) * jnp.minimum(scale, 1)
    cosine = jnp.where(jnp.isinf(x) & (abs(y) < np.inf), jnp.clip(x, -1, 1), cosine)
    return jnp.where(squares == 0, 0.5, cosine)


@with_derivatives(_cosine, lambda x, y, dtype: _cosine(y, x, dtype=dtype))
def hypot(x: Array, y: Array, dtype: np.dtype) -> Array:
    squares, _, unscale = scaled_squares(x, y)
    root = approx_sqrt(squares) if is_low_precision(dtype) else lax.sqrt(squares)
    return jnp.where(jnp.isinf(x) | jnp.isinf(y), np.inf, root * unscale)


def _base_and_parity(x: Array, y: Array) -> tuple[Array, Array]:
    """|x|, or a negative x where x^y is undefined; and an integer that is odd if y is."""
    # From this bound on, every float is even.
    size = jnp.minimum(abs(y), 2.0 ** digits(y))
    whole = intrinsics.truncate_to_integer(size)
    integral = whole.astype(y.dtype) == size
    return jnp.where(integral | (x == -np.inf), abs(x), x), jnp.where(integral, whole, 0)


def _signed(size: Array, x: Array, n: Array) -> Array:
    """`size`, with the sign of x if the integer n is odd."""
    return flipped(size, bits_of(x) & (n.astype(signed(x.dtype)) << bits(x) - 1))


def _low_precision_exponent(base: Array, y: Array, dtype: np.dtype) -> Array:
    """log2(base^y). It stays under 128, so the logarithm's relative error is what matters."""
    return jnp.where((base == 1) | (y == 0), 0, y * low_precision_log2(base, dtype))


def _lowered(x: Array, y: Array) -> tuple[Array, Array]:
    """An exponent e and a divisor d with x^(y - 1) = x^e / d, and no rounding in e."""
    exact = (y >= 0.5) & (y < 2.0 ** jnp.finfo(y.dtype).nmant)
    ends = (x == 0) | jnp.isinf(x)
    return jnp.where(exact | (ends & (y != 0)), y - 1, y), jnp.where(exact | ends, 1, x)


def _base_slope(x: Array, y: Array, dtype: np.dtype) -> Array:
    exponent, divisor = _lowered(x, y)
    lowered = power(x, exponent, dtype=dtype)
    slope = divide(y * lowered, divisor)
    if is_low_precision(dtype):
        return slope
    # A large y would bring a subnormal power back into range without its lost digits.
    faint = (lowered != 0) & (abs(lowered) < jnp.finfo(x.dtype).tiny)
    careful = _scaled_base_slope(x, jnp.ones_like(x), y, dtype)
    return if_feature(
        Feature.SUBNORMALS,
        then=rare(faint, cold=careful, hot=slope),
        otherwise=_zero_if_negligible(slope),
    )


def _zero_if_negligible(slope: Array) -> Array:
    """XLA keeps subnormals on a GPU, and a multiple of a subnormal power lacks digits."""
    return jnp.where((slope != 0) & (abs(slope) < 64 * jnp.finfo(slope.dtype).tiny), 0, slope)


def _log_of_base(x: Array, dtype: np.dtype) -> Array:
    """log(x), but 0 at 0, where x^y does not change with a positive y."""
    return log(jnp.where(x == 0, 1, x), dtype=dtype)


def _exponent_slope(x: Array, y: Array, dtype: np.dtype) -> Array:
    size = _log_of_base(x, dtype)
    if dtype == np.float16:
        return size * power(x, y, dtype=dtype)
    # A small logarithm may bring back a power that overflows, so that is applied in halves.
    halved = y * size > math.log(jnp.finfo(x.dtype).max) - 0.01
    part = power(x, jnp.where(halved, y * 0.5, y), dtype=dtype)
    slope = size * part * jnp.where(halved, part, 1)
    return if_feature(Feature.STRICT, then=slope, otherwise=_zero_if_negligible(slope))


@with_derivatives(_base_slope, _exponent_slope)
@on_vector_unit(vector.power)
def power(x: Array, y: Array, dtype: np.dtype) -> Array:
    if not is_low_precision(dtype):
        return lax.pow(x, y)
    # LLVM would turn bit masks on a widened 16-bit operand into longer 16-bit code.
    x, y = intrinsics.barrier(x), intrinsics.barrier(y)
    base, whole = _base_and_parity(x, y)
    return _signed(approx_exp2(_low_precision_exponent(base, y, dtype)), x, whole)


def _prescale(alpha: Array, shrinking: Array) -> Array:
    """2^24 where alpha x^beta may underflow before a later factor enlarges it, and else 1."""
    room = abs(alpha) < 2.0 ** (jnp.finfo(alpha.dtype).maxexp - 28)
    return jnp.where(shrinking & room, 2.0**24, jnp.ones_like(alpha))


def _scaled_base_slope(x: Array, alpha: Array, beta: Array, dtype: np.dtype) -> Array:
    exponent, divisor = _lowered(x, beta)
    prescale = _prescale(alpha, (abs(beta) > 1) & ((abs(x) > 1) == (beta < 0)))
    # Here it is the division that brings a value back, so alpha comes last.
    late = (abs(divisor) < 1) & (beta > 0) & (beta < 1)
    value = scaled_power(x, jnp.where(late, 1, alpha * prescale), exponent, dtype=dtype)
    # Where the two factors pull in opposite directions, either alone could leave the range.
    opposed = (abs(divisor) < 1) == (abs(beta) < 1)
    # A root over a normal base cannot, and the derivative of beta / x would overflow first.
    opposed &= ~late | (abs(divisor) < jnp.finfo(x.dtype).tiny)
    factor = divide(beta * (1 / prescale), jnp.where(opposed, divisor, 1))
    return divide(value, jnp.where(opposed, 1, divisor)) * factor * jnp.where(late, alpha, 1)


def _scaled_exponent_slope(x: Array, alpha: Array, beta: Array, dtype: np.dtype) -> Array:
    size = _log_of_base(x, dtype)
    prescale = _prescale(alpha, beta * size < 1)
    return size / prescale * scaled_power(x, alpha * prescale, beta, dtype=dtype)


@with_derivatives(
    _scaled_base_slope,
    lambda x, alpha, beta, dtype: power(x, beta, dtype=dtype),
    _scaled_exponent_slope,
)
def scaled_power(x: Array, alpha: Array, beta: Array, dtype: np.dtype) -> Array:
    """alpha x^beta. A power out of range is applied in halves, in case alpha brings it back."""
    base, whole = _base_and_parity(x, beta)
    # A zero or infinite alpha decides the result, unless the power is exactly one of those.
    ordinary = (base > 0) & (base < np.inf) & jnp.isfinite(beta)
    decided = ((alpha == 0) | jnp.isinf(alpha)) & ordinary
    if is_low_precision(dtype):
        # float8 has no value that is subnormal in float32.
        eight_bits = dtype.itemsize == 1
        log2, exp2 = (
            (approx_log2, approx_exp2) if eight_bits else (full_range_log2, full_range_exp2)
        )
        size, offset = low_precision_log2(base, dtype), log2(abs(alpha))
        # Only an unfused product can overflow, and so cancel an infinite offset.
        unit = (base == 1) | (beta == 0)
        unit = if_feature(Feature.FMA, then=unit, otherwise=unit | decided)
        exponent = jnp.where(unit, offset, mad(beta, size, offset))
        return _signed(exp2(exponent), x, whole) * copysign(1.0, alpha)
    extreme = abs(beta * lax.log(base)) > 0.68 * jnp.finfo(x.dtype).maxexp
    halved = extreme & ordinary
    part = jnp.where(decided, 1, lax.pow(base, jnp.where(halved, beta * 0.5, beta)))
    return alpha * _signed(part, x, whole) * jnp.where(halved, part, 1)


def scaled_power_of_integers(x: Array, alpha: Array, beta: Array, dtype: np.dtype) -> Array:
    """alpha x^beta for integers of up to 16 bits.

    No integer alpha can undo an overflow, but it can bring back a power that underflows. That takes
    a beta below -8. There the power is (x / 2)^beta 2^beta, whose second factor comes last.
    """
    beyond_one = abs(x) > 1
    small = beyond_one & (beta < -8)
    base = jnp.where(beyond_one & (alpha == 0), copysign(1.0, x), jnp.where(small, x * 0.5, x))
    # The bits of 2^-127 are those of zero, which suits every beta from there down.
    scale = power_of_two(jnp.where(small, jnp.maximum(beta + 16, -127), 0), x.dtype)
    size = alpha * scale * lax.pow(base, beta)
    return jnp.where(small, size * 2.0**-16, size)


def _integer_exponent_slope(x: Array, n: Array, dtype: np.dtype) -> Array:
    # Where n - 1 would wrap, a division stands in for it.
    wraps = (n == 0) | (n == jnp.iinfo(n.dtype).min)
    below = integer_power(x, jnp.where(wraps, n, n - 1), dtype=dtype)
    return n.astype(x.dtype) * below / jnp.where(wraps & (n != 0), x, 1)


@with_derivatives(_integer_exponent_slope, None)
def integer_power(x: Array, n: Array, dtype: np.dtype) -> Array:
    """x^n for a float x and an integer n, which need not fit in the float."""
    spare = max(8 * n.dtype.itemsize - int(jnp.finfo(x.dtype).nmant) - 1, 0)
    y = n.astype(x.dtype)
    if is_low_precision(dtype):
        size = approx_exp2(_low_precision_exponent(abs(x), y, dtype))
    elif not spare:
        size = lax.pow(abs(x), y)
    else:
        # The low bits of so large an n matter only where x is within 2^-16 of 1, and linearly.
        huge = abs(y) >= 2.0 ** (jnp.finfo(x.dtype).nmant + 1)
        low = jnp.where(huge, n & (2 ** min(spare, 11) - 1), 0)
        size = lax.pow(abs(x), (n - low).astype(x.dtype))
        nudge = low.astype(x.dtype) * jnp.clip(abs(x) - 1, -(2.0**-16), 2.0**-16)
        size = jnp.where(huge, size * (1 + mad(nudge * 0.5, nudge, nudge)), size)
    return _signed(size, x, n)


def _in_a_word(x: Array) -> Array:
    """Keeps x in 32 bits. LLVM would narrow it to 16, and a GPU would then convert often."""
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=intrinsics.barrier(x), otherwise=x)


def wrapping_power(x: Array, n: Array) -> Array:
    """x^n for integers of one dtype, modulo 2^bits. A negative n gives the truncated quotient.

    After k squarings an odd x is 1 + e with e a multiple of 2^(k + 2). Once e² wraps to 0,
    (1 + e)^m = 1 + m e covers the rest of the exponent. For an even x that holds up to m = 1, and
    beyond it the power is 0.
    """
    dtype, squarings, limits = x.dtype, 4 * x.dtype.itemsize - 2, jnp.iinfo(x.dtype)
    but_two = -3
    if dtype.itemsize < 4:  # a register's upper bits do no harm, and extending a sign takes a step
        x, n = (_in_a_word(v.astype(f"u{dtype.itemsize}").astype(np.int32)) for v in (x, n))
        but_two += 2**limits.bits
    result, square, partial = jnp.ones_like(x), x, []
    for bit in range(squarings):
        result = jnp.where(n & (1 << bit) != 0, result * square, result)
        square = square * square
        partial.append(result)
    rest = n >> squarings
    vanishes = (x & 1 == 0) & (rest > 1)
    if limits.min < 0:  # only for 1 and -1 is x + 1 either 2 or 0
        vanishes |= (n & limits.min != 0) & ((x + 1) & but_two != 0)
    result = jnp.where(vanishes, 0, result * (1 + rest * (square - 1)))
    if dtype.itemsize < 4:
        return _in_a_word(result).astype(dtype)
    # Larger exponents overflow for every base but 0 and ±1, so a vector unit stops early. So
    # does a GPU for 64 bits, where all the squarings would not keep up with memory.
    bits = limits.bits.bit_length() - 1
    early = intrinsics.rare(n >> bits != 0, cold=result, hot=partial[bits - 1])
    if dtype.itemsize == 8:
        result = if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=early, otherwise=result)
    return if_feature(Feature.VECTOR_MATH, then=early, otherwise=result)
