"""Roots, powers, exponentials and logarithms."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import exponentials, fixed_powers, log_sums, logarithms, powers
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.formulas.precision import is_float, widen
from jax_elemwise.ir import intrinsics
from jax_elemwise.ops.define import (
    Ufunc,
    alias,
    elementwise,
    floating,
    op,
    operand,
    promote,
    result_dtype,
)
from jax_elemwise.ops.rounding_modes import checked_flush


@op("accuracy", "flush_to_zero")
def rsqrt(
    x: ArrayLike,
    *,
    accuracy: lax.Tolerance | lax.AccuracyMode | None = None,
    flush_to_zero: bool = False,
) -> Array:
    """`1 / sqrt(x)`, as `jax.lax.rsqrt`. Integers are promoted to a float.

    Args:
      x: the operand.
      accuracy: JAX's request to the compiler. Given one, the result is `jax.lax.rsqrt`'s.
      flush_to_zero: whether a subnormal operand counts as zero. Only for float32.

    Examples:
      >>> je.rsqrt(jnp.bfloat16(16))
      Array(0.25, dtype=bfloat16)
    """
    flush = checked_flush("rsqrt", flush_to_zero, result_dtype("rsqrt", _inexact_rsqrt, x))
    if accuracy is not None:
        if flush:
            raise ValueError("rsqrt: give either accuracy or flush_to_zero, not both")
        like = functools.partial(_inexact_rsqrt, accuracy=accuracy)
        return elementwise("rsqrt", like, x)
    return floating("rsqrt", functools.partial(powers.rsqrt, flush=flush), x, like=_inexact_rsqrt)


def _inexact_rsqrt(x: Array, accuracy: lax.Tolerance | lax.AccuracyMode | None = None) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        like = jax.eval_shape(jnp.sqrt, x)
        x = compat.convert(x, like.dtype, like.weak_type)
    return lax.rsqrt(x, accuracy=accuracy)


@op()
def cbrt(x: ArrayLike, /) -> Array:
    """The real cube root.

    Examples:
      >>> je.cbrt(jnp.bfloat16(-27))
      Array(-3, dtype=bfloat16)
    """
    return floating("cbrt", powers.cbrt, x, like=jnp.cbrt)


@op()
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`sqrt(x1² + x2²)`, without overflow or underflow on the way.

    Examples:
      >>> je.hypot(jnp.bfloat16(3), 4)
      Array(5, dtype=bfloat16)
    """
    return floating("hypot", powers.hypot, x1, x2, like=jnp.hypot)


def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. Integer powers wrap, and an array of negative exponents truncates toward zero.

    Examples:
      >>> je.power(jnp.bfloat16(-2), jnp.array([3, 2, 0.5], jnp.bfloat16))
      Array([-8, 4, nan], dtype=bfloat16)
    """
    x1, x2 = operand("power", x1), operand("power", x2, 1)
    try:
        exponent = operator.index(x2)  # type: ignore[arg-type]
    except TypeError:  # an array, a float, or a tracer
        return _power(x1, x2)
    # As in JAX, one concrete integer does not take part in promotion.
    is_real = isinstance(x1, float) or jnp.issubdtype(getattr(x1, "dtype", int), jnp.floating)
    if is_real and fixed_powers.LARGEST < abs(exponent) < 2**31:
        if not isinstance(x1, Array):
            return _power(x1, exponent)
        # Passing the exponent as an operand avoids a compile for each new one. In JAX it is a
        # constant, so its transfer must not trip the user's guard.
        with jax.transfer_guard_host_to_device("allow"):
            return _power(x1, exponent)
    return _fixed_power(x1, exponent)


@op()
def _power(x1: ArrayLike, x2: ArrayLike) -> Array:
    def formula(x: Array, y: Array) -> Array:
        dtype = jax.eval_shape(jnp.power, x, y).dtype
        integer_exponent = is_float(x) and jnp.issubdtype(y.dtype, jnp.integer)
        x = compat.convert(x, dtype)
        if y.dtype == bool:
            return jnp.where(y, x, 1)
        if not is_float(x):
            return powers.wrapping_power(x, compat.convert(y, dtype))
        if integer_exponent:
            wide = powers.integer_power(widen(x), y, dtype=dtype)
        else:
            wide = powers.power(widen(x), widen(compat.convert(y, dtype)), dtype=dtype)
        return intrinsics.recast(wide, dtype)

    return elementwise("power", formula, x1, x2, like=jnp.power)


@op("exponent")
def _fixed_power(x: ArrayLike, exponent: int) -> Array:
    formula = functools.partial(fixed_powers.power, n=exponent)
    like = lambda x: jnp.power(x, exponent)
    if exponent in (-1, 0, 1, 2):  # at most one rounding, so the operand's own dtype will do
        return elementwise("power", like, x)
    return floating("power", formula, x, like=like)


@op()
def float_power(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x ** y`, with integers promoted to a float.

    Examples:
      >>> je.float_power(jnp.bfloat16(2), -3)
      Array(0.125, dtype=bfloat16)
    """
    return floating("float_power", powers.power, x, y, like=jnp.float_power)


