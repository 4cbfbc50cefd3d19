"""Sums of products that stay accurate when their terms cancel.

A kernel has a fused multiply-add. HLO has none, so there the product's rounding error is computed
from exact partial products. Each formula takes `dtype`, the type its result is then rounded to.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import significands
from jax_elemwise.formulas.pairs import halves
from jax_elemwise.formulas.precision import digits, is_low_precision
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.ir import casts, intrinsics
from jax_elemwise.ir.features import Feature, if_feature, in_float64
from jax_elemwise.ir.intrinsics import mad, rare


def _barrier(x: Array) -> Array:
    """A finite x, hidden from XLA, which would merge it into the next sum or fold it away."""
    return if_feature(Feature.STRICT, then=x, otherwise=jnp.where(jnp.isfinite(x), x, np.nan))


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth)."""
    total = _barrier(a + b)
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its error, which is exact unless it underflows."""
    product = _barrier(a * b)
    # A CPU flushes subnormals, so the factors move toward each other and a small product moves up.
    unit = 2.0 ** (jnp.finfo(a.dtype).nmant + 1)
    faint, ordered = lax.abs(product) < 1, lax.abs(a) < lax.abs(b)
    up, down = (jnp.where(faint, s, 1).astype(a.dtype) for s in (unit**2, unit**-2))
    smaller, larger = jnp.where(ordered, a, b), jnp.where(ordered, b, a)
    error = _product_error(smaller * (unit * up), larger * (1 / unit), product * up) * down
    return product, if_feature(Feature.FMA, then=mad(a, b, -product), otherwise=error)


def _product_error(a: Array, b: Array, product: Array) -> Array:
    """Dekker's sum of partial products, each of them exact."""
    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _corrected(value: Array, error: Array) -> Array:
    """Adding an error of zero could change the sign of a zero value."""
    return jnp.where(error == 0, value, value + error)


def _odd_sum(a: Array, b: Array) -> Array:
    """The sum, rounded to the neighbour with an odd last bit. Rounding that again is harmless."""
    total, error = _two_sum(a, b)
    bits = bits_of(total)
    inward = bits - ((error < 0) != (total < 0))
    return jnp.where(error == 0, total, lax.bitcast_convert_type(inward | 1, total.dtype))


def fused(a: Array, b: Array, c: Array, *, dtype: np.dtype) -> Array:
    """`a * b + c`, rounded once."""
    narrow = dtype != a.dtype
    emulated = _emulated_fma(a, b, c, to_odd=narrow)
    general = in_float64(
        functools.partial(_float64_fma, to_odd=narrow), a, b, c, otherwise=emulated
    )
    if not narrow:
        return if_feature(Feature.FMA, then=mad(a, b, c), otherwise=general)
    down, up = intrinsics.mad_down(a, b, c), intrinsics.mad_up(a, b, c)
    odd = jnp.where(bits_of(down) & 1, down, up)
    # Rounding twice goes wrong only if the first rounding moves the sum onto a tie of the second.
    total, product = mad(a, b, c), a * b
    moved = (total != c) & ((total - c != product) | (total - product != c))
    checked = intrinsics.rare(moved & (bits_of(total) & 0xFFF == 0), cold=general, hot=total)
    general = if_feature(Feature.FMA, then=checked, otherwise=general)
    return if_feature(Feature.DIRECTED_ROUNDING, then=odd, otherwise=general)


def _float64_fma(a: Array, b: Array, c: Array, *, to_odd: bool) -> Array:
    """For float32 operands. `to_odd` makes the result a float32 that is rounded to odd."""
    total = jnp.where(jnp.isfinite(plain := a * b + c), _odd_sum(a * b, c), plain)
    return significands.as_float(casts.round_to_odd(bits_of(total), 29)) if to_odd else total


def _emulated_fma(a: Array, b: Array, c: Array, *, to_odd: bool) -> Array:
    """Boldo and Melquiond's emulation, on significands so that no step leaves the range."""
    digits = jnp.finfo(a.dtype).nmant + 1
    (ma, ea), (mb, eb), (mc, ec) = (_signed_parts(x) for x in (a, b, c))
    # Far below the product, c only breaks ties. Far above it, c is the result.
    gap = ec - ea - eb
    addend = mc * significands.power_of_two(jnp.clip(gap, -digits - 2, 2 * digits + 2), a.dtype)
    product = _barrier(ma * mb)
    high, low = _two_sum(addend, product)
    low = _odd_sum(low, _product_error(ma, mb, product))
    total = significands.scale(_odd_sum(high, low) if to_odd else high + low, ea + eb)
    total = jnp.where((gap > 2 * digits + 2) & (mc != 0), c, total)
    # A product of finite factors cannot cancel an infinite c, even if it overflows.
    finite = jnp.isfinite(a) & jnp.isfinite(b)
    total = jnp.where(finite & ~jnp.isfinite(c), c, total)
    return jnp.where(finite & (ma != 0) & (mb != 0), total, a * b + c)


def _signed_parts(x: Array) -> tuple[Array, Array]:
    significand, exponent = significands.split(x)
    return copysign(significand.astype(x.dtype), x), exponent


