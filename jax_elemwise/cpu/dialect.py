"""A CPU kernel's features, and the formulas that stand in for `lax`'s functions."""

import functools
from collections.abc import Callable

from jax import Array

from jax_elemwise._jax import compat
from jax_elemwise.formulas.elementary import FUNCTIONS
from jax_elemwise.ir.dtypes import F32, F64, FLOATS
from jax_elemwise.ir.features import Feature
from jax_elemwise.ir.listing import Dialect, Step


@functools.cache
def _in_float32_or_wider(name: str) -> Callable[..., Array]:
    def formula(*operands: Array) -> Array:
        dtype = F64 if operands[0].dtype == F64 else F32
        return FUNCTIONS[name](*(compat.convert(x, dtype) for x in operands))

    return formula


def _formula_for(step: Step) -> Callable[..., Array] | None:
    if step.name in FUNCTIONS and step.operands[0].dtype in FLOATS:
        return _in_float32_or_wider(step.name)
    return None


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
    _formula_for,
)
