"""A CPU kernel's features, and the formulas that stand in for `lax`'s functions."""

import functools

from jax_elemwise.formulas import elementary
from jax_elemwise.ir.basic_block import Dialect
from jax_elemwise.ir.features import Feature

DIALECT = Dialect(
    frozenset(
        {
            Feature.STRICT,
            Feature.FMA,
            Feature.FAST_DIVISION,
            Feature.FAST_FLOAT64,
            Feature.VECTOR_MATH,
        }
    ),
    functools.partial(elementary.formula_for, elementary.FUNCTIONS),
)
