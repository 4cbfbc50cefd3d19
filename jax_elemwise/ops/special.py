"""The elementwise functions of `jax.scipy.special`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import error_functions, logarithms, logistic
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.formulas.special import bessel, beta, entropy, gamma, normal
from jax_elemwise.ops.define import floating, op, operand, real_operand

_FORMULAS: dict[str, Formula] = {
    "betaln": beta.betaln,
    "digamma": gamma.digamma,
    "entr": entropy.entr,
    "erf": error_functions.erf,
    "erfc": error_functions.erfc,
    "erfcinv": error_functions.erfcinv,
    "erfcx": normal.erfcx,
    "erfinv": error_functions.erfinv,
    "expit": logistic.expit,
    "gammaln": gamma.gammaln,
    "i0e": bessel.i0e,
    "i1e": bessel.i1e,
    "log_ndtr": normal.log_ndtr,
    "ndtr": normal.ndtr,
    "ndtri": normal.ndtri,
    "rel_entr": entropy.rel_entr,
    "xlog1py": entropy.xlog1py,
}


def _scipy(name: str) -> Callable[..., Array]:
    module = compat.original_special()
    if name == "erfcinv" and not hasattr(module, name):  # as before JAX 0.12
        return lambda y: module.erfinv(1 - y)
    return getattr(module, name)


@op("name")
def _compiled(name: str, x: ArrayLike, *others: ArrayLike) -> Array:
    return floating(name, _FORMULAS[name], x, *others, like=_scipy(name))


def _special(name: str, *operands: ArrayLike) -> Array:
    """Unwraps `__jax_array__` before `jit`, since JAX's own functions accept such objects."""
    return _compiled(name, *(real_operand(name, x) for x in operands))


def erf(x: ArrayLike) -> Array:
    """The error function.

    Examples:
      >>> je.erf(jnp.bfloat16(1))
      Array(0.84375, dtype=bfloat16)
    """
    return _special("erf", x)


def erfc(x: ArrayLike) -> Array:
    """`1 - erf(x)`, accurate in the tail.

    Examples:
      >>> je.erfc(jnp.bfloat16(9))
      Array(4.14362e-37, dtype=bfloat16)
    """
    return _special("erfc", x)


def erfinv(x: ArrayLike) -> Array:
    """The inverse of `erf`, for `|x| ≤ 1`.

    Examples:
      >>> je.erfinv(jnp.bfloat16(0.5))
      Array(0.476562, dtype=bfloat16)
    """
    return _special("erfinv", x)


def erfcinv(y: ArrayLike) -> Array:
    """The inverse of `erfc`, for 0 ≤ y ≤ 2. Unlike `erfinv(1 - y)`, it is accurate for a tiny y.

    Examples:
      >>> je.erfcinv(jnp.bfloat16(1e-30))
      Array(8.125, dtype=bfloat16)
    """
    return _special("erfcinv", y)


@op()
def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `sigmoid`.

    Examples:
      >>> je.logit(jnp.bfloat16(0.75))
      Array(1.10156, dtype=bfloat16)
    """
    short = logarithms.logit_of_integer
    return floating("logit", logarithms.logit, x, like=_scipy("logit"), of_integers=short)


@op()
def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log(y)`, and 0 where x is 0 unless y is NaN.

    Examples:
      >>> je.xlogy(jnp.bfloat16(0), 0)
      Array(0, dtype=bfloat16)
    """
    return floating("xlogy", logarithms.xlogy, x, y, like=_scipy("xlogy"))


def gammaln(x: ArrayLike) -> Array:
    """The logarithm of the size of the gamma function.

    Examples:
      >>> print(f"{je.gammaln(jnp.float32(11)):.5g}")
      15.104
    """
    return _special("gammaln", x)


def digamma(x: ArrayLike) -> Array:
    """The derivative of `gammaln`. It is -inf at 0, and NaN at the negative integers.

    Examples:
      >>> print(f"{je.digamma(jnp.float32(1)):.5g}")
      -0.57722
    """
    return _special("digamma", x)


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, accurate where those terms cancel.

    Examples:
      >>> print(f"{je.betaln(jnp.float32(2), 1e9):.5g}")
      -41.447
    """
    return _special("betaln", a, b)


def expit(x: ArrayLike) -> Array:
    """`sigmoid`, with the conventions of `jax.scipy.special`.

    Examples:
      >>> print(f"{je.expit(jnp.float32(0)):.5g}")
      0.5
    """
    return _special("expit", x)


def ndtr(x: ArrayLike) -> Array:
    """The standard normal distribution function. As in JAX, x is float32 or float64.

    Examples:
      >>> print(f"{je.ndtr(jnp.float32(-10)):.5g}")
      7.6199e-24
    """
    return _compiled("ndtr", jnp.asarray(x))


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """`log(ndtr(x))`, accurate in both tails. `series_order` has no effect.

    Examples:
      >>> print(f"{je.log_ndtr(jnp.float32(-100)):.5g}")
      -5005.5
    """
    if type(series_order) is not int or not 0 <= series_order <= 30:
        _scipy("log_ndtr")(0.0, series_order)  # raises JAX's error
    return _compiled("log_ndtr", jnp.asarray(x))


def ndtri(p: ArrayLike) -> Array:
    """The inverse of `ndtr`, for 0 ≤ p ≤ 1. As in JAX, p is float32 or float64.

    Examples:
      >>> print(f"{je.ndtri(jnp.float32(0.975)):.5g}")
      1.96
    """
    return _compiled("ndtri", operand("ndtri", p))


def erfcx(x: ArrayLike) -> Array:
    """`exp(x²) erfc(x)`, which stays finite for a large x.

    Examples:
      >>> print(f"{je.erfcx(jnp.float32(1000)):.5g}")
      0.00056419
    """
    return _special("erfcx", x)


def i0e(x: ArrayLike) -> Array:
    """The modified Bessel function of order 0, times `exp(-|x|)`.

    Examples:
      >>> print(f"{je.i0e(jnp.float32(1)):.5g}")
      0.46576
    """
    return _special("i0e", x)


def i1e(x: ArrayLike) -> Array:
    """The modified Bessel function of order 1, times `exp(-|x|)`.

    Examples:
      >>> print(f"{je.i1e(jnp.float32(1)):.5g}")
      0.20791
    """
    return _special("i1e", x)


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log1p(y)`, and 0 where x is 0 unless y is NaN.

    Examples:
      >>> print(f"{je.xlog1py(jnp.float32(0), -1):.5g}")
      0
    """
    return _special("xlog1py", x, y)


def entr(x: ArrayLike) -> Array:
    """`-x log(x)`: 0 at 0, and -inf below.

    Examples:
      >>> print(f"{je.entr(jnp.float32(0.5)):.5g}")
      0.34657
    """
    return _special("entr", x)


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """`p log(p / q)`: 0 where p is 0 and q ≥ 0, and otherwise inf unless both are positive.

    Examples:
      >>> print(f"{je.rel_entr(jnp.float32(0.5), 0.25):.5g}")
      0.34657
    """
    return _special("rel_entr", p, q)
