"""The elementwise functions of `jax.scipy.special`, and erfcinv."""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from jax_elemwise.formulas import error_functions, logarithms
from jax_elemwise.ops.define import floating, op, real_operand


def _scipy(name: str) -> Callable[..., Array]:
    """JAX's function. Importing `jax.scipy` is slow, so it waits for the first call."""
    import jax.scipy.special

    return getattr(jax.scipy.special, name)


@op("name")
def _error_function(x: ArrayLike, name: str) -> Array:
    """JAX's are not compiled, and so take any object with `__jax_array__`, which `jit` does not."""
    return floating(name, getattr(error_functions, name), x, like=_scipy(name))


def erf(x: ArrayLike) -> Array:
    """The error function.

    Examples:
      >>> je.erf(jnp.bfloat16(1))
      Array(0.84375, dtype=bfloat16)
    """
    return _error_function(real_operand("erf", x), "erf")


def erfc(x: ArrayLike) -> Array:
    """`1 - erf(x)`, accurate in the tail.

    Examples:
      >>> je.erfc(jnp.bfloat16(9))
      Array(4.14362e-37, dtype=bfloat16)
    """
    return _error_function(real_operand("erfc", x), "erfc")


def erfinv(x: ArrayLike) -> Array:
    """The inverse of `erf`, for `|x| ≤ 1`.

    Examples:
      >>> je.erfinv(jnp.bfloat16(0.5))
      Array(0.476562, dtype=bfloat16)
    """
    return _error_function(real_operand("erfinv", x), "erfinv")


@op()
def erfcinv(x: ArrayLike) -> Array:
    """The inverse of `erfc`, for 0 ≤ x ≤ 2. Unlike `erfinv(1 - x)`, it is accurate for a tiny x.

    Examples:
      >>> je.erfcinv(jnp.bfloat16(1e-30))
      Array(8.125, dtype=bfloat16)
    """
    like = lambda x: _scipy("erfinv")(1 - x)
    return floating("erfcinv", error_functions.erfcinv, x, like=like)


@op()
def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `sigmoid`.

    Examples:
      >>> je.logit(jnp.bfloat16(0.75))
      Array(1.10156, dtype=bfloat16)
    """
    return floating("logit", logarithms.logit, x, like=_scipy("logit"))


@op()
def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log(y)`, and 0 where x is 0 unless y is NaN.

    Examples:
      >>> je.xlogy(jnp.bfloat16(0), 0)
      Array(0, dtype=bfloat16)
    """
    return floating("xlogy", logarithms.xlogy, x, y, like=_scipy("xlogy"))
