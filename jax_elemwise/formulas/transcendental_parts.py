"""What the powers, logarithms, trigonometric, hyperbolic and error functions share.

A result of 16 bits or fewer is under 1 ULP if its float32 value is within 2^-12, relatively. The
short formulas aim at 2^-14, which the GPU's approximate instructions and a few fitted terms reach.
Wider results come from libdevice in a kernel and from XLA elsewhere, except where those are more
than 4 ULP off.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_elemwise.formulas.activation_parts import horner
from jax_elemwise.formulas.significands import with_sign_of
from jax_elemwise.hardware import Native, approx_reciprocal, mad

LN2 = math.log(2)
LOG2E = 1 / LN2

# Without `.ftz`, three more instructions scale a subnormal operand or result into range.
full_range_exp2 = Native("ex2.approx.f32", lambda x: lax.exp(x * LN2))
full_range_log2 = Native("lg2.approx.f32", lambda x: lax.log(x) * LOG2E)
full_range_rsqrt = Native("rsqrt.approx.f32", lax.rsqrt)
approx_sqrt = Native("sqrt.approx.ftz.f32", lax.sqrt)

# LLVM turns bit masks on a widened 16-bit operand into longer 16-bit code. It cannot see into
# an instruction that is named, and ptxas removes the move.
sealed = Native("mov.f32", lambda x: x)
_COPYSIGN = {n: Native(f"copysign.f{8 * n}", lambda s, x: with_sign_of(x, s)) for n in (4, 8)}


def copysign(x: Array | float, source: Array) -> Array:
    return _COPYSIGN[source.dtype.itemsize](source, x)


def ratio(x: Array, fit: tuple[Sequence[float], Sequence[float]]) -> Array:
    """A fitted numerator over its denominator, in float32."""
    return horner(x, fit[0]) * approx_reciprocal(horner(x, fit[1]))


def odd_series(x: Array, tail: dict[int, tuple[float, ...]]) -> Array:
    """`x + x³ tail(x²)`. Adding x last hides the other roundings, but loses the sign of zero."""
    square = x * x
    return mad(x, square * horner(square, tail[x.dtype.itemsize]), x)


def log_of_largest(x: Array) -> float:
    """Where `exp` overflows in the type of x."""
    return math.log(float(jnp.finfo(x.dtype).max))
