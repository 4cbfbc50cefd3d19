"""sigmoid and the activations built on it: silu, softplus and mish.

Throughout, a = |x| and e = exp(-a), so that sigmoid(-a) = e / (1 + e) keeps its precision in the
tail. Each formula has a short first derivative, whose own derivative is written with `sigmoid` so
that every higher order follows. `low` is the rounding error of a computed argument.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas import activation_fits as fits
from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.logarithms import log1p_below_one
from jax_elemwise.formulas.pairs import (
    leading,
    product_minus,
    quotient,
    reciprocal,
    sum_pair,
)
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import bits, is_low_precision
from jax_elemwise.formulas.scaled_exponentials import (
    DROP,
    HEADROOM,
    LOG2E,
    LOW_PRECISION_DROP,
    LOW_PRECISION_HEADROOM,
    Exponential,
    cutoff,
    decay,
    exponential,
    far_exponential,
    limited,
    low_precision_exponential,
)
from jax_elemwise.formulas.significands import copysign
from jax_elemwise.formulas.vector import activations as vector
from jax_elemwise.formulas.vector import on_vector_unit
from jax_elemwise.formulas.vector.exponentials import exp_parts
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import approx_exp2, approx_reciprocal, mad, rare


def positive_part(x: Array) -> Array:
    """`vector.positive_part`, but as a selection in float64, which takes a GPU less."""
    return vector.positive_part(x) if bits(x) == 32 else jnp.where(x < 0, -0.0, x)


def _sigmoid(x: Array, low: Array | None, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        return approx_reciprocal(approx_exp2(x * -LOG2E) + 1)
    scaled = decay(x, low)[1].value
    return quotient(jnp.where(x < 0, scaled, HEADROOM), HEADROOM, scaled)


def _over_one_plus(numerator: Array, part: Array) -> Array:
    """`numerator / (1 + part)`. Where division is correctly rounded, it rounds the divisor."""
    careful = quotient(numerator, 1, part)
    if bits(part) == 64:
        return careful
    return if_feature(Feature.FAST_DIVISION, then=numerator / (1 + part), otherwise=careful)


def _over_square(factor: Array | None, power: Exponential) -> Array:
    """`factor e / (1 + e)^2`."""
    e = _dropped(power.value)
    numerator = power.value if factor is None else power.times(factor)
    return _over_one_plus(numerator, mad(e, e, e + e)) * DROP


def _sigmoid_slope(x: Array, low: Array | None, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        e = approx_exp2(abs(x) * -LOG2E)
        inverse = approx_reciprocal(e + 1)
        return e * inverse * inverse
    return _over_square(None, decay(x, low)[1])


def _sigmoid_curvature(x: Array, dtype: np.dtype) -> Array:
    return sigmoid_slope(x, dtype=dtype) * lax.tanh(x * -0.5)


@with_derivatives(_sigmoid_curvature)
def sigmoid_slope(x: Array, dtype: np.dtype) -> Array:
    return _sigmoid_slope(x, None, dtype)


@with_derivatives(sigmoid_slope)
@on_vector_unit(vector.sigmoid)
def sigmoid(x: Array, dtype: np.dtype) -> Array:
    return _sigmoid(x, None, dtype)


@with_derivatives(_sigmoid_curvature)
def _expit_slope(x: Array, dtype: np.dtype) -> Array:
    general = sigmoid_slope(x, dtype=dtype)
    if is_low_precision(dtype):
        return general
    a = abs(x) if dtype == np.float64 else jnp.minimum(abs(x), 88)
    e = exponential(-a, shift=0).value
    plain = e * reciprocal(mad(e, e + 2, 1))
    if dtype == np.float64:
        plain = rare(~(a < 700), cold=general, hot=plain)
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=plain, otherwise=general)


@with_derivatives(_expit_slope)
def expit(x: Array, dtype: np.dtype) -> Array:
    """`sigmoid`, but a GPU spends no instructions on results below the normal range."""
    general = sigmoid(x, dtype=dtype)
    if is_low_precision(dtype):
        return general
    if dtype == np.float64:
        # With no branch between them, a thread's elements share the polynomial's constants.
        usual = reciprocal(mad(*exp_parts(x, 8, rate=-1), 1))
        plain = rare(~(abs(x) < 700), cold=1 / (1 + lax.exp(-x)), hot=usual)
    else:
        plain = reciprocal(mad(*exp_parts(jnp.clip(x, -88, 40), 4, rate=-1), 1))
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=plain, otherwise=general)


def _curvature_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    return _sigmoid_curvature(a + b, dtype)


@with_derivatives(_curvature_of_sum, _curvature_of_sum)
def sigmoid_slope_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    return _sigmoid_slope(*sum_pair(a, b), dtype)


@with_derivatives(sigmoid_slope_of_sum, sigmoid_slope_of_sum)
@on_vector_unit(vector.sigmoid_of_sum)
def sigmoid_of_sum(a: Array, b: Array, dtype: np.dtype) -> Array:
    """In the tail, the sum's rounding error would be magnified by its size."""
    return _sigmoid(*sum_pair(a, b), dtype)


