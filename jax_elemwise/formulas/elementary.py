"""`lax`'s transcendental functions and the approximate intrinsics, for a target without them.

They take float32 or float64, on the terms of the `vector` package.
"""

from collections.abc import Callable

from jax import Array, lax

from jax_elemwise.formulas import error_functions
from jax_elemwise.formulas.special import bessel, gamma
from jax_elemwise.formulas.vector import (
    activations,
    exponentials,
    logarithms,
    powers,
    trigonometric,
)


def _of_op(formula: Callable[..., Array]) -> Callable[[Array], Array]:
    """An op's own formula, which does not use the `lax` function that it stands in for."""
    return lambda x: formula(x, dtype=x.dtype)


def _in_full(formula: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: formula(*xs, size=xs[0].dtype.itemsize)


# Keyed by `Step.name`.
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
    "digamma": _of_op(gamma.digamma),
    "bessel_i0e": _of_op(bessel.i0e),
    "bessel_i1e": _of_op(bessel.i1e),
    "approx_reciprocal": lambda x: 1 / x,
    "approx_tanh": exponentials.tanh,
    "approx_sin": trigonometric.sin,
    "approx_cos": trigonometric.cos,
    **dict.fromkeys(("approx_exp2", "full_range_exp2"), exponentials.approximate_exp2),
    **dict.fromkeys(("approx_log2", "full_range_log2"), logarithms.approximate_log2),
    **dict.fromkeys(("approx_sqrt", "full_range_sqrt", "flushing_sqrt"), lax.sqrt),
    **dict.fromkeys(("approx_rsqrt", "full_range_rsqrt", "flushing_rsqrt"), powers.rsqrt),
}
