"""Formulas for a vector unit, which fuses products and divides quickly, but has no functions.

They take float32 or float64, and use only correctly rounded operations, so every instruction set
gives the same bits. They expect subnormal operands and results to be flushed to zero.

A formula's `size` says how much of its result is kept, and so picks the polynomials: 8 for float64,
4 for float32, 2 for float16, and 1 for the types with at most one byte of significand.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.ir.features import Feature, if_feature, variant


def on_vector_unit(formula: Formula) -> Callable[[Formula], Formula]:
    """Puts `formula(*operands, size)` in the place of `f(*operands, dtype)`, where it can run."""
    # Basic blocks compare formulas by identity.
    sized = {size: functools.partial(formula, size=size) for size in (1, 2, 4, 8)}

    def decorate(general: Formula) -> Formula:
        @functools.wraps(general)
        def either(*operands: Array, dtype: np.dtype) -> Array:
            plain = general(*operands, dtype=dtype)
            own = sized[1 if jnp.finfo(dtype).nmant < 8 else dtype.itemsize]
            dividing = variant(Feature.FAST_DIVISION, own, *operands, otherwise=plain)
            return if_feature(Feature.FMA, then=dividing, otherwise=plain)

        return either

    return decorate