# silu and the tanh form of gelu are f(x) = x sigmoid(z(x)) for an odd z. So
#   f(x) = max(x, 0) + f(-a),    f'(-a) = e (1 - w + e) / (1 + e)^2,    f'(a) = 1 - f'(-a),
# with e = exp(-z(a)) and w = a z'(a).


def self_gated(x: Array, a: Array, power: Exponential) -> Array:
    """x sigmoid(z(x)), given `power` = `HEADROOM exp(-z(a))`."""
    tail = _over_one_plus(a * power.value, power.value * DROP)
    return mad(tail, -DROP, positive_part(x))


def self_gated_slope(x: Array, power: Exponential, bracket: Callable[[Array], Array]) -> Array:
    """The derivative of `self_gated`, given `bracket(e)` = 1 - w + e."""
    return mirrored_slope(x, _over_square(bracket(_dropped(power.value)), power))


def low_precision_self_gated_slope(x: Array, scaled: Array, w: Array) -> Array:
    """The same, given `scaled` = `LOW_PRECISION_HEADROOM exp(-z(a))`."""
    inverse = approx_reciprocal(scaled + LOW_PRECISION_HEADROOM)
    return mirrored_slope(x, scaled * mad(w * inverse, -LOW_PRECISION_HEADROOM, 1) * inverse)


def mirrored_slope(x: Array, slope_at_minus_a: Array) -> Array:
    return jnp.where(x > 0, 1 - slope_at_minus_a, slope_at_minus_a)


def _silu_curvature(x: Array, dtype: np.dtype) -> Array:
    return sigmoid_slope(x, dtype=dtype) * (2 - limited(x) * lax.tanh(x * 0.5))


@with_derivatives(_silu_curvature)
def _silu_slope(x: Array, dtype: np.dtype) -> Array:
    a, power = decay(x)
    if is_low_precision(dtype):
        return low_precision_self_gated_slope(x, low_precision_exponential(a, -LOG2E), a)
    return self_gated_slope(x, power, lambda e: 1 - a + e)


