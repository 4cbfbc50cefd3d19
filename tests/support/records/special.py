"""Rows of the op table: the gamma, beta, normal and Bessel functions, and the entropies."""

import math

import mpmath as mp
import numpy as np
from scipy import special

from tests.support.records.transcendental import POSITIVE, bounded, mp_erfcinv, row

ROOT_TWO_PI = math.sqrt(2 * math.pi)
PROBABILITY = (0.0625, 0.9375)


def series(t, coefficients):
    return np.polynomial.polynomial.polyval(t, coefficients)


def reduced_sine(x):
    return np.sin(np.pi * (x - np.rint(x)))


def gammaln(x):
    """SciPy's is -inf at -inf, and overflows for a subnormal x."""
    return np.where(
        np.isinf(x), np.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(x))
    )


def gammaln_terms(x):
    return np.where((x < -1) & (x > -32), special.gammaln(1 - x) + 2, 0)


def digamma_terms(x):
    return np.where(x < 0, np.log(1 - x) + 2, 0)


def trigamma(x):
    """SciPy's takes a step for each unit below zero."""
    reflected = (np.pi / reduced_sine(x)) ** 2 - special.zeta(2, 1 + abs(x))
    return np.where(x < 0, reflected, special.zeta(2, abs(x)))


def with_bits(function):
    """For terms that cancel: as many more bits as the operands' exponents span."""

    def widened(*xs):
        with mp.extraprec(2 * max(abs(mp.mag(x)) for x in xs)):
            return function(*xs)

    return widened


def mp_gammaln(x):
    return mp.loggamma(x).real


@with_bits
def mp_betaln(a, b):
    return mp_gammaln(a) + mp_gammaln(b) - mp_gammaln(a + b)


def stirling_rest(x):
    return series(x**-2.0, (1 / 12, -1 / 360, 1 / 1260)) / x


def betaln(x, y):
    """SciPy's loses up to half of its digits beside one large operand."""
    a, b = np.minimum(x, y), np.maximum(x, y)
    rest = stirling_rest(b) - stirling_rest(a + b)
    lesser = np.where(abs(a / b) < 1e-20, a, (b - 0.5) * np.log1p(a / b))
    one_large = gammaln(a) - lesser - a * (np.log(a + b) - 1) + rest
    both = -(a - 0.5) * np.log1p(b / a) - lesser - np.log(b) / 2 - np.log1p(a / b) / 2
    both += math.log(ROOT_TWO_PI) + stirling_rest(a) + rest
    # The rounded sum may be an integer where the exact one is not.
    fractions = [v - np.rint(v) for v in (a, b)]
    fractions.append(sum(fractions) - np.rint(sum(fractions)))
    reflected = -np.log(abs(reduced_sine(fractions[2])) / np.pi) - gammaln(1 - (a + b))
    plain = gammaln(a) + gammaln(b) - np.where(a + b < 0, reflected, gammaln(a + b))
    value = np.where(a > 100, both, np.where(np.minimum(b, a + b) > 100, one_large, plain))
    points = zip((a, b, a + b), fractions, strict=True)
    at_a, at_b, at_sum = (np.where((v <= 0) & (r == 0), np.inf, 0 * r) for v, r in points)
    poles = at_a + at_b - at_sum
    return np.where((a > 0) & (b == np.inf), -np.inf, np.where(poles == 0, value, poles))


def betaln_terms(a, b):
    reflected = abs(gammaln(a)) + abs(gammaln(b)) + abs(gammaln(a + b))
    return 8 + np.where(np.minimum(a, b) > 0, 0, reflected)


def betaln_slope(a, b):
    """The recurrence up to a + 32, and from there the asymptotic series, term by term."""
    steps = sum(b / (a + b + k) / (a + k) for k in range(32))
    x, growth = a + 32, np.log1p(b / (a + 32))
    powers = ((1, 1 / 2), (2, 1 / 12), (4, -1 / 120), (6, 1 / 252))
    far = growth - sum(c * x**-n * np.expm1(-n * growth) for n, c in powers)
    normal_sum = a + b >= np.finfo(np.float32).tiny  # a smaller difference may be flushed
    return np.where((a > 0) & ((b > 0) | normal_sum), -(steps + far), np.nan)


def erfcx_slope(x):
    far = series(-0.5 / x**2, (0, 1, 3, 15, 105, 945, 10395))
    near = math.sqrt(math.pi) * x * special.erfcx(x) - 1
    return 2 / math.sqrt(math.pi) * np.where(x > 30, far, near)


