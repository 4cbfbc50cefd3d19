"""Functions that take a float apart into two results."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import significands
from jax_elemwise.formulas.derivatives import Formula, with_derivatives, with_tangents
from jax_elemwise.formulas.precision import widen
from jax_elemwise.formulas.significands import bits_of, copysign
from jax_elemwise.ir import intrinsics
from jax_elemwise.ops.define import elementwise, op


@op()
def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """m and e with `x = m * 2**e` and `0.5 <= abs(m) < 1`. Zeros, infinities and NaN have e = 0.

    Examples:
      >>> je.frexp(jnp.array([-6.0, 0.25]))
      (Array([-0.75,  0.5 ], dtype=float32), Array([ 3, -1], dtype=int32))
    """
    return _two_parts("frexp", _mantissa, _exponent, x, jnp.frexp)


def _is_ordinary(x: Array) -> Array:
    return (x != 0) & jnp.isfinite(x)


def _normalized(x: Array) -> tuple[Array, Array]:
    """x, scaled into the normal range if it is below, and what to subtract from its exponent."""
    info = jnp.finfo(x.dtype)
    is_subnormal, bias = (abs(x) < info.tiny) & (x != 0), jnp.int32(-info.minexp)
    scaled = intrinsics.rare(is_subnormal, cold=x * 2.0**info.nmant, hot=x)
    return scaled, intrinsics.rare(is_subnormal, cold=bias + info.nmant, hot=bias)


def _exponent(x: Array) -> Array:
    scaled, bias = _normalized(lax.stop_gradient(x))
    field = (bits_of(scaled) & _exponent_mask(x)) >> jnp.finfo(x.dtype).nmant
    return jnp.where(_is_ordinary(x), field - bias, 0)


def _exponent_mask(x: Array) -> int:
    info = jnp.finfo(x.dtype)
    return int(((1 << info.nexp) - 1) << info.nmant)


@with_tangents(lambda tangent, x: significands.scale(tangent, -_exponent(x)))
def _mantissa(x: Array) -> Array:
    bits = bits_of(_normalized(x)[0]) & ~_exponent_mask(x) | bits_of(jnp.full_like(x, 0.5))
    return jnp.where(_is_ordinary(x), lax.bitcast_convert_type(bits, x.dtype), x)


@op("out")
def modf(x: ArrayLike, /, out: None = None) -> tuple[Array, Array]:
    """The fraction and the whole part of x, both with its sign. `out` must be `None`, as in JAX.

    Examples:
      >>> je.modf(jnp.array([-2.5, np.inf]))
      (Array([-0.5,  0. ], dtype=float32), Array([-2., inf], dtype=float32))
    """
    if out is not None:
        raise NotImplementedError("The 'out' argument to modf is not supported.")
    return _two_parts("modf", _fraction, _whole, x, jnp.modf)


@with_tangents(lambda tangent, x: tangent)
def _fraction(x: Array) -> Array:
    size = intrinsics.rare(jnp.isinf(x), cold=jnp.zeros_like(x), hot=x - intrinsics.truncate(x))
    return copysign(size, x)


@with_derivatives(None)
def _whole(x: Array) -> Array:
    return intrinsics.truncate(x)


def _two_parts(
    name: str, first: Formula, second: Formula, x: ArrayLike, like: Formula
) -> tuple[Array, Array]:
    def formula(x: Array) -> tuple[Array, Array]:
        wide = widen(compat.convert(x, jax.eval_shape(like, x)[0].dtype))
        return first(wide), second(wide)

    return elementwise(name, formula, x, like=like)
