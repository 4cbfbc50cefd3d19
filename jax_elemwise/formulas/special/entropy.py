"""Products with a logarithm, which are zero where their first factor is."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.logarithms import log, log1p, precise_log1p
from jax_elemwise.formulas.polynomials import rough_quotient
from jax_elemwise.formulas.precision import is_low_precision
from jax_elemwise.formulas.scaled_exponentials import LN2
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.formulas.vector import logarithms as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import rare


@with_derivatives(lambda x, y, dtype: precise_log1p(y), lambda x, y, dtype: x / (1 + y))
def xlog1py(x: Array, y: Array, dtype: np.dtype) -> Array:
    return rare(jnp.isnan(y), cold=y, hot=jnp.where(x == 0, 0, x * precise_log1p(y)))


@on_vector_unit(vector.times_log)
def _times_log(x: Array, dtype: np.dtype) -> Array:
    return x * log(x, dtype=dtype)


@with_derivatives(lambda x, dtype: jnp.where(x < 0, 0, -1 - log(x, dtype=x.dtype)))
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


def _if_positive(slope: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """Elsewhere `slope` sees ones, so that its own derivative is not NaN."""

    def guarded(x: Array, y: Array, dtype: np.dtype) -> Array:
        inside = (x > 0) & (y > 0)
        return jnp.where(inside, slope(jnp.where(inside, x, 1), jnp.where(inside, y, 1)), 0)

    return guarded


@with_derivatives(
    _if_positive(lambda x, y: _log_ratio(x, y) + 1), _if_positive(lambda x, y: -x / y)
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
