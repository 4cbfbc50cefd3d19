"""`lax`'s transcendental functions and the approximate intrinsics, for a target without them.

`FUNCTIONS` take float32 or float64, on the terms of the `vector` package.
"""

import functools
from collections.abc import Callable

from jax import Array, lax

from jax_elemwise._jax import compat
from jax_elemwise.formulas import error_functions, formats
from jax_elemwise.formulas.precision import working
from jax_elemwise.formulas.special import bessel, gamma
from jax_elemwise.formulas.vector import (
    activations,
    exponentials,
    logarithms,
    powers,
    trigonometric,
)
from jax_elemwise.ir.basic_block import Constant, Instruction
from jax_elemwise.ir.dtypes import FLOATS


def _of_op(formula: Callable[..., Array]) -> Callable[[Array], Array]:
    """An op's own formula, which does not use the `lax` function that it stands in for."""
    return lambda x: formula(x, dtype=x.dtype)


def _in_full(formula: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: formula(*xs, size=xs[0].dtype.itemsize)


# Keyed by `Instruction.name`. These serve any target, and no library has them.
SPECIAL: dict[str, Callable[..., Array]] = {
    "digamma": _of_op(gamma.digamma),
    "polygamma": lambda _, x: gamma.trigamma(x),
    "bessel_i0e": _of_op(bessel.i0e),
    "bessel_i1e": _of_op(bessel.i1e),
}
FUNCTIONS: dict[str, Callable[..., Array]] = {
    "exp": _in_full(exponentials.exp),
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "logistic": _in_full(activations.sigmoid),
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": _in_full(logarithms.log),
    "log2": _in_full(logarithms.log2),
    "log1p": _in_full(logarithms.log1p),
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "pow": _in_full(powers.power),
    "cbrt": powers.cbrt,
    "rsqrt": powers.rsqrt,
    "rem": powers.remainder,
    "erf": _of_op(error_functions.erf),
    "erfc": _of_op(error_functions.erfc),
    "erf_inv": _of_op(error_functions.erfinv),
    "lgamma": _of_op(gamma.gammaln),
    **SPECIAL,
    "approx_reciprocal": lambda x: 1 / x,
    "approx_tanh": exponentials.tanh,
    "approx_sin": trigonometric.sin,
    "approx_cos": trigonometric.cos,
    **dict.fromkeys(("approx_exp2", "full_range_exp2"), exponentials.approximate_exp2),
    **dict.fromkeys(("approx_log2", "full_range_log2"), logarithms.approximate_log2),
    **dict.fromkeys(("approx_sqrt", "full_range_sqrt", "flushing_sqrt"), lax.sqrt),
    **dict.fromkeys(("approx_rsqrt", "full_range_rsqrt", "flushing_rsqrt"), powers.rsqrt),
}


@functools.cache
def _in_float32_or_wider(formula: Callable[..., Array]) -> Callable[..., Array]:
    def widened(*operands: Array) -> Array:
        return formula(*(compat.convert(x, working(operands[0].dtype)) for x in operands))

    return widened


def formula_for(
    table: dict[str, Callable[..., Array]], inst: Instruction
) -> Callable[..., Array] | None:
    """What stands in for `inst` in a dialect that takes its functions from `table`."""
    if (first := inst.operands[0]).dtype not in FLOATS:
        return None
    if inst.name == "nextafter":
        return formats.nextafter
    if inst.name == "reduce_precision":
        return formats.reducing_precision(*inst.static_arguments)
    if inst.name == "polygamma" and first != Constant.of(1, first.dtype):
        return None  # only the order that is digamma's derivative has a formula
    return _in_float32_or_wider(table[inst.name]) if inst.name in table else None
