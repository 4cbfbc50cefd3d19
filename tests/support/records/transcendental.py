"""Rows of the op table: powers, logarithms, and trigonometric, hyperbolic and special functions."""

import math

import jax.numpy as jnp
import jax.scipy.special as jax_special
import mpmath as mp
import numpy as np
from jax import lax
from scipy import special

from tests.support.records.exact import promoting
from tests.support.records.record import Record

POSITIVE = (0.125, 4.0)
INSIDE = (-0.9375, 0.9375)


def row(name, precise, *partials, value=None, jax=None, **fields):
    """By default NumPy or SciPy gives the value, and JAX's namesake the conventions."""
    fields.setdefault("operands", "f" * len(partials))
    return Record(
        name,
        jax or getattr(jnp, name, None) or getattr(jax_special, name),
        value or getattr(np, name, None) or getattr(special, name),
        precise=precise,
        partials=partials,
        **fields,
    )


def power(x, y):
    if np.asarray(x).dtype.kind not in "iu":
        # NumPy takes the square root for an exponent of 0.5, which is wrong at -0 and -inf.
        return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def scaled_power(x, alpha, beta):
    half = np.power(np.abs(x), beta / 2)
    by_halves = np.where((alpha == 0) | np.isinf(alpha), alpha, alpha * half * half)
    out_of_range = np.isfinite(x) & np.isfinite(beta) & (x != 0) & (abs(np.log(half)) > 350)
    return np.where(out_of_range, power(np.sign(x), beta) * by_halves, alpha * power(x, beta))


def log_of_base(x):
    return np.log(np.where(x == 0, 1, x))


POWER_PARTIALS = (lambda x, y: y * (power(x, y) / x), lambda x, y: log_of_base(x) * power(x, y))


def log_sum(name, base):
    def precise(a, b):
        larger, gap = max(a, b), min(abs(a - b), 5000)
        return larger + mp.log1p(mp.power(base, -gap)) / mp.log(base)

    share = lambda a, b: np.exp(-np.logaddexp(0, (b - a) * math.log(base)))
    return row(
        name,
        precise,
        share,
        lambda a, b: share(b, a),
        scale=lambda a, b: getattr(np, name)(0, -abs(a - b)),
        why="counted on the term added to the larger operand where the two cancel",
    )


def sinc(x):
    n = np.rint(np.clip(x, -(2.0**60), 2.0**60))
    rest = np.where(abs(x) < 2.0**60, x - n, 0 * np.sign(x))
    inner = np.where(rest == 0, 0, np.sinc(rest) * rest * (1 - 2 * (n % 2)) / x)
    return np.where(n == 0, np.sinc(x), inner)


def sinc_slope(x):
    """The spherical Bessel function gives it without cancellation near zero."""
    n = np.rint(np.clip(x, -(2.0**60), 2.0**60))
    rest = np.where(abs(x) < 2.0**60, x - n, 0 * np.sign(x))
    outer = (np.cos(np.pi * rest) * (1 - 2 * (n % 2)) - sinc(x)) / x
    inner = -np.pi * np.sign(x) * special.spherical_jn(1, np.pi * abs(x))
    return np.where(n == 0, np.where(abs(x) < 1e-9, -(np.pi**2) / 3 * x, inner), outer)


def mp_erfc(x):
    return mp.erfc(min(max(x, -100), 100))


def mp_erfcinv(x):
    """Newton's method on the logarithm of erfc, from SciPy's value."""
    if x > 1:
        return -mp_erfcinv(2 - x)
    y = mp.mpf(special.erfcinv(max(float(x), 1e-320)))
    for _ in range(int(math.log2(mp.mp.prec)) - 3):
        tail = mp.erfc(y)
        y += mp.log(tail / x) * tail * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y


def mp_erfinv(x):
    return mp.erfinv(x) if abs(x) < 0.5 else mp_erfcinv(1 - x)


def logit(x):
    """SciPy's loses digits near 1/2 in some versions."""
    return np.where(abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x)))


def erfinv_slope(y):
    return math.sqrt(math.pi) / 2 * np.exp(y * y)


def erf_slope(x):
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


def bounded(function):
    """mpmath spends minutes on a result whose exponent alone has a thousand bits."""
    return lambda x: function(min(max(x, -5000), 5000))


