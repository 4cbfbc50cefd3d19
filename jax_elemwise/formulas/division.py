"""True division, with derivatives that do not square the divisor."""

import jax.numpy as jnp
from jax import Array, lax

from jax_elemwise.formulas.derivatives import with_tangents
from jax_elemwise.ir.features import Feature, if_feature


def along_divisor(tangent: Array, x: Array, y: Array) -> Array:
    # Dividing twice avoids y * y, which leaves the range long before the result does. XLA would
    # restore that product if it saw two divisions in a row.
    quotient, info = divide(x, y), jnp.finfo(x.dtype)
    shielded = lax.reduce_precision(quotient, info.nexp, info.nmant)
    return tangent * -divide(if_feature(Feature.STRICT, then=quotient, otherwise=shielded), y)


def _along_divisor_of_any(tangent: Array, x: Array, y: Array) -> Array:
    """The slope stays finite, so that a logit masked with `finfo.min` adds zero and not NaN."""
    large = x.dtype.type(2.0 ** (jnp.finfo(x.dtype).maxexp // 2))
    is_large = (abs(x) > large) & (abs(y) < 1)
    shrunk = jnp.where(is_large, x * (1 / large), x)
    return along_divisor(tangent * jnp.where(is_large, large, 1), shrunk, y)


@with_tangents(lambda tangent, x, y: tangent / y, _along_divisor_of_any)
def divide(x: Array, y: Array) -> Array:
    """`x / y`. A slope that divides uses it too, so that its own derivative stays in range."""
    return lax.div(x, y)