def affine(x: Array, alpha: Array, beta: Array, *, dtype: np.dtype) -> Array:
    """`alpha * x + beta`. On XLA it is within 1 ULP, at a fraction of the cost of `fused`."""
    # Halving keeps a product in range that beta would bring back into it.
    half = jnp.where(jnp.isinf(alpha * x) & (lax.abs(beta) > 1), 0.5, 1).astype(x.dtype)
    product, error = _two_product(alpha * half, x)
    careful = _corrected(product + beta * half, error) * jnp.where(half == 1, half, 2)
    # Error terms turn infinities into NaN.
    special = jnp.where(jnp.isinf(beta), _infinite_part(alpha, x), alpha * x) + beta
    general = jnp.where(jnp.isnan(careful), special, careful)
    xla = in_float64(mad, alpha, x, beta, otherwise=general)
    return if_feature(Feature.FMA, then=mad(alpha, x, beta), otherwise=xla)


def two_products(a: Array, b: Array, c: Array, d: Array, *, dtype: np.dtype) -> Array:
    """`a * b + c * d` within 2 ULP (Cornea, Harrison and Tang)."""

    def compensated(a: Array, b: Array, c: Array, d: Array) -> Array:
        (left, left_error), (right, right_error) = _two_product(a, b), _two_product(c, d)
        return _corrected(left + right, left_error + right_error)

    hot = compensated(a, b, c, d)
    # Products that overflow may still cancel. A factor too small to scale is negligible.
    unit = 2.0 ** (jnp.finfo(a.dtype).maxexp // 2 + 1)
    overflows = ~jnp.isfinite(lax.abs(a * b) + lax.abs(c * d))
    down, up = (jnp.where(overflows, s, 1).astype(a.dtype) for s in (1 / unit, unit))
    rescaled = compensated(*(_barrier(x * down) for x in (a, b, c, d))) * up * up
    cold = jnp.where(jnp.isnan(rescaled), _infinite_part(a, b) + _infinite_part(c, d), rescaled)
    xla = in_float64(lambda a, b, c, d: a * b + c * d, a, b, c, d, otherwise=cold)
    return if_feature(Feature.FMA, then=rare(~jnp.isfinite(hot), cold=cold, hot=hot), otherwise=xla)


def _infinite_part(a: Array, b: Array) -> Array:
    return jnp.where(jnp.isfinite(a) & jnp.isfinite(b), 0, a * b)


def interpolated(start: Array, end: Array, weight: Array, *, dtype: np.dtype) -> Array:
    """`start + weight * (end - start)`, carrying the difference's rounding error along."""

    def compensated(start: Array, end: Array) -> Array:
        span, span_error = _two_sum(end, -start)
        product, product_error = _two_product(weight, span)
        first = if_feature(
            Feature.FMA,
            then=mad(weight, span, start),
            otherwise=_corrected(product + start, product_error),
        )
        return jnp.where(span_error == 0, first, mad(weight, span_error, first))

    hot = compensated(start, end)
    # The span or its product may overflow although the result does not.
    large = ~(lax.abs(end - start) * jnp.maximum(lax.abs(weight), 1) < jnp.finfo(hot.dtype).max / 2)
    # Beside tiny ends the product's rounding error underflows, and with it a zero's sign.
    scale = 4.0 ** digits(hot)
    tiny = jnp.maximum(lax.abs(start), lax.abs(end)) < float(jnp.finfo(hot.dtype).tiny) * scale
    down, up = (
        jnp.where(large, if_large, jnp.where(tiny, if_tiny, jnp.ones_like(hot)))
        for if_large, if_tiny in ((0.25, scale), (4, 1 / scale))
    )
    rescaled = compensated(_barrier(start * down), _barrier(end * down)) * up
    ends = jnp.isfinite(start) & jnp.isfinite(end)
    unbounded = _infinite_part(1 - weight, start) + _infinite_part(weight, end)
    plain = jnp.where(ends, start + weight * (end - start), unbounded)
    cold = jnp.where(jnp.isnan(rescaled), plain, rescaled)
    wide = functools.partial(_float64_interpolated, dtype=dtype)
    xla = in_float64(wide, start, end, weight, otherwise=cold)
    between = if_feature(
        Feature.FMA, then=rare(~jnp.isfinite(hot), cold=cold, hot=hot), otherwise=xla
    )
    return jnp.where(weight == 0, start, jnp.where(weight == 1, end, between))


def _float64_interpolated(start: Array, end: Array, weight: Array, *, dtype: np.dtype) -> Array:
    """For float32 operands. Each form is exact up to its last sum where its terms can cancel."""
    span = end - start
    stepped, mixed = start + weight * span, (1 - weight) * start + weight * end
    if not is_low_precision(dtype):
        small = (start + weight * end) - weight * start
        inner = jnp.where(abs(weight) < 0.5, small, mixed)
        stepped = jnp.where((abs(weight) < 2) & (span != 0), inner, stepped)  # a zero's sign too
    return jnp.where(jnp.isfinite(span), stepped, mixed)
