"""The logarithm of the beta function, whose three gammaln would cancel if they were summed."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.derivatives import with_derivatives
from jax_elemwise.formulas.logarithms import precise_log1p
from jax_elemwise.formulas.polynomials import horner, ratio, rough_quotient
from jax_elemwise.formulas.precision import digits, is_low_precision
from jax_elemwise.formulas.scaled_exponentials import LN2
from jax_elemwise.formulas.special import fits
from jax_elemwise.formulas.special.gamma import (
    LOG_ROOT_TWO_PI,
    digamma,
    digamma_with_fraction,
    from_integer,
    sine_size,
    trigamma,
)
from jax_elemwise.ir.features import Feature, in_float64
from jax_elemwise.ir.intrinsics import mad, rare


def _binet(t: Array) -> Array:
    """gammaln(x) less Stirling's (x - 1/2) log(x) - x + log(2π) / 2, for x = 1 / t >= 1."""
    return t * ratio(t * t, fits.BINET[t.dtype.itemsize])


def _positive(x: Array, y: Array) -> Array:
    """Stirling's formula for each of the three, after 1 is added to an operand below 1.

    For a <= b that become p and q, the large terms combine to -a log1p(q / p) - q log1p(p / q).
    """
    a, b = jnp.minimum(x, y), jnp.maximum(x, y)
    p, q = (jnp.where(v < 1, v + 1, v) for v in (a, b))
    share = p / q
    lesser = jnp.where(share < 2.0**-60, p, q * precise_log1p(share))
    inverse_p, inverse_q = rough_quotient(1, p), rough_quotient(1, q)
    inverse_sum = rough_quotient(inverse_q, 1 + share)
    rest = _binet(inverse_p) + _binet(inverse_q) - _binet(inverse_sum) + LOG_ROOT_TWO_PI

    # What the shifts and the square roots leave.
    total = a + b
    undone = jnp.where(b < 2.0**60, total / (p + q), 1) * p / a
    factor = jnp.where(b < 1, undone * (total + 1) / b, jnp.where(a < 1, undone, 1))
    floor = float(jnp.finfo(a.dtype).tiny)  # where both are flushed, this term is negligible
    rest += lax.log(factor * lax.sqrt(jnp.maximum(inverse_p + inverse_q, floor)))
    return jnp.where(a == np.inf, -a, mad(-a, precise_log1p(q / p), rest - lesser))


def _digamma_gap(x: Array, h: Array) -> Array:
    """digamma(x + h) - digamma(x) for positive operands, in which nothing cancels.

    digamma(x) is -log(t) - 1/x + t² N(t²) / D(t²) with t = 1 / (x + 1/2). Each term's difference
    has a closed form, which for a polynomial is the divided difference.
    """
    # It is linear in a tiny h, and scaling that keeps the terms from being flushed.
    prescale, one = 2.0 ** (digits(x) + 6), jnp.ones_like(x)
    tiny = h * prescale**2 < x
    h *= jnp.where(tiny, prescale, one)
    t, t_next = rough_quotient(1, x + 0.5), rough_quotient(1, (x + h) + 0.5)
    z, z_next = t * t, t_next * t_next
    above, below = fits.DIGAMMA_REST[x.dtype.itemsize]
    (n, n_gap), (d, d_gap) = (_divided(z_next, z, terms) for terms in ((0, *above), below))
    slope = rough_quotient(n_gap * d - n * d_gap, d * horner(z, below))
    share = jnp.where(x < 2.0**60, h / (x + h), 0)
    small = slope * (t + t_next) * (share * mad(t_next, -0.5, 1) * t)
    huge = (h > 2.0**100) & (x < 1)
    log = precise_log1p(jnp.where(huge, h * 0.5, h) / (x + 0.5))
    return (jnp.where(huge, log + LN2, log) + (share / x - small)) * jnp.where(
        tiny, 1 / prescale, one
    )


