"""What a route offers to formulas, and the primitives by which a formula chooses a form."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad


class Feature(enum.Enum):
    """A formula chooses by these, and never by the name of a target."""

    STRICT = "each operation is rounded as written, and none is rewritten algebraically"
    FMA = "`mad` rounds once"
    SUBNORMALS = "arithmetic keeps subnormal numbers"
    DIRECTED_ROUNDING = "a square root or a fused product can round up or down"
    SPECIAL_FUNCTION_UNIT = "one unit approximates functions, and also converts and divides"
    FAST_DIVISION = "a correctly rounded division costs about as much as an approximate one"
    FAST_FLOAT64 = "float64 costs about twice as much as float32"
    SLOW_FLOAT64 = "float64 is there, but worth its cost only where float32 misses a bound"
    VECTOR_MATH = "`lax`'s own functions cost about as much as their approximations"


choice_p = core.Primitive("choice")
variant_p = core.Primitive("variant")


def if_feature(feature: Feature, *, then: Array, otherwise: Array) -> Array:
    """One value by two formulas, of which only one is compiled.

    `otherwise` gives the derivative.
    """
    return choice_p.bind(otherwise, then, features=frozenset({feature}))


def variant(
    feature: Feature, formula: Callable[..., Array], *operands: Array, otherwise: Array
) -> Array:
    """As `if_feature`, for a `formula(*operands)` that is traced only where it is chosen.

    It may use float64 even if x64 is not enabled, and its result is cast to the dtype of
    `otherwise`. It must not close over a traced value.
    """
    return variant_p.bind(otherwise, *operands, features=frozenset({feature}), formula=formula)


def in_float64(
    formula: Callable[..., Array],
    *operands: Array,
    otherwise: Array,
    where: Collection[Feature] = (Feature.FAST_FLOAT64,),
) -> Array:
    """`formula` of the widened operands, if `otherwise` is float32 and a feature in `where` holds.

    A product of two of the operands is then exact.
    """
    if otherwise.dtype != np.float32:
        return otherwise
    widened = _Widened(formula)
    return variant_p.bind(otherwise, *operands, features=frozenset(where), formula=widened)


@dataclasses.dataclass(frozen=True)
class _Widened:
    """Equal for equal formulas, so that two uses of one are computed once."""

    formula: Callable[..., Array]

    def __call__(self, *scalars: Array) -> Array:
        return self.formula(*(x.astype(np.float64) for x in scalars))


def _choice_type(otherwise: Any, then: Any, *, features: frozenset[Feature]) -> Any:
    if otherwise.dtype != then.dtype:
        raise TypeError(f"both forms must have one dtype, got {then.dtype} and {otherwise.dtype}")
    return jax.core.ShapedArray((), then.dtype)


def _first_operand_jvp(primitive: core.Primitive, xs: Any, tangents: Any, **params: Any) -> Any:
    return primitive.bind(*xs, **params), tangents[0]


choice_p.def_abstract_eval(_choice_type)
variant_p.def_abstract_eval(lambda otherwise, *_, **__: jax.core.ShapedArray((), otherwise.dtype))
for _primitive in (choice_p, variant_p):
    ad.primitive_jvps[_primitive] = functools.partial(_first_operand_jvp, _primitive)
