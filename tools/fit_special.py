"""Fits the coefficients in jax_elemwise/formulas/special/fits.py, and rewrites that file.

Run it as `python tools/fit_special.py`.
"""

import functools
import math
import pathlib

import mpmath as mp
from fitting import Function, Problem, Table, module_text, table

TARGET = pathlib.Path(__file__).parents[1] / "jax_elemwise/formulas/special/fits.py"
HALF_LINE = (0, math.inf)
BESSEL_SPLIT = {4: 8, 8: 12}
DIGAMMA_ROOT = "1.46163214496836234126265954232572132846819620400645"


def binet(z: mp.mpf) -> mp.mpf:
    """x times what log(gamma(x)) has over the leading terms of Stirling's series, in z = 1 / x²."""
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def gammaln_divisor(u: mp.mpf) -> mp.mpf:
    return u * (u - 1) / mp.loggamma(1 + u)


def digamma_factor(x: mp.mpf) -> mp.mpf:
    return mp.digamma(x) * x / (x - mp.mpf(DIGAMMA_ROOT))


def of_root(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


def inverse_erfcx(a: mp.mpf) -> mp.mpf:
    return mp.exp(-a * a) / mp.erfc(a)


def inverse_erfcx_slope(a: mp.mpf) -> mp.mpf:
    return 1 / (1 - mp.sqrt(mp.pi) * a / inverse_erfcx(a))


def i0e(a: mp.mpf) -> mp.mpf:
    return mp.besseli(0, a) * mp.exp(-a)


def i1e(a: mp.mpf) -> mp.mpf:
    return mp.besseli(1, a) * mp.exp(-a)


def i1e_slope(a: mp.mpf) -> mp.mpf:
    return i0e(a) - i1e(a) * (1 + 1 / a)


@functools.cache
def i1e_peak() -> mp.mpf:
    with mp.workdps(50):
        return mp.findroot(i1e_slope, 1.545)


def bessel_near(
    name: str, text: str, f: Function, divisor: tuple[float, ...], terms: dict[int, int]
) -> Table:
    ratio = lambda a: f(a) * sum(c * a**k for k, c in enumerate(divisor))
    excess, weight = lambda a: ratio(a) - 1, lambda a: 1 / ratio(a)
    problems = (
        Problem(excess, 0, BESSEL_SPLIT[size], (n, n), size, weight, pole=-10)
        for size, n in terms.items()
    )
    return Table(name, f"q(a) in {text} = (1 + q) / polynomial{divisor}", tuple(problems))


def bessel_far(name: str, text: str, f: Function, power: float) -> Table:
    problems = (
        Problem(lambda t: f(1 / t) / t**power, 0, 1 / BESSEL_SPLIT[size], n, size)
        for size, n in ({4: 6, 8: 17} if power < 1 else {4: 8, 8: 21}).items()
    )
    return Table(name, f"{text} a^{power} in 1 / a", tuple(problems))


TABLES = [
    table(
        "GAMMALN_NEAR",
        "u (u - 1) / log(gamma(1 + u)) - 7/4 - u/2 on [-0.3, 7]",
        lambda u: gammaln_divisor(u) - 1.75 - u / 2,
        (-0.3, 7),
        {4: (6, 5), 8: (11, 11)},
        lambda u: 1 / gammaln_divisor(u),
        pole=-3,
    ),
    table(
        "GAMMALN_FAR",
        "x (log(gamma(x)) - (x - 1/2) log(x) + x - log(2π) / 2) in 1 / x², from x = 8 on",
        binet,
        (0, 1 / 64),
        {4: 2, 8: 5},
        of_root(lambda t: t / mp.loggamma(1 / t)),
    ),
    table(
        "BINET",
        "The same from x = 1 on, with the absolute error of the logarithm",
        binet,
        (0, 1),
        {4: (3, 3), 8: (8, 8)},
        mp.sqrt,
        pole=-0.1,
    ),
    table(
        "DIGAMMA_NEAR",
        "digamma(x) x / (x - root) - 3/4 - 5x/16 on [0, 4]",
        lambda x: digamma_factor(x) - 0.75 - x * 5 / 16,
        (0, 4),
        {4: (5, 5), 8: (9, 9)},
        lambda x: 1 / digamma_factor(x),
        pole=-3,
    ),
    table(
        "DIGAMMA_FAR",
        "x² (log(x) - 1 / 2x - digamma(x)) in 1 / x², from x = 4 on",
        of_root(lambda t: (-mp.log(t) - t / 2 - mp.digamma(1 / t)) / t**2),
        (0, 1 / 16),
        {4: 3, 8: 9},
        of_root(lambda t: t * t / mp.digamma(1 / t)),
    ),
    table(
        "DIGAMMA_REST",
        "(digamma(1 + x) + log(t)) / t² in t², where t = 1 / (x + 1/2), for its differences",
        of_root(lambda t: (mp.digamma(1 / t + 0.5) + mp.log(t)) / t**2),
        (0, 4),
        {4: (5, 5), 8: (12, 12)},
        of_root(lambda t: 16 * t**3 / mp.psi(1, 1 / t - 0.5)),
        pole=-0.1,
    ),
    table(
        "TRIGAMMA_REST",
        "(trigamma(1 + x) - t) / t³ in t², where t = 1 / (x + 1/2)",
        of_root(lambda t: (mp.psi(1, 1 / t + 0.5) - t) / t**3),
        (0, 4),
        {4: (4, 5), 8: (11, 12)},
        of_root(lambda t: t**3 / min(mp.psi(1, 1 / t - 0.5), 8)),
        pole=-0.1,
    ),
    table(
        "SINE",
        "(sin(πr) / πr - 1) / r² in r², for |r| up to 1/2",
        of_root(lambda r: (mp.sincpi(r) - 1) / r**2),
        (0, 0.25),
        {4: 4, 8: 8},
        lambda z: z,
    ),
    table(
        "COTANGENT",
        "(πr cot(πr) / (1/4 - r²) - 4) / r² in r², for |r| up to 1/2",
        of_root(lambda r: (mp.cospi(r) / mp.sincpi(r) / (0.25 - r * r) - 4) / r**2),
        (0, 0.25),
        {4: 6, 8: 14},
        lambda z: z / 4,
    ),
    table(
        "COSECANT",
        "(π / sin(πr))² - 1 / r² in r², for |r| up to 1/2",
        of_root(lambda r: (mp.sincpi(r) ** -2 - 1) / r**2),
        (0, 0.25),
        {4: 8, 8: 16},
        lambda z: z,
    ),
    table(
        "ERFCX",
        "q(a) in erfcx(a) = 1 / (1 + a (√π - q))",
        lambda a: mp.sqrt(mp.pi) - (inverse_erfcx(a) - 1) / a,
        HALF_LINE,
        {4: (5, 6), 8: (11, 12)},
        lambda a: a / inverse_erfcx(a),
        pole=-3,
    ),
    table(
        "ERFCX_SLOPE",
        "q(a) in -erfcx'(a) √π / 2 = 1 / (1 + a (2a + q))",
        lambda a: (inverse_erfcx_slope(a) - 1) / a - 2 * a,
        HALF_LINE,
        {4: (5, 6), 8: (11, 12)},
        lambda a: a / inverse_erfcx_slope(a),
        pole=-3,
    ),
    table(
        "NDTR_NEAR",
        "(ndtr(x) - 1/2) / x - 3/8 in x², for |x| up to 1.15",
        of_root(lambda x: (mp.ncdf(x) - 0.5) / x - 0.375),
        (0, 1.15**2),
        {4: 6, 8: 11},
        lambda z: 8 * mp.sqrt(z),
    ),
    bessel_near("I0E_NEAR", "i0e(a)", i0e, (1, 1), {4: 7, 8: 13}),
    bessel_near("I1E_NEAR", "i1e(a) / a", lambda a: i1e(a) / a, (2, 2, 0.75), {4: 7, 8: 14}),
    bessel_near(
        "I0E_SLOPE_NEAR", "-i0e'(a)", lambda a: i0e(a) - i1e(a), (1, 1.5, 1.5), {4: 8, 8: 15}
    ),
    bessel_near(
        "I1E_SLOPE_NEAR",
        "i1e'(a) / (peak - a)",
        lambda a: i1e_slope(a) / (i1e_peak() - a),
        (3, 3.5, 3, 1.25),
        {4: 8, 8: 15},
    ),
    bessel_far("I0E_FAR", "i0e(a)", i0e, 0.5),
    bessel_far("I1E_FAR", "i1e(a)", i1e, 0.5),
    bessel_far("I0E_SLOPE_FAR", "-i0e'(a)", lambda a: i0e(a) - i1e(a), 1.5),
    bessel_far("I1E_SLOPE_FAR", "i1e'(a)", i1e_slope, 1.5),
]

if __name__ == "__main__":
    TARGET.write_text(module_text("fit_special.py", TABLES))