def _fraction_of_sum(a: Array, b: Array) -> Array:
    """a + b less the nearest integer, which is exact where it is small."""
    r_a, r_b = from_integer(a), from_integer(b)
    half = ((r_a + r_b) - from_integer(r_a + r_b)) * 0.5
    return (r_a - half) + (r_b - half)


def _divided(u: Array, v: Array, terms: fits.Polynomial) -> tuple[Array, Array]:
    """P(u), and (P(u) - P(v)) / (u - v)."""
    value, gap = mad(u, terms[-1], terms[-2]), jnp.full_like(u, terms[-1])
    for term in terms[-3::-1]:
        value, gap = mad(value, u, term), mad(gap, v, value)
    return value, gap


@with_derivatives(
    lambda a, b, dtype: trigamma(a) - trigamma(a + b), lambda a, b, dtype: -trigamma(a + b)
)
def _slope(a: Array, b: Array, dtype: np.dtype) -> Array:
    lower = jnp.minimum(a, a + b)
    gap = _digamma_gap(lower, abs(b))
    plain = digamma(a, dtype=dtype) - digamma_with_fraction(a + b, _fraction_of_sum(a, b))
    return rare(~(lower > 0) | (b == np.inf), cold=plain, hot=jnp.where(b < 0, gap, -gap))


@with_derivatives(_slope, lambda a, b, dtype: _slope(b, a, dtype=dtype))
def betaln(x: Array, y: Array, dtype: np.dtype) -> Array:
    value = _betaln(x, y)
    if is_low_precision(dtype):  # near a zero, float32's absolute error is too large for these
        anywhere = {Feature.FAST_FLOAT64, Feature.SLOW_FLOAT64}
        precise = in_float64(_betaln, x, y, otherwise=value, where=anywhere)
        value = rare(abs(value) < 2.0**-6, cold=precise, hot=value)
    # The terms only nearly cancel at this zero, the uniform distribution's.
    return jnp.where((x == 1) & (y == 1), 0, value)


def _betaln(x: Array, y: Array) -> Array:
    """Beside a tiny operand B is 1/x + 1/y. Scaling the terms that count keeps all steps normal."""
    prescale = 2.0 ** digits(x)
    bound = 4 * prescale * float(jnp.finfo(x.dtype).tiny)
    tiny = jnp.minimum(abs(x), abs(y)) < bound
    value = _of_any_sign(
        *(jnp.where(tiny & (abs(v) < bound**0.5), v * prescale, v) for v in (x, y))
    )
    return jnp.where(tiny, value + digits(x) * LN2, value)


def _of_any_sign(x: Array, y: Array) -> Array:
    """Reflecting each gamma function of a negative number leaves a beta function of positive ones.

    With a <= b, s = a + b and S(x) = |sin(πx)| / π, |B(a, b)| is
      1 / (S(a) b B(1 - a, s))                        if s > 0,
      S(s) B(b, 1 - s) / S(a)                         if s <= 0 < b,
      S(s) / (S(a) S(b) (1 - s) B(1 - a, 1 - b))      otherwise.
    """
    a, b = jnp.minimum(x, y), jnp.maximum(x, y)
    total = a + b
    straddles = (total <= 0) & (b > 0)
    first = jnp.where(straddles, b, 1 - a)
    second = jnp.where(straddles, 1 - total, jnp.where(b > 0, total, 1 - b))
    value = _positive(rare(a <= 0, cold=first, hot=a), rare(a <= 0, cold=second, hot=b))

    r_a, r_b = from_integer(a), from_integer(b)
    sine = jnp.where(total > 0, 1, sine_size(_fraction_of_sum(a, b)))
    other = jnp.where(straddles, 1, jnp.where(b > 0, b, sine_size(r_b) * (1 - total)))
    logs = lax.log(sine) - lax.log(sine_size(r_a)) - lax.log(other)
    reflected = logs + jnp.where(straddles, value, -value)
    return rare(a <= 0, cold=reflected, hot=value)