@op()
def scaled_power(x: ArrayLike, alpha: ArrayLike, beta: ArrayLike) -> Array:
    """`alpha * x ** beta`, even where the power alone is out of range.

    Examples:
      >>> je.scaled_power(jnp.bfloat16(4), 3, 1.5)
      Array(24, dtype=bfloat16)
    """
    formula, short = powers.scaled_power, powers.scaled_power_of_integers
    return floating(
        "scaled_power", formula, x, alpha, beta, like=_plain_scaled_power, of_integers=short
    )


def _plain_scaled_power(x: Array, alpha: Array, beta: Array) -> Array:
    x, alpha, beta = promote(x, alpha, beta)
    return jnp.multiply(*promote(alpha, jnp.float_power(x, beta)))


@op()
def exp(x: ArrayLike, /) -> Array:
    """`e ** x`.

    Examples:
      >>> je.exp(jnp.bfloat16(1))
      Array(2.71875, dtype=bfloat16)
    """
    return floating("exp", exponentials.exp, x, like=jnp.exp)


@op("flush_to_zero")
def exp2(x: ArrayLike, /, *, flush_to_zero: bool = False) -> Array:
    """`2 ** x`.

    Args:
      x: the operand.
      flush_to_zero: whether a subnormal result becomes zero. Only for float32.

    Examples:
      >>> je.exp2(jnp.bfloat16(-3))
      Array(0.125, dtype=bfloat16)
    """
    flush = checked_flush("exp2", flush_to_zero, result_dtype("exp2", jnp.exp2, x))
    return floating("exp2", functools.partial(exponentials.exp2, flush=flush), x, like=jnp.exp2)


@op()
def expm1(x: ArrayLike, /) -> Array:
    """`exp(x) - 1`, accurate near zero.

    Examples:
      >>> je.expm1(jnp.bfloat16(1))
      Array(1.71875, dtype=bfloat16)
    """
    return floating("expm1", exponentials.expm1, x, like=jnp.expm1)


@op()
def log(x: ArrayLike, /) -> Array:
    """The natural logarithm.

    Examples:
      >>> je.log(jnp.bfloat16(10))
      Array(2.29688, dtype=bfloat16)
    """
    return floating("log", logarithms.log, x, like=jnp.log)


@op()
def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2.

    Examples:
      >>> je.log2(jnp.bfloat16(8))
      Array(3, dtype=bfloat16)
    """
    return floating("log2", logarithms.log2, x, like=jnp.log2)


@op()
def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10.

    Examples:
      >>> je.log10(jnp.bfloat16(100))
      Array(2, dtype=bfloat16)
    """
    short = logarithms.log10_of_integer
    return floating("log10", logarithms.log10, x, like=jnp.log10, of_integers=short)


@op()
def log1p(x: ArrayLike, /) -> Array:
    """`log(1 + x)`, accurate near zero.

    Examples:
      >>> je.log1p(jnp.bfloat16(9))
      Array(2.29688, dtype=bfloat16)
    """
    return floating("log1p", logarithms.log1p, x, like=jnp.log1p)


@Ufunc
def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow.

    Examples:
      >>> je.logaddexp(jnp.bfloat16(100), 100)
      Array(100.5, dtype=bfloat16)
    """
    return _log_sum("logaddexp", x1, x2, base=math.e, like=jnp.logaddexp)


@Ufunc
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log2(2 ** x1 + 2 ** x2)`, without overflow.

    Examples:
      >>> je.logaddexp2(jnp.bfloat16(100), 100)
      Array(101, dtype=bfloat16)
    """
    return _log_sum("logaddexp2", x1, x2, base=2, like=jnp.logaddexp2)


def _log_sum(name: str, x1: ArrayLike, x2: ArrayLike, *, base: float, like: Formula) -> Array:
    formula = functools.partial(log_sums.log_sum, base=base)
    short = functools.partial(log_sums.of_exact_gap, base=base)
    return floating(name, formula, x1, x2, like=like, of_integers=short)


pow = alias("pow", power)
