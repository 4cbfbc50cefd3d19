"""exp, exp2 and expm1, and the Gaussian that the error functions need."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import significands
from jax_elemwise.formulas.activation_parts import (
    HEADROOM,
    exponential,
    horizon,
    horner,
    is_short,
    upper_half,
)
from jax_elemwise.formulas.transcendental_parts import LN2, LOG2E, log_of_largest
from jax_elemwise.hardware import approx_exp2, mad, routed
from jax_elemwise.ops.define import with_derivatives


@with_derivatives(lambda x, dtype: exp(x, dtype=dtype))
def exp(x: Array, dtype: np.dtype) -> Array:
    # Rounding the product costs up to 2^-17 of the result.
    return routed(kernel=approx_exp2(x * LOG2E), xla=lax.exp(x)) if is_short(dtype) else lax.exp(x)


@with_derivatives(lambda x, dtype, flush=False: exp2(x, dtype=dtype, flush=flush) * LN2)
def exp2(x: Array, dtype: np.dtype, flush: bool = False) -> Array:
    if is_short(dtype):
        return approx_exp2(x)
    # XLA computes exp(x ln 2), which magnifies the product's rounding error by x.
    reach = 2.0 * jnp.finfo(x.dtype).maxexp
    bounded = jnp.clip(x, -reach, reach)
    whole = jnp.rint(bounded)
    portable = significands.scale(lax.exp((bounded - whole) * LN2), whole.astype(np.int32))
    if flush:
        return routed(kernel=approx_exp2(x), xla=jnp.where(x < -126, 0, portable))
    return routed(kernel=lax.exp2(x), xla=portable)


@with_derivatives(exp)
def expm1(x: Array, dtype: np.dtype) -> Array:
    if is_short(dtype):
        # Subtracting 1 loses at most four bits. Closer to zero, the series is within 2^-16.
        series = x * horner(x, (1, 1 / 2, 1 / 6))
        return jnp.where(abs(x) < 1 / 16, series, approx_exp2(x * LOG2E) - 1)
    # Half of exp(x) has a finite power of two wherever the result is finite.
    half = exponential(jnp.clip(x, -40, log_of_largest(x) + 0.1), lift=-1)
    portable = 2 * mad(half.scale, half.fraction, half.scale - 0.5)
    return routed(kernel=lax.expm1(x), xla=jnp.where(abs(x) < 2.0**-60, x, portable))


def gaussian_times(factor: Array | float, x: Array, dtype: np.dtype) -> Array:
    """`factor exp(-x²)`, without the rounding error of x², which `exp` would magnify."""
    if is_short(dtype):
        return approx_exp2(x * x * -LOG2E) * factor
    a = jnp.minimum(abs(x), horizon(x) ** 0.5)
    high = upper_half(a)
    gaussian = exponential(-high * high, (high - a) * (high + a))
    return gaussian.times(jnp.asarray(factor, x.dtype)) * (1 / HEADROOM)