def mp_erfcx(x):
    if x > 2**40:
        return (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))
    return mp.exp(max(x, -100) ** 2) * mp.erfc(max(x, -100))


def mp_ndtr(x):
    return mp.ncdf(min(max(x, -100), 100))


def mp_log_ndtr(x):
    return mp.log1p(-mp_ndtr(-x)) if x > 0 else mp.log(mp_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def density(x):
    return np.exp(-x * x / 2) / ROOT_TWO_PI


def log_ndtr_slope(x):
    left = 2 / ROOT_TWO_PI / special.erfcx(-x / math.sqrt(2))
    return np.where(x < 0, left, density(x) / special.ndtr(x))


def mp_bessel(order):
    def scaled(x):
        a = abs(x)
        if a > 2**80:
            return mp.sign(x) ** order / mp.sqrt(2 * mp.pi * a)
        return mp.besseli(order, x) * mp.exp(-a)

    return scaled


def i0e_slope(x):
    a = abs(x)
    far = -series(1 / a, (1 / 2, 3 / 16, 45 / 256)) * a**-1.5 / ROOT_TWO_PI
    return np.sign(x) * np.where(a > 1e4, far, special.i1e(a) - special.i0e(a))


def i1e_slope(x):
    a = abs(x)
    far = series(1 / a, (-1 / 2, 9 / 16, 75 / 256)) * a**-1.5 / ROOT_TWO_PI
    near = np.where(a < 1e-30, 0.5, special.i0e(a) - special.i1e(a) * (1 + 1 / a))
    return np.where(a > 1e4, far, near)


def log_ratio(x, y):
    gap = np.log1p(abs(x - y) / np.minimum(x, y)) * np.sign(x - y)
    return np.where(np.isfinite(gap), gap, np.log(x) - np.log(y))


def rel_entr(x, y):
    return np.where((x > 0) & (y > 0), x * log_ratio(x, y), special.rel_entr(x, y))


def if_positive(function):
    return lambda x, y: np.where((x > 0) & (y > 0), function(x, y), np.nan)


ROWS = [
    row(
        "gammaln",
        mp_gammaln,
        special.digamma,
        value=gammaln,
        domain=(0.125, 12.0),
        scale=gammaln_terms,
        slope_scale=digamma_terms,
        why="counted on gammaln(1 - x) + 2 below -1, where it has a zero beside every pole",
    ),
    row(
        "digamma",
        mp.digamma,
        trigamma,
        domain=(0.125, 8.0),
        scale=digamma_terms,
        why="counted on log(1 - x) + 2 below 0, where it has a zero between any two poles",
    ),
    row(
        "betaln",
        mp_betaln,
        betaln_slope,
        lambda a, b: betaln_slope(b, a),
        value=betaln,
        domain=(0.125, 12.0),
        scale=betaln_terms,
        why="counted on 8 near its zeros, and on its three terms if an operand is negative",
    ),
    row(
        "expit",
        bounded(lambda x: 1 / (1 + mp.exp(-x))),
        lambda x: special.expit(x) * special.expit(-x),
    ),
    row("ndtr", mp_ndtr, density),
    row("log_ndtr", mp_log_ndtr, log_ndtr_slope),
    row(
        "ndtri",
        lambda p: -mp.sqrt(2) * mp_erfcinv(2 * p),
        lambda p: np.where((p == 0) | (p == 1), 0, 1 / density(special.ndtri(p))),  # as JAX's
        domain=PROBABILITY,
    ),
    row("erfcx", mp_erfcx, erfcx_slope, domain=(-2.0, 6.0)),
    row("i0e", mp_bessel(0), i0e_slope, domain=(-16.0, 16.0), kinks=(0.0,)),
    row(
        "i1e",
        mp_bessel(1),
        i1e_slope,
        value=lambda x: np.copysign(special.i1e(x), x),
        domain=(-16.0, 16.0),
    ),
    row(
        "xlog1py",
        lambda x, y: x * mp.log1p(y),
        lambda x, y: np.log1p(y),
        lambda x, y: x / (1 + y),
        domain=(-0.875, 4.0),
    ),
    row(
        "entr",
        lambda x: -x * mp.log(x),
        lambda x: -1 - np.log(x),
        domain=POSITIVE,
        slope_scale=lambda x: (x < 1) & (x > 1 / 8),
    ),
    row(
        "rel_entr",
        lambda x, y: x * mp.log(x / y),
        if_positive(lambda x, y: log_ratio(x, y) + 1),
        if_positive(lambda x, y: -x / y),
        value=rel_entr,
        slope_scale=lambda x, y: (x < y) & (x > y / 8),
        domain=POSITIVE,
    ),
]