@with_derivatives(_silu_slope)
@on_vector_unit(vector.silu)
def silu(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        # x / (1 + exp(-x)), with both terms scaled down so that the reciprocal is not flushed.
        divisor = approx_exp2(mad(x, -LOG2E, -np.log2(LOW_PRECISION_HEADROOM))) + LOW_PRECISION_DROP
        return jnp.maximum(x, -cutoff(x)) * LOW_PRECISION_DROP * approx_reciprocal(divisor)
    return self_gated(x, *decay(x))


@with_derivatives(sigmoid)
@on_vector_unit(vector.softplus)
def softplus(x: Array, dtype: np.dtype) -> Array:
    """max(x, 0) + log1p(e)."""
    if is_low_precision(dtype):
        e = approx_exp2(abs(x) * -LOG2E)
        return mad(e, horner(e, (1, *fits.LOG1P[2])), jnp.maximum(x, 0))
    scaled = decay(x)[1].value
    return mad(log1p_below_one(scaled, scaled * DROP, dtype), DROP, jnp.maximum(x, 0))


def log_sigmoid(x: Array, dtype: np.dtype) -> Array:
    return -softplus(-x, dtype=dtype)


def _product_pair(x: Array, beta: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
    if is_low_precision(dtype):
        return x * beta, None
    high = leading(x * beta)
    return high, product_minus(x, beta, high)  # which its readers ignore past the cutoff


def _scaled_decay(x: Array, beta: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """exp(-|beta x|), as the two factors that `far_exponential` returns."""
    if is_low_precision(dtype):
        return far_exponential(-abs(x * beta), None, dtype, decays=True)
    # `_product_pair` of the magnitudes takes a GPU two more instructions, and so more than JAX.
    a = leading(abs(x * beta))
    low = jnp.where(a < cutoff(a), product_minus(-abs(x), abs(beta), -a), 0)
    return far_exponential(-a, low, dtype, decays=True)


@with_derivatives(
    lambda x, beta, dtype: beta * sigmoid_slope(beta * x, dtype=dtype),
    lambda x, beta, dtype: x * sigmoid_slope(beta * x, dtype=dtype),
)
def _scaled_softplus_slope(x: Array, beta: Array, dtype: np.dtype) -> Array:
    return _sigmoid(*_product_pair(x, beta, dtype), dtype)


@with_derivatives(
    lambda x, beta, dtype: x * sigmoid_slope(beta * x, dtype=dtype),
    lambda x, beta, dtype: (
        (x * (x * sigmoid_slope(beta * x, dtype=dtype)) - 2 * _beta_slope(x, beta, dtype=dtype))
        / beta
    ),
)
def _beta_slope(x: Array, beta: Array, dtype: np.dtype) -> Array:
    """-(a sigmoid(-a) + log1p(e)) / beta^2 with a = |beta x|, in which nothing cancels."""
    scaled, drop = _scaled_decay(x, beta, dtype)
    e = scaled * drop
    total = mad(abs(limited(beta * x)), quotient(scaled, 1, e), log1p_below_one(scaled, e, dtype))
    return -total / (beta * beta) * drop


@with_derivatives(_scaled_softplus_slope, _beta_slope)
def scaled_softplus(x: Array, beta: Array, dtype: np.dtype) -> Array:
    """log1p(exp(beta x)) / beta."""
    linear = jnp.where(x * beta > 0, x, -0.0)
    if is_low_precision(dtype):
        # This much headroom covers a beta down to 2^-36.
        scaled = approx_exp2(mad(abs(x * beta), -LOG2E, 30))
        return mad(log1p_below_one(scaled, scaled * 2.0**-30, dtype), 2.0**-30 / beta, linear)
    scaled, drop = _scaled_decay(x, beta, dtype)
    general = mad(log1p_below_one(scaled, scaled * drop, dtype) * (1 / beta), drop, linear)
    if dtype != np.float64:
        return general
    # A GPU selects half a float64 at a time, so it scales only the exponentials that need it.
    z = x * beta
    e = exponential(-abs(z), copysign(1.0, z) * mad(x, -beta, z), shift=0).value
    usual = mad(log1p_below_one(e, e, dtype), 1 / beta, linear)
    short = rare(~(abs(z) < 600), cold=general, hot=usual)
    return if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=short, otherwise=general)


# mish is x t, with t = tanh(softplus(x)) = n / (n + 2) and n = exp(x) (exp(x) + 2).
# Above _MISH_LINEAR, t and the slope are 1 in float64; below it, n^2 is finite in float32.
_MISH_LINEAR = 21.0


def _mish_curvature(x: Array, dtype: np.dtype) -> Array:
    """t' (2 + x (c - 2 t s)), with s = sigmoid(x), c = 1 - s and t' = 4 s c^2 / (1 + c^2)^2."""
    s, c = sigmoid(x, dtype=dtype), sigmoid(-x, dtype=dtype)
    inverse = 1 / (1 + c * c)
    t = s * (1 + c) * inverse
    return 4 * s * jnp.square(c * inverse) * (2 + limited(x) * (c - 2 * t * s))


@with_derivatives(_mish_curvature)
def _mish_slope(x: Array, dtype: np.dtype) -> Array:
    if is_low_precision(dtype):
        # With E = exp(x) and r = 1 / (n + 2), it is E r (E + 2 + 4 x (E + 1) r).
        x = jnp.clip(x, -cutoff(x), _MISH_LINEAR)
        scaled = low_precision_exponential(x)
        plus_two = mad(scaled, LOW_PRECISION_DROP, 2)
        inverse = approx_reciprocal(mad(scaled, plus_two, 2 * LOW_PRECISION_HEADROOM))
        bracket = mad(x * inverse, mad(scaled, 4, 4 * LOW_PRECISION_HEADROOM), plus_two)
        return scaled * bracket * inverse
    # For x <= 0 it is e (1 - a + e (3/2 - a + e + e^2 / 4)) / (1 + m)^2 with m = e + e^2 / 2,
    # and otherwise 1 + 4 e^2 (a - 1/2 + e (a - 1 - e)) / (1 + m)^2 with m = 2 e + 2 e^2.
    a, power = decay(x)
    e, positive = _dropped(power.value), x > 0
    left = mad(e * e, mad(e, 0.25, 1), mad(e, 1.5 - a, 1 - a))
    right = 4 * e * mad(e, (a - 1) - e, a - 0.5)
    # 1 + m is taken as base + rest, with the base that leaves the smaller rest to be rounded.
    # It is subtracted in halves, the first of which is exact.
    half = jnp.where(e > 0.38, 0.5, 0).astype(x.dtype)
    base = mad(half, 2, 1)
    rest = jnp.where(positive, mad(2 * e, e, 2 * e - half), mad(0.5 * e, e, e - half)) - half
    numerator = power.times(jnp.where(positive, right, left))
    term = quotient(numerator, base * base, mad(rest, rest, 2 * base * rest))
    return mad(term, DROP, jnp.where(positive, 1, -0.0).astype(x.dtype))


@with_derivatives(_mish_slope)
@on_vector_unit(vector.mish)
def mish(x: Array, dtype: np.dtype) -> Array:
    finite = jnp.maximum(x, -cutoff(x))
    if is_low_precision(dtype):
        scaled = low_precision_exponential(jnp.minimum(x, _MISH_LINEAR))
        n = scaled * mad(scaled, LOW_PRECISION_DROP, 2)
        t = n * approx_reciprocal(mad(n, LOW_PRECISION_DROP, 2))
        return finite * LOW_PRECISION_DROP * t
    # n reaches exp(2 x), which leaves float32 less headroom than usual.
    shift = 32 + bits(x)
    scaled, drop = exponential(finite, shift=shift).value, 2.0**-shift
    n = mad(scaled, scaled * drop, scaled + scaled)
    return jnp.where(x > _MISH_LINEAR, x, finite * quotient(n, 2, n * drop) * drop)


def _dropped(scaled: Array) -> Array:
    """`scaled * DROP`, safe to square. For scalars XLA would square each factor, giving inf * 0."""
    e = scaled * DROP
    return if_feature(Feature.STRICT, then=e, otherwise=jnp.maximum(e, 0))
