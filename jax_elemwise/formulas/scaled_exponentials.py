"""Exponentials scaled by a power of two, so that a later step can still use a tiny one.

Everything here stays accurate whether or not `mad` is fused, as the XLA route requires.
"""

import dataclasses
import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import activation_fits as fits
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.formulas.pairs import Pair, leading_product_minus, split_constant
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import bits, digits, is_low_precision, rounder
from jax_elemwise.formulas.significands import as_float, bits_of
from jax_elemwise.ir.features import Feature, if_feature, in_float64
from jax_elemwise.ir.intrinsics import approx_exp2, mad

LOG2E = math.log2(math.e)
EXACT_LN2 = Fraction("0.693147180559945309417232121458176568")
EXACT_LN10 = Fraction("2.30258509299404568401799145468436421")
LN2 = float(EXACT_LN2)

# Exponentials are returned times HEADROOM, which a formula's last step takes out by DROP. Without
# it, x exp(x) would lose exp(x) to underflow while the product is still a normal number.
HEADROOM_BITS = 80
HEADROOM, DROP = 2.0**HEADROOM_BITS, 2.0**-HEADROOM_BITS
# Low-precision formulas divide x by the exponential, which must leave a small x normal.
_LOW_PRECISION_HEADROOM_BITS = 6
LOW_PRECISION_HEADROOM, LOW_PRECISION_DROP = (
    2.0**_LOW_PRECISION_HEADROOM_BITS,
    2.0**-_LOW_PRECISION_HEADROOM_BITS,
)


def cutoff(x: Array) -> float:
    """The largest a for which `exponential(-a)` is valid. Even 1000 exp(-a) rounds to 0 there."""
    return 115.0 if bits(x) == 32 else 760.0


def limited(x: Array) -> Array:
    """x, kept finite for a product with a factor that decays like exp(-|x|)."""
    return jnp.clip(x, -cutoff(x), cutoff(x))


@dataclasses.dataclass(frozen=True)
class Exponential:
    """`scale (1 + fraction)`, for a power of two `scale`."""

    scale: Array
    fraction: Array

    def times(self, factor: Array) -> Array:
        """The product, which never rounds the exponential itself."""
        return mad(factor, self.fraction, factor) * self.scale

    @property
    def value(self) -> Array:
        return mad(self.scale, self.fraction, self.scale)


def nearest_power(x: Array, factor: Any = LOG2E, shift: Any = 0) -> tuple[Array, Array]:
    """The integer n nearest to `factor x`, and 2^(n + shift), whose exponent must fit."""
    offset = shift + (rounder(x.dtype) + jnp.finfo(x.dtype).maxexp - 1)
    total = mad(x, factor, offset)
    # `abs` keeps XLA from cancelling the offset.
    return if_feature(Feature.STRICT, then=total, otherwise=abs(total)) - offset, power_from(total)


def power_from(total: Array) -> Array:
    """The power of two whose exponent field is the integer in the last bits of `total`."""
    bits = bits_of(total)
    return as_float(lax.shift_left(bits, bits.dtype.type(jnp.finfo(total.dtype).nmant)))


def exponential(
    x: Array, low: Array | None = None, *, shift: Any = HEADROOM_BITS, residual: bool = False
) -> Exponential:
    """`2^shift exp(x + low)` for |low| < 1, from x + low = n ln(2) + r.

    For x = -100, n is -144 and r is -0.187. 2^-144 is subnormal in float32, but with a shift of 80
    the scale is 2^-64, and the fraction is expm1(r) = -0.170. `residual` says that `low` is what
    `product_minus` gives. Where `mad` is fused, that is too small to matter to n.
    """
    total = x if low is None else x + low
    total = if_feature(Feature.FMA, then=x, otherwise=total) if residual else total
    n, scale = nearest_power(total, LOG2E, shift)
    ln2_high, ln2_low = split_constant(EXACT_LN2, digits(x) - 1 - int(jnp.finfo(x.dtype).nexp))
    r = mad(n, -ln2_high, x)
    r = mad(n, -ln2_low, r) if low is None else r + mad(n, -ln2_low, low)
    return Exponential(scale, mad(r * r, horner(r, fits.EXPM1[x.dtype.itemsize]), r))


def exp2_of_product(u: Pair, w: Pair | Array, product: Formula, x: Array) -> Exponential:
    """`HEADROOM 2^(u w)`. The product is never rounded, as the power would magnify that error.

    `product(x)` is u w too. Without a fused product, that is faster in float64 than the pairs.
    """
    rounded = w.rounded if isinstance(w, Pair) else w
    n, scale = nearest_power(u.rounded, rounded, HEADROOM_BITS)
    if isinstance(w, Pair):
        r = mad(u.high, w.low, mad(u.high, w.high, -n))
    else:
        r = leading_product_minus(u.high, w, n)
    paired = mad(u.low, rounded, r)
    wide = in_float64(lambda x, n: product(x) - n, x, n, otherwise=paired)
    r = if_feature(Feature.FMA, then=paired, otherwise=wide)
    return Exponential(scale, r * horner(r, fits.EXP2M1[r.dtype.itemsize]))


def low_precision_exponential(x: Array, factor: Any = LOG2E) -> Array:
    """`LOW_PRECISION_HEADROOM 2^(factor x)`, which by default is an `exp`."""
    return approx_exp2(mad(x, factor, _LOW_PRECISION_HEADROOM_BITS))


def far_exponential(
    x: Array, low: Array | None, dtype: np.dtype, *, decays: bool = False
) -> tuple[Array, Array]:
    """`exp(x + low)` as a number near the middle of the range, and a power of two to scale it by.

    The caller's parameter multiplies the first, so it can make up for an overflow or underflow.
    Past the cutoff the second is zero or infinity. `decays` promises that x is not positive.
    """
    far, positive = abs(x) > 56, not decays and x > 0
    inside = jnp.maximum(x, -cutoff(x)) if decays else limited(x)
    shift = jnp.where(far, jnp.where(positive, -HEADROOM_BITS, HEADROOM_BITS), 0).astype(x.dtype)
    drop = jnp.where(far, jnp.where(positive, HEADROOM, DROP), 1).astype(x.dtype)
    drop = jnp.where(abs(x) < cutoff(x), drop, jnp.where(positive, jnp.inf, 0).astype(x.dtype))
    if is_low_precision(dtype):
        return approx_exp2(mad(inside, LOG2E, shift)), drop
    return exponential(inside, low, shift=shift, residual=True).value, drop


def decay(x: Array, low: Array | None = None) -> tuple[Array, Exponential]:
    """a = |x|, limited to the cutoff, and `HEADROOM exp(-|x + low|)`."""
    a = jnp.minimum(abs(x), cutoff(x))
    if low is not None:
        low = jnp.where(a < cutoff(x), jnp.where(x < 0, low, -low), 0)
    return a, exponential(-a, low)