POWERS = [
    row(
        "rsqrt",
        lambda x: 1 / mp.sqrt(x),
        lambda x: -0.5 / np.sqrt(x) / x,
        value=lambda x: 1 / np.sqrt(x),
        jax=lambda x: lax.rsqrt(jnp.true_divide(x, jnp.ones_like(x))),
        domain=POSITIVE,
    ),
    row("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), lambda x: np.cbrt(x) / x / 3),
    row("hypot", mp.hypot, lambda x, y: x / np.hypot(x, y), lambda x, y: y / np.hypot(x, y)),
    row("power", mp.power, *POWER_PARTIALS, value=power, operands="nn", domain=POSITIVE),
    row("float_power", mp.power, *POWER_PARTIALS, value=power, domain=POSITIVE),
    row(
        "scaled_power",
        lambda x, alpha, beta: alpha * mp.power(x, beta),
        lambda x, alpha, beta: scaled_power(x, alpha, beta) / x * beta,
        lambda x, alpha, beta: power(x, beta),
        lambda x, alpha, beta: log_of_base(x) * scaled_power(x, alpha, beta),
        value=scaled_power,
        jax=promoting(lambda x, alpha, beta: alpha * jnp.float_power(x, beta)),
        domain=POSITIVE,
    ),
    row("exp", bounded(mp.exp), np.exp),
    row("exp2", bounded(lambda x: 2**x), lambda x: np.exp2(x) * math.log(2)),
    row("expm1", bounded(mp.expm1), np.exp),
    row("log", mp.log, lambda x: 1 / x, domain=POSITIVE),
    row("log2", lambda x: mp.log(x, 2), lambda x: 1 / math.log(2) / x, domain=POSITIVE),
    row("log10", mp.log10, lambda x: 1 / math.log(10) / x, domain=POSITIVE),
    row("log1p", mp.log1p, lambda x: 1 / (1 + x), domain=(-0.875, 4.0)),
    log_sum("logaddexp", mp.e),
    log_sum("logaddexp2", 2),
]

TRIGONOMETRY = [
    row("sin", mp.sin, np.cos),
    row("sinc", mp.sincpi, sinc_slope, value=sinc),
    row("cos", mp.cos, lambda x: -np.sin(x)),
    row(
        "tan",
        mp.tan,
        lambda x: np.cos(x) ** -2,
    ),
    row("arcsin", mp.asin, lambda x: ((1 - x) * (1 + x)) ** -0.5, domain=INSIDE),
    row("arccos", mp.acos, lambda x: -(((1 - x) * (1 + x)) ** -0.5), domain=INSIDE),
    row("arctan", mp.atan, lambda x: 1 / (1 + x * x)),
    row(
        "arctan2",
        mp.atan2,
        lambda y, x: x / np.hypot(x, y) / np.hypot(x, y),
        lambda y, x: -y / np.hypot(x, y) / np.hypot(x, y),
    ),
    row("sinh", bounded(mp.sinh), np.cosh),
    row("cosh", bounded(mp.cosh), np.sinh),
    row("tanh", bounded(mp.tanh), lambda x: np.cosh(x) ** -2),
    row("arcsinh", mp.asinh, lambda x: 1 / np.hypot(x, 1)),
    row("arccosh", mp.acosh, lambda x: (x - 1) ** -0.5 * (x + 1) ** -0.5, domain=(1.125, 8.0)),
    row("arctanh", mp.atanh, lambda x: 1 / ((1 - x) * (1 + x)), domain=INSIDE),
]

SPECIAL = [
    row("erf", lambda x: mp.erf(min(max(x, -100), 100)), erf_slope),
    row("erfc", mp_erfc, lambda x: -erf_slope(x)),
    row(
        "erfinv",
        mp_erfinv,
        lambda x: erfinv_slope(special.erfinv(x)),
        value=lambda x: np.copysign(special.erfinv(x), x),  # SciPy's drops the sign of zero
        domain=INSIDE,
    ),
    row(
        "erfcinv",
        mp_erfcinv,
        lambda x: -erfinv_slope(special.erfcinv(x)),
        # SciPy's is -0 at 1, and infinite at the smallest subnormal.
        value=lambda x: special.erfcinv(np.where(x == 5e-324, 2 * x, x)) + 0.0,
        jax=lambda x: jax_special.erfinv(1 - jnp.asarray(x)),
        domain=(0.0625, 1.9375),
    ),
    row(
        "logit",
        lambda x: mp.log(x / (1 - x)),
        lambda x: 1 / (x * (1 - x)),
        value=logit,
        domain=(0.0625, 0.9375),
    ),
    row("xlogy", lambda x, y: x * mp.log(y), lambda x, y: np.log(y), np.divide, domain=POSITIVE),
]

ROWS = [*POWERS, *TRIGONOMETRY, *SPECIAL]
