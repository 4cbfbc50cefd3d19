"""Both forms of gelu.

With a = |x|, each is max(x, 0) less a tail a Phi(-a), and its slopes at a and -a add up to 1. The
tail is computed directly, as 1 + erf and 1 + tanh would cancel.
"""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import activation_fits as fits
from jax_elemwise.formulas import logistic
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.pairs import constant_times, quotient, split_constant, square_plus
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import bits, digits, is_low_precision
from jax_elemwise.formulas.scaled_exponentials import (
    DROP,
    EXACT_LN2,
    LOG2E,
    Exponential,
    cutoff,
    exp2_of_product,
    low_precision_exponential,
)
from jax_elemwise.formulas.vector import activations as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.formulas.vector.activations import GELU_CUBIC, GELU_LINEAR
from jax_elemwise.ir.features import Feature, if_feature, in_float64, variant
from jax_elemwise.ir.intrinsics import approx_exp2, approx_reciprocal, mad


def _normal_cutoff(x: Array) -> float:
    return math.sqrt(2 * cutoff(x))


def _gaussian_times(a: Array, fit: dict[int, tuple[float, ...]], constant: float) -> Exponential:
    """`HEADROOM exp(-a^2 / 2) (1 + constant + v P(v - 1/2))`, with v = a / (a + KNEE)."""
    power = exp2_of_product(
        constant_times(-1 / (2 * EXACT_LN2), a), a, lambda a: a * a * (-LOG2E / 2), a
    )
    v = a * (approx_reciprocal(a + fits.KNEE) if bits(a) == 32 else 1 / (a + fits.KNEE))
    polynomial = horner(v - 0.5, fit[a.dtype.itemsize])
    h = mad(v, polynomial, constant) if constant else v * polynomial
    return Exponential(power.scale, power.fraction + mad(h, power.fraction, h))


def _erf_curvature(x: Array, dtype: np.dtype) -> Array:
    square = jnp.square(jnp.clip(x, -_normal_cutoff(x), _normal_cutoff(x)))
    return lax.exp(square * -0.5) * ((2 - square) * (2 * math.pi) ** -0.5)


@with_derivatives(_erf_curvature)
def _erf_slope(x: Array, dtype: np.dtype) -> Array:
    """The slope's zero is factored out, so the relative error is small around it too."""
    a = jnp.minimum(abs(x), _normal_cutoff(x))
    zero, zero_low = split_constant(Fraction(fits.GELU_MINIMUM), digits(x))
    if is_low_precision(dtype):
        slope = (zero - a) * approx_exp2(horner(a, fits.LOG2_GELU_SLOPE[2]))
    else:
        power = _gaussian_times(a, fits.GELU_SLOPE, float(1 / Fraction(fits.GELU_MINIMUM) - 1))
        rest = mad(zero - a, power.fraction, mad(power.fraction, zero_low, zero_low))
        slope = ((zero - a) + rest) * power.scale * (0.5 * DROP)
    return logistic.mirrored_slope(x, slope)


def _erf_form(x: Array, dtype: np.dtype) -> Array:
    a = jnp.minimum(abs(x), _normal_cutoff(x))
    if is_low_precision(dtype):
        probability = approx_exp2(horner(a, (-1, *fits.LOG2_NORMAL_TAIL[2])))
        return mad(-a, probability, logistic.positive_part(x))
    tail = quotient(_gaussian_times(a, fits.NORMAL_TAIL, 0).times(a), 1, a)
    return mad(abs(tail), -0.5 * DROP, logistic.positive_part(x))


erf_form = with_derivatives(_erf_slope)(on_vector_unit(vector.gelu)(_erf_form))


@with_derivatives(_erf_slope)
def erf_form_as_factor(x: Array, dtype: np.dtype) -> Array:
    """The vector unit's float32 formula leaves no room under 4 ULP for a product's rounding."""
    return (_erf_form if dtype == np.float32 else erf_form)(x, dtype=dtype)


def _tanh_cutoff(x: Array) -> float:
    """Where z reaches the exponential's cutoff."""
    return 11.1 if bits(x) == 32 else 21.7


def _tanh_decay(a: Array) -> Exponential:
    """`HEADROOM exp(-z)`, with z = GELU_CUBIC a (a^2 + GELU_LINEAR / GELU_CUBIC)."""
    u, w = constant_times(-GELU_CUBIC / EXACT_LN2, a), square_plus(a, GELU_LINEAR / GELU_CUBIC)
    return exp2_of_product(u, w, lambda a: a * _z_over_x(a, -LOG2E), a)


def _z_over_x(x: Array, factor: float = 1) -> Array:
    return mad(x * x, factor * float(GELU_CUBIC), factor * float(GELU_LINEAR))


def _a_times_rate(a: Array) -> Array:
    """a z'(a)."""
    return a * mad(a * a, float(3 * GELU_CUBIC), float(GELU_LINEAR))


def _tanh_curvature(x: Array, dtype: np.dtype) -> Array:
    """sigmoid'(z) (2 z' + x z'' - x z'^2 tanh(z / 2))."""
    x = jnp.clip(x, -_tanh_cutoff(x), _tanh_cutoff(x))
    z, rate = x * _z_over_x(x), float(GELU_LINEAR) + float(3 * GELU_CUBIC) * x * x
    bracket = 4 * rate - float(2 * GELU_LINEAR) - x * rate * rate * lax.tanh(z * 0.5)
    return logistic.sigmoid_slope(z, dtype=dtype) * bracket


@with_derivatives(_tanh_curvature)
def _tanh_slope(x: Array, dtype: np.dtype) -> Array:
    a = jnp.minimum(abs(x), _tanh_cutoff(x))
    if is_low_precision(dtype):
        scaled = low_precision_exponential(a, _z_over_x(a, -LOG2E))
        return logistic.low_precision_self_gated_slope(x, scaled, _a_times_rate(a))
    u, v = constant_times(3 * GELU_CUBIC, a), square_plus(a, GELU_LINEAR / (3 * GELU_CUBIC))

    def bracket(e: Array) -> Array:
        paired = mad(-u.high, v.high, 1) + (e - mad(u.low, v.rounded, u.high * v.low))
        wide = in_float64(lambda a, e: 1 - _a_times_rate(a) + e, a, e, otherwise=paired)
        return if_feature(Feature.FMA, then=paired, otherwise=wide)

    general = logistic.self_gated_slope(x, _tanh_decay(a), bracket)
    if bits(x) == 64:
        return general
    own = variant(Feature.FAST_DIVISION, vector.single_gelu_tanh_slope, x, otherwise=general)
    return if_feature(Feature.FMA, then=own, otherwise=general)


@with_derivatives(_tanh_slope)
@on_vector_unit(vector.gelu_tanh)
def tanh_form(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        x = jnp.maximum(x, -_tanh_cutoff(x))
        return x * approx_reciprocal(approx_exp2(x * _z_over_x(x, -LOG2E)) + 1)
    a = jnp.minimum(abs(x), _tanh_cutoff(x))
    return logistic.self_gated(x, a, _tanh_decay(a))
