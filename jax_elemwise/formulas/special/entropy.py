"""Products with a logarithm, which are zero where their first factor is."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import Formula, scaling_by, with_derivatives, with_tangents
from jax_elemwise.formulas.logarithms import log, log1p, one_plus_log, precise_log1p
from jax_elemwise.formulas.polynomials import rough_quotient
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import LN2
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.formulas.vector import logarithms as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import rare


def _over_one_plus(x: Array, y: Array, dtype: np.dtype) -> Array:
    general = x / (1 + y)
    if dtype == np.float64:
        return general
    short = rare(abs(y) > 2.0**100, cold=general, hot=rough_quotient(x, 1 + y))
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)


@with_derivatives(lambda x, y, dtype: precise_log1p(y), _over_one_plus)
def xlog1py(x: Array, y: Array, dtype: np.dtype) -> Array:
    return rare(jnp.isnan(y), cold=y, hot=jnp.where(x == 0, 0, x * precise_log1p(y)))


@on_vector_unit(vector.times_log)
def _times_log(x: Array, dtype: np.dtype) -> Array:
    return x * log(x, dtype=dtype)


@with_derivatives(lambda x, dtype: jnp.where(x < 0, 0, -one_plus_log(x, dtype=dtype)))
def entr(x: Array, dtype: np.dtype) -> Array:
    product = _times_log(x, dtype=dtype)
    return jnp.where(x <= 0, jnp.where(x < 0, -np.inf, jnp.zeros_like(x)), -product)


@with_derivatives(lambda x, y: 1 / x, lambda x, y: -1 / y)
def _log_ratio(x: Array, y: Array) -> Array:
    """log(x / y) for positive operands, as a log1p of their gap over the smaller."""
    larger, smaller = jnp.maximum(x, y), jnp.minimum(x, y)
    # Powers of two keep a huge ratio finite, and a tiny gap from being flushed.
    bounded = jnp.where(smaller < np.inf, jnp.minimum(smaller, 8), smaller)
    wide = larger * float(jnp.finfo(x.dtype).tiny) > bounded
    shift = 76 if x.dtype == np.float32 else 540
    prescale = jnp.where(larger < 2.0**-20, 2.0**60, jnp.ones_like(x))
    gap = x * prescale - y * prescale
    above = jnp.where(wide, larger * 2.0**-shift, abs(gap))
    t = above / jnp.where(wide, bounded * 2.0**shift, smaller * prescale)
    total = jnp.where(wide, t, 1 + t)
    lost = jnp.where(t < 2.0**20, rough_quotient(t - (total - 1), total), 0)
    return copysign(lax.log(total) + jnp.where(wide, 2 * shift * LN2, lost), gap)


def _if_positive(slope: Callable[[Array, Array], Array], of_ratio: Formula) -> Formula:
    """A tangent's rule. Elsewhere `slope` sees ones, so that its own derivative is not NaN.

    `of_ratio(x / y, dtype)` is the same slope, where that quotient is a normal number.
    """

    def guarded(x: Array, y: Array, dtype: np.dtype) -> Array:
        inside = (x > 0) & (y > 0)
        general = jnp.where(inside, slope(jnp.where(inside, x, 1), jnp.where(inside, y, 1)), 0)
        ratio = rough_quotient(x, y) if is_low_precision(dtype) else x / y
        usual = (ratio > 2.0**-100) & (ratio < 2.0**100)
        hot = jnp.where(inside, of_ratio(ratio, dtype), 0)
        short = rare(inside & ~usual, cold=general, hot=hot)
        return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)

    return scaling_by(guarded, flat=lambda x, y: ~((x > 0) & (y > 0)))


@with_tangents(
    _if_positive(lambda x, y: _log_ratio(x, y) + 1, lambda q, dtype: one_plus_log(q, dtype=dtype)),
    _if_positive(lambda x, y: -x / y, lambda q, dtype: -q),
)
def rel_entr(x: Array, y: Array, dtype: np.dtype) -> Array:
    outside = jnp.where((x == 0) & (y >= 0), jnp.zeros_like(x), np.inf)
    inside = ((x > 0) & (y > 0)) | jnp.isnan(x) | jnp.isnan(y)
    general = jnp.where(inside, x * _log_ratio(x, y), outside)

    # Zeros are common in a distribution, so the usual path takes them too.
    gap, smaller = abs(x - y), jnp.where(x == 0, 1, jnp.where(x < y, x, y))
    t = rough_quotient(gap, smaller) if is_low_precision(dtype) else gap / smaller
    hot = jnp.where(x == 0, 0, x * copysign(log1p(t, dtype=dtype), x - y))
    usual = (smaller > 2.0**-60) & (x + y < 2.0**60) & (y >= 0)
    return if_feature(Feature.STRICT, then=rare(~usual, cold=general, hot=hot), otherwise=general)
