"""log(1 - exp(-x)), by the two forms that do not cancel (Mächler, 2012)."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.exponentials import exp, expm1
from jax_elemwise.formulas.logarithms import log, log1p


def _curvature(x: Array, dtype: np.dtype) -> Array:
    slope = _slope(x, dtype=dtype)
    return -slope * (1 + slope)


@with_derivatives(_curvature)
def _slope(x: Array, dtype: np.dtype) -> Array:
    return 1 / expm1(x, dtype=dtype)


@with_derivatives(_slope)
def log1mexp(x: Array, dtype: np.dtype) -> Array:
    near, far = log(-expm1(-x, dtype=dtype), dtype=dtype), log1p(-exp(-x, dtype=dtype), dtype=dtype)
    return jnp.where(x < math.log(2), near, far)
