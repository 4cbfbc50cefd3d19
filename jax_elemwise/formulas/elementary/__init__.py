"""`lax`'s transcendental functions and the approximate intrinsics, for a target without them.

The formulas take float32 or float64, and need `Feature.STRICT` and `Feature.FMA`. They use only
correctly rounded operations, so every instruction set gives the same bits. They expect subnormal
operands and results to be flushed to zero.
"""

from collections.abc import Callable

from jax import Array, lax

from jax_elemwise.formulas import error_functions
from jax_elemwise.formulas.elementary import exponentials, logarithms, powers, trigonometric


def _of_op(formula: Callable[..., Array]) -> Callable[[Array], Array]:
    """An op's own formula, which does not use the `lax` function that it stands in for."""
    return lambda x: formula(x, dtype=x.dtype)


def _erf(x: Array) -> Array:
    if x.dtype.itemsize == 8:
        return exponentials.double_erf(x)
    return error_functions.erf(x, dtype=x.dtype)


# Keyed by `Step.name`.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "logistic": exponentials.logistic,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log1p": logarithms.log1p,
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
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "rsqrt": powers.rsqrt,
    "rem": powers.remainder,
    "erf": _erf,
    "erfc": _of_op(error_functions.erfc),
    "erf_inv": _of_op(error_functions.erfinv),
    "approx_reciprocal": lambda x: 1 / x,
    "approx_tanh": exponentials.tanh,
    "approx_sin": trigonometric.sin,
    "approx_cos": trigonometric.cos,
    **dict.fromkeys(("approx_exp2", "full_range_exp2"), exponentials.approximate_exp2),
    **dict.fromkeys(("approx_log2", "full_range_log2"), logarithms.approximate_log2),
    **dict.fromkeys(("approx_sqrt", "full_range_sqrt", "flushing_sqrt"), lax.sqrt),
    **dict.fromkeys(("approx_rsqrt", "full_range_rsqrt", "flushing_rsqrt"), powers.rsqrt),
}
